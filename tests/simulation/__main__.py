"""Run many seeds, or replay one and tell its story.

python -m tests.simulation ledger --seeds 10000
python -m tests.simulation queues --replay 17
"""

import argparse
import importlib
import logging
import os
import sys
import time
from collections import Counter

_SUBJECTS = {"ledger": "accounting", "queues": "queues"}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("subject", choices=_SUBJECTS)
    parser.add_argument("--seeds", type=int, default=300, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to begin with")
    parser.add_argument("--replay", type=int, metavar="SEED", help="run one, and print all of it")
    options = parser.parse_args()
    # The order of a set of strings is part of what a seed must replay.
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    run = importlib.import_module(f"tests.simulation.{_SUBJECTS[options.subject]}").Run
    if options.replay is not None:
        return print(dict(run(options.replay, print).play()))
    logging.disable(logging.WARNING)
    tally, failed, began = Counter(), 0, time.process_time()
    for done, seed in enumerate(range(options.first, options.first + options.seeds)):
        if done and done % 250 == 0:
            print(f"{done} seeds so far, {failed} failed", file=sys.stderr)
        try:
            tally += run(seed).play()
        except Exception as error:
            failed += 1
            print(f"{parser.prog} {options.subject} --replay {seed}  # {error!r}", flush=True)
    seconds = time.process_time() - began
    print(f"{options.seeds} seeds, {failed} failed, {seconds:.0f} s of CPU:", dict(tally))
    return int(failed > 0)


sys.exit(main())
