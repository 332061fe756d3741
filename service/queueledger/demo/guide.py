"""The example job and the suggested commands that the demo prints."""

import shlex
from pathlib import Path

import yaml

from queueledger.demo import objects, scenario
from queueledger.demo.scenario import A100, DEV, H100, DemoJob, Tenant
from queueledger.domain.instants import Instant

_EXAMPLE = "job.yaml"


def write_example(directory: Path, tenant: Tenant) -> None:
    job = DemoJob(tenant, "my-job", DEV, A100, pods=1, gpus=1, seconds=60)
    (directory / _EXAMPLE).write_text(yaml.safe_dump(objects.volcano_job(job), sort_keys=False))


def guide(env_file: Path, tenant: Tenant, now: Instant) -> str:
    name = tenant.name
    last_month = scenario.last_month(now)
    example = shlex.quote(str(env_file.with_name(_EXAMPLE)))
    token = f"$(kubectl -n {name} create token {objects.MEMBER})"
    steps = [
        ("queueledger queues", "the tree, with headroom"),
        ("queueledger pending", "the waiting jobs"),
        (f"queueledger why {name}/ablation", "why one of them waits"),
        ("queueledger shares", "who is over or under their share"),
        (f"queueledger capacity --month {last_month} --by node-class", "idle and unavailable"),
        (f"queueledger history node/{tenant.node(H100)}", "a Node that failed and was drained"),
        (f"queueledger usage --month {last_month} --waste", "the jobs that left GPUs idle"),
        (f"queueledger usage --month {last_month} --by end-reason", "lost work"),
        (f"queueledger history pod/pretrain-6-worker-0 -n {name}", "a pod that was reclaimed"),
        (f"queueledger usage --month {last_month} --by user", "who submitted it"),
        (f"queueledger usage --month {last_month} --by tenant,node-class", ""),
        (f"queueledger usage --month {last_month} --tenant {name} --by queue --step week", ""),
        ("queueledger budgets", "spend and forecast"),
        (f"queueledger statement {last_month}", "the bills"),
        (f"queueledger history namespacequeue/train -n {name}", "an object's changes"),
        (f"kubectl -n {name} get namespacequeues,namespaceusages", ""),
        (f"kubectl apply -f {example}", "a job of your own"),
        (f'queueledger queues --token "{token}"', "as a tenant"),
        (f'queueledger console --token "{token}"', "a tenant's console"),
    ]
    width = max(len(command) for command, note in steps if note)
    lines = [f"{command:{width}}  # {note}" if note else command for command, note in steps]
    lines.insert(0, f". {shlex.quote(str(env_file))}")
    return "Try these in another shell:\n\n" + "".join(f"  {line}\n" for line in lines)
