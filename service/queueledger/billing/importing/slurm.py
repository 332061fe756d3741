"""What is particular to the output of Slurm's `sacct`."""

import re
from collections.abc import Collection

from queueledger.billing.importing.cells import quoted
from queueledger.billing.importing.columns import heading
from queueledger.domain.errors import InputError

GPU = "gres/gpu"
NO_TIME = ("Unknown", "None")
UNFINISHED_STATES = ("PENDING", "RUNNING", "SUSPENDED")

_OWN_FIELDS = frozenset(
    {"alloctres", "reqtres", "allocgres", "alloccpus", "reqmem", "jobidraw", "elapsedraw"}
)
_STEP = re.compile(r"[0-9]+([_+][0-9]+)?\.(?P<step>batch|extern|interactive|[0-9]+(\+[0-9]+)?)")
# Weights, counts and measurements, which are nothing that a job holds.
_NOT_HELD = re.compile(r"billing|node|energy|vmem|pages|fs/.*|gres/gpu(mem|util)")


def is_sacct(header: Collection[str], delimiter: str) -> bool:
    has_own_field = not _OWN_FIELDS.isdisjoint(map(heading, header))
    return has_own_field or (delimiter == "|" and "JobID" in header)


def is_step(job_id: str, last_job: str, from_sacct: bool) -> bool:
    """A step runs within its job's allocation, so it holds nothing more."""
    if not (found := _STEP.fullmatch(job_id)):
        return False
    # Elsewhere, 12.0 may be a job's number that a program has written as a float.
    return from_sacct or found["step"].isalpha() or job_id.startswith(f"{last_job}.")


def read_tres(text: str) -> tuple[dict[str, str], str]:
    """The amounts in `cpu=8,gres/gpu:a100=2,gres/gpu=2,mem=64G`, and the type of its GPUs."""
    amounts = {}
    for entry in filter(None, text.split(",")):
        name, _, amount = entry.strip().partition("=")
        if not amount:
            raise InputError(f"{quoted(text)} is not a list such as cpu=8,mem=64G,gres/gpu=2")
        if not _NOT_HELD.fullmatch(name):
            amounts[name] = amount
    typed = [name for name in amounts if name.startswith(f"{GPU}:")]
    if len(typed) > 1:
        raise InputError(f"{quoted(text)} has several types of GPU; write a row for each")
    for name in typed:
        amounts.setdefault(GPU, amounts.pop(name))
    return amounts, typed[0].partition(":")[2] if typed else ""


def whole_memory(text: str, cpus: str, nodes: str) -> tuple[str, int]:
    """An amount and how often it is held: before 21.08, ReqMem was for each CPU or node."""
    if not text.endswith(("c", "n")):
        return text, 1
    count, column = (cpus, "AllocCPUS") if text.endswith("c") else (nodes, "NNodes")
    if not re.fullmatch("[0-9]{1,9}", count):
        raise InputError(f"{quoted(text)} is not the whole job's; add {column} or AllocTRES")
    return text[:-1], int(count)


def namespace_of(account: str) -> str:
    return re.sub(r"[_.]", "-", account)
