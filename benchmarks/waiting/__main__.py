"""Compares `pending` and `why` with the scheduler in `VOLCANO_BIN_DIR` on random trees."""

import argparse
import asyncio
import itertools
import json
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
from tabulate import tabulate

from benchmarks.common import cpu_seconds
from benchmarks.waiting.rig import open_rig
from benchmarks.waiting.scenario import MODES, Scenario
from benchmarks.waiting.trial import Trial
from queueledger.sandbox.volcano import volcano_bin_dir

TARGET = 0.95
MEASURES = {
    "first listed that fits starts next": ("order", "hit"),
    "removing the causes starts it": ("causes", "hit"),
    "first with FITS yes starts next": ("order", "flagged"),
    "exactly the waiting jobs are listed": ("order", "all_listed"),
}


async def run_trial(rig, scenario):
    trial = Trial(rig, scenario)
    await trial.set_up()
    result = {"order": await trial.compare_order(), "causes": await trial.compare_causes()}
    await trial.tear_down()
    return {"trial": scenario.number, "mode": scenario.mode, **result}


def rate(results, part, key):
    found = [each[part][key] for each in results if each[part]]
    return sum(found), len(found)


def show_misses(results):
    for each in results:
        title = f"trial {each['trial']} ({each['mode']})"
        if (order := each["order"]) and not order["hit"]:
            print(f"{title}: {order['started'][0]} started first; `pending` listed")
            for row in order["rows"]:
                fields = ("name", "queue", "phase", "waiting_pods", "fits", "needs")
                print("   ", *(row[name] for name in fields))
        if (causes := each["causes"]) and not causes["hit"]:
            print(f"{title}: {causes['report']['podgroup']['name']} did not start; `why` gave")
            for cause in causes["report"]["causes"]:
                print("   ", cause["reason"], cause["message"])


async def main(seed, trials, only, save):
    if not (bin_dir := volcano_bin_dir()):
        sys.exit("set VOLCANO_BIN_DIR to a folder with Volcano's binaries")
    results, numbers = [], iter(only) if only else itertools.count()
    async with open_rig(bin_dir) as rig:
        began = time.monotonic()
        # A trial in which nothing starts, or nothing is left waiting, is made up for by another.
        while (lacking := trials - min(rate(results, *each)[1] for each in MEASURES.values())) > 0:
            scenarios = [Scenario(seed, number) for number in itertools.islice(numbers, lacking)]
            if not scenarios:
                break
            for scenario in sorted(scenarios, key=lambda each: (each.mode, each.overcommit or 0)):
                results.append(await run_trial(rig, scenario))
        children = psutil.Process().children(recursive=True)
        cpu = Counter()
        for each in (psutil.Process(), *children):
            cpu[each.name()] += round(cpu_seconds(each.pid))
        print(
            f"{len(results)} trials in {time.monotonic() - began:.0f} s. CPU seconds: {dict(cpu)}"
        )
    if save:
        save.write_text(json.dumps(results))
    show_misses(results)
    parts = [results, *([each for each in results if each["mode"] == mode] for mode in MODES)]
    rows = [
        [title, *("{}/{}".format(*rate(part, *measure)) for part in parts)]
        for title, measure in MEASURES.items()
    ]
    print(tabulate(rows, [f"seed {seed}", "all", *MODES]))
    reports = [each["causes"]["report"] for each in results if each["causes"]]
    print("causes:", dict(Counter(c["reason"] for each in reports for c in each["causes"])))
    rates = [rate(results, part, "hit") for part in ("order", "causes")]
    return all(hits >= TARGET * count for hits, count in rates)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--only", type=int, nargs="+", help="run only the trials of these numbers")
    parser.add_argument("--save", type=Path, help="write every answer and outcome here, as JSON")
    sys.exit(not asyncio.run(main(**vars(parser.parse_args()))))
