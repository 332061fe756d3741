"""A command with each common kind of kubeconfig, against the same with QUEUELEDGER_TOKEN."""

import asyncio
import json
import os
import resource
import statistics
import subprocess
import time

import yaml
from tabulate import tabulate

from tests.support.service import PROGRAM

BASELINE = "QUEUELEDGER_TOKEN"


def environments(service):
    """What each kind adds to the service's environment."""
    folder, token = service.folder, service.api_server.token
    config = yaml.safe_load(service.api_server.kubeconfig.read_text())

    def written(name, content):
        (folder / name).write_text(content if isinstance(content, str) else yaml.safe_dump(content))
        return str(folder / name)

    def with_user(name, user):
        users = [config["users"][0] | {"user": user}]
        return {"KUBECONFIG": written(name, config | {"users": users})}

    version = {"apiVersion": "client.authentication.k8s.io/v1"}
    answer = written("answer", json.dumps(version | {"status": {"token": token}}))
    parts = (written(name, {name: config[name]}) for name in ("clusters", "users", "contexts"))
    return {
        BASELINE: {BASELINE: token},
        "a token": {},
        "a token file": with_user("with-file", {"tokenFile": written("token", token)}),
        "three files, and a context": {
            "KUBECONFIG": os.pathsep.join(parts),
            "QUEUELEDGER_CONTEXT": config["current-context"],
        },
        "a plugin that answers at once": with_user(
            "with-plugin", {"exec": version | {"command": "cat", "args": [answer]}}
        ),
    }


def seconds_of(command, env):
    """On the clock, and of CPU."""

    def now():
        return time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = now()
    subprocess.run(command, env=env, capture_output=True, check=True)
    return [end - start for start, end in zip(before, now(), strict=True)]


async def compare(service, arguments, repeats):
    """The kinds take turns, and the first round warms up."""
    kinds = environments(service)
    runs = {kind: [] for kind in kinds}
    for _ in range(repeats + 1):
        for kind, env in kinds.items():
            command = [PROGRAM, *arguments]
            runs[kind].append(await asyncio.to_thread(seconds_of, command, service.env | env))
    medians = {
        kind: [statistics.median(each) for each in zip(*found[1:], strict=True)]
        for kind, found in runs.items()
    }
    base_clock, base_cpu = medians[BASELINE]
    rows = [
        (kind, clock, clock / base_clock, cpu, cpu / base_cpu)
        for kind, (clock, cpu) in medians.items()
    ]
    return tabulate(rows, ["", "seconds", "ratio", "the command's CPU", "ratio"], floatfmt=".2f")
