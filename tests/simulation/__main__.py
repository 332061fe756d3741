"""Run many seeds, or replay one and tell its story.

python -m tests.simulation ledger --seeds 50000 --first random --jobs 2
python -m tests.simulation queues --replay 17
"""

import argparse
import importlib
import logging
import multiprocessing
import os
import secrets
import sys
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial

from queueledger.garbage_collection import collect_garbage_seldom

_SUBJECTS = {"ledger": "accounting", "queues": "queues"}


def _first_seed(text):
    return secrets.randbelow(10**9) if text == "random" else int(text)


def _play(run, seed):
    try:
        return seed, run(seed).play(), None
    except Exception as error:
        return seed, Counter(), repr(error)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("subject", choices=_SUBJECTS)
    parser.add_argument("--seeds", type=int, default=300, help="how many to run")
    parser.add_argument(
        "--first", type=_first_seed, default=0, help="the seed to begin with, or `random`"
    )
    parser.add_argument("--jobs", type=int, default=1, help="how many processes run seeds")
    parser.add_argument("--replay", type=int, metavar="SEED", help="run one, and print all of it")
    options = parser.parse_args()
    # The order of a set of strings is part of what a seed must replay.
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    run = importlib.import_module(f"tests.simulation.{_SUBJECTS[options.subject]}").Run
    if options.replay is not None:
        return print(dict(run(options.replay, print).play()))
    logging.disable(logging.WARNING)
    collect_garbage_seldom()
    seeds = range(options.first, options.first + options.seeds)
    print(f"seeds {seeds.start} to {seeds.stop - 1}", flush=True)
    tally, failed, began = Counter(), 0, time.monotonic()
    with ExitStack() as stack:
        play_all = map
        if options.jobs > 1:
            pool = stack.enter_context(multiprocessing.get_context("fork").Pool(options.jobs))
            play_all = partial(pool.imap, chunksize=25)
        for done, (seed, counts, error) in enumerate(play_all(partial(_play, run), seeds), 1):
            tally += counts
            if error:
                failed += 1
                print(f"{parser.prog} {options.subject} --replay {seed}  # {error}", flush=True)
            if done % 1000 == 0:
                print(f"{done} seeds so far, {failed} failed", file=sys.stderr)
    seconds = time.monotonic() - began
    print(f"{options.seeds} seeds, {failed} failed, {seconds:.0f} s:", dict(tally))
    return int(failed > 0)


sys.exit(main())
