"""`python -m tests.faults --seed 1 --faults 200`: the long fault run."""

import argparse
import logging
import random
import sys
import tempfile
from pathlib import Path

from queueledger.runtime.process import run_until_signalled
from tests.faults.faults import FAULTS
from tests.faults.running import Plan, Run

ROLES = (*("collector", "projector", "reconciler") * 2, "admission", "api")
# Either store restores the other, so losing both at once is not a fault that can be survived.
RIVALS = {"recreate-topic", "restore-postgres"}


def rounds_of(seed, count, size, names):
    """Shuffled decks, so that a long run holds every kind in its share."""
    rng, drawn = random.Random(seed), []
    deck = [name for name in names for _ in range(FAULTS[name].share)]
    while len(drawn) < count:
        drawn += rng.sample(deck, len(deck))
    del drawn[count:]
    rounds = []
    while drawn:
        rounds.append([])
        for name in list(drawn):
            if len(rounds[-1]) < size and not {name, *rounds[-1]} >= RIVALS:
                rounds[-1].append(name)
                drawn.remove(name)
    return rounds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=200, help="how many")
    parser.add_argument("--round", type=int, default=20, help="faults between two checks")
    parser.add_argument("--lease", type=int, default=3, help="seconds; more for a busy machine")
    kinds = {"nargs": "+", "choices": FAULTS, "metavar": "KIND"}
    parser.add_argument("--only", default=list(FAULTS), help=", ".join(FAULTS), **kinds)
    parser.add_argument("--without", default=[], help="fill-* mount a tmpfs, as root", **kinds)
    given = parser.parse_args()
    names = [name for name in given.only if name not in given.without]
    folder = Path(tempfile.mkdtemp(prefix="queueledger-faults-"))
    print(f"Logs, progress.log and report.json are in {folder}", flush=True)
    logging.basicConfig(filename=folder / "driver.log")
    rounds = rounds_of(given.seed, given.faults, given.round, names)
    plan = Plan(given.seed, rounds, ROLES, given.lease)
    finished = []

    async def run():
        finished.append(await Run(plan, folder).run())

    run_until_signalled(run())
    if not finished:
        sys.exit("stopped before the end")
    print((folder / "report.json").read_text())


if __name__ == "__main__":
    main()
