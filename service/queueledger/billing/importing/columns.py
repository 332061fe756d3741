"""What each column of a header holds."""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from queueledger.billing.importing.cells import quoted
from queueledger.billing.importing.durations import SECONDS_IN
from queueledger.domain.errors import InputError
from queueledger.domain.units import STANDARD

MAX_RESOURCES = 64
REQUIRED = ("name", "start", "end")


def heading(cell: str) -> str:
    """A column's name without the ways of writing it that make no difference."""
    return re.sub(r"[\s_()\[\]-]", "", cell).casefold()


_DURATIONS = {
    **{
        name + unit: unit
        for name in ("duration", "elapsed", "elapsedtime", "runtime")
        for unit in ("", *SECONDS_IN)
    },
    "elapsedraw": "s",
}
# Of several headings for one field, the first that a file has counts. A plain "id" is left out:
# it may number the rows, and another export would then bill them again.
_HEADINGS = {
    "name": ("name", "jobname", "job", "podname", "pod", "workload"),
    "job_id": ("jobid", "jobidraw", "arrayjobid"),
    "task_id": ("taskid", "arraytaskid", "arrayindex", "taskindex"),
    "namespace": ("namespace", "account"),
    "queue": ("queue", "queuename", "partition"),
    "start": ("start", "starttime", "started", "startedat", "startdate", "begin"),
    "end": (
        "end",
        "endtime",
        "ended",
        "endedat",
        "enddate",
        "finished",
        "finishedat",
        "finishtime",
    ),
    "duration": tuple(_DURATIONS),
    "tenant": ("tenant",),
    "node_class": ("nodeclass", "gputype", "gpumodel"),
    "tres": ("alloctres", "reqtres"),
    "state": ("state",),
    "nodes": ("nnodes", "allocnodes"),
}
_FIELDS = {each: name for name, headings in _HEADINGS.items() for each in headings}
_STANDS_IN = {"job_id": "name", "duration": "end"}
_RESOURCES = {
    **{heading(name): name for name in STANDARD.names if "*" not in name},
    **dict.fromkeys(("mem", "ram", "reqmem"), "memory"),
    **dict.fromkeys(("cpu", "cpus", "vcpu", "vcpus", "cores", "cpucores", "cpucount"), "cpu"),
    **dict.fromkeys(("numcpus", "ncpus", "alloccpus"), "cpu"),
    **dict.fromkeys(("gpu", "gpus", "gpucount", "numgpus", "ngpus", "gres/gpu"), "nvidia.com/gpu"),
}
_BYTE_UNIT = re.compile(r"(.+?)[ _(\[]+([kmgt]i?b|[kmgt]i)[)\]]?", re.IGNORECASE)
_HUGE_PAGES = re.compile(r"hugepages-([0-9]{1,6})([kmg])i", re.IGNORECASE)
_EXTENDED = re.compile(r"([a-z0-9-]+(?:\.[a-z0-9-]+)+)/[a-z0-9][a-z0-9._-]{0,62}", re.IGNORECASE)
_LOWER_CASE_DOMAINS = ("nvidia.com", "amd.com", "google.com", "volcano.sh")
_LIKE_A_RESOURCE = re.compile(
    r"[cgnt]pu|(?<![a-z])(mem(?!ber|o\b)|v?ram\b|cores?\b)|hugepages|nvidia", re.IGNORECASE
)
# sacct has dozens of measurements, such as CPUTime and MaxRSS.
_LIKE_A_SLURM_RESOURCE = re.compile(r"gpu|gres|^reqcpus$", re.IGNORECASE)


@dataclass
class Columns:
    """Positions by name."""

    fields: dict[str, int] = field(default_factory=dict)
    resources: dict[str, int] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    """Those that the header gives, for resources and the duration."""
    ignored: list[str] = field(default_factory=list)
    doubtful: list[int] = field(default_factory=list)
    """Ignored, but named like a resource: an amount in one would be lost."""
    width: int = 0


def lacking_fields(header: Iterable[str]) -> list[str]:
    found = {_FIELDS.get(heading(cell), "") for cell in header}
    return [name for name in REQUIRED if name not in {_STANDS_IN.get(f, f) for f in found}]


def read_header(
    header: Sequence[str], line: int, known: Collection[str], is_sacct: bool = False
) -> Columns:
    columns = Columns(width=max(at + 1 for at, cell in enumerate(header) if cell))
    headings = list(map(heading, header))
    for name, own in _HEADINGS.items():
        if chosen := next((each for each in own if each in headings), None):
            columns.fields[name], *others = (at for at, h in enumerate(headings) if h == chosen)
            if others:
                raise _twice(line, columns.fields[name], others[0], name)
    if "end" in columns.fields:
        columns.fields.pop("duration", None)
    else:
        columns.units["duration"] = _DURATIONS[headings[columns.fields["duration"]]]
    if not is_sacct:
        columns.fields.pop("state", None)
        columns.fields.pop("nodes", None)

    taken = set(columns.fields.values())
    for at, cell in enumerate(header):
        if not cell or at in taken:
            continue
        resource, unit = _resource_and_unit(cell, known)
        if resource and resource not in columns.resources:
            columns.resources[resource], columns.units[resource] = at, unit
        elif resource and not is_sacct:
            raise _twice(line, columns.resources[resource], at, resource)
        else:
            columns.ignored.append(cell)
            pattern = _LIKE_A_SLURM_RESOURCE if is_sacct else _LIKE_A_RESOURCE
            if pattern.search(cell) and not ("tres" in columns.fields or resource):
                columns.doubtful.append(at)
    _check(columns, line)
    return columns


def _twice(line: int, first: int, second: int, name: str) -> InputError:
    return InputError(f"line {line}: columns {first + 1} and {second + 1} are both {name}")


def _check(columns: Columns, line: int) -> None:
    optional = ("namespace", "queue", "tenant", "node_class")
    absent = [heading(name) for name in optional if name not in columns.fields]
    for cell in columns.ignored:
        for key in difflib.get_close_matches(heading(cell), absent, 1, 0.8):
            raise InputError(
                f"line {line}: is the column {quoted(cell)} meant to be {_FIELDS[key]}? "
                "Rename it, or remove it"
            )
    if not (columns.resources or "tres" in columns.fields):
        raise InputError(f"line {line}: no column is a resource, such as cpu or nvidia.com/gpu")
    if len(columns.resources) > MAX_RESOURCES:
        raise InputError(f"line {line}: more resources than the limit of {MAX_RESOURCES}")


def _resource_and_unit(cell: str, known: Collection[str]) -> tuple[str | None, str]:
    if name := resource_named(cell, known):
        return name, ""
    if len(cell) <= 400 and (parts := _BYTE_UNIT.fullmatch(cell)):
        unit = parts[2].capitalize() if len(parts[2]) == 2 and parts[2][1] in "iI" else parts[2]
        return resource_named(parts[1], known), unit
    return None, ""


def resource_named(cell: str, known: Collection[str]) -> str | None:
    """`known` are the resources in the ledger, whose letter case a header may have lost."""
    if pages := _HUGE_PAGES.fullmatch(cell):
        return f"hugepages-{pages[1]}{pages[2].upper()}i"
    if len(cell) <= 317 and (extended := _EXTENDED.fullmatch(cell)):
        if cell in known:
            return cell
        # Case counts after the slash (huawei.com/Ascend910), unless a spreadsheet has changed it.
        keeps_case = extended[1].islower() and extended[1] not in _LOWER_CASE_DOMAINS
        same = (name for name in sorted(known) if name.lower() == cell.lower())
        return next(same, cell if keeps_case else cell.lower())
    return _RESOURCES.get(heading(cell))
