"""A plan as text for people, and as manifests for kubectl."""

import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import yaml

from queueledger.cli.output import print_table, terminal_text
from queueledger.domain.planning.effects import Outcome
from queueledger.domain.planning.report import Report
from queueledger.domain.planning.steps import STEP_LABEL, Step
from queueledger.domain.scheduling.state import PODS
from queueledger.domain.units import by_interest

_BACK = "#back "
_MOST_ROWS = 50
_WIDTH = 100


def print_report(report: Report) -> None:
    print("Steps" if report.steps else "There is nothing to change.")
    for step in report.steps:
        print(_wrapped(step.summary, f"  {step.name}. "))
        names = ", ".join(f"{each['kind']} {each['metadata']['name']}" for each in step.objects)
        print(_wrapped(names, "     "))
        for each in step.objects:
            for text in filter(_is_configuration, (each.get("data") or {}).values()):
                print(textwrap.indent(text.rstrip(), "       "))
    print("\nQueues afterwards" if report.steps else "\nQueues")
    header = [
        "QUEUE",
        "CHANGE",
        "WEIGHT",
        "RESOURCE",
        "ALLOCATED",
        "GUARANTEE",
        "DESERVED",
        "CAPABILITY",
    ]
    print_table(header, _queue_rows(report), right=(2, 4, 5, 6, 7))

    changed = [each for each in report.effects if each.outcome is not Outcome.WAITS]
    evicts = any(each.outcome is Outcome.EVICTED for each in changed)
    print("\nJobs" if evicts else "\nJobs: no running pod is evicted")
    rows = [[each.job, each.queue, each.outcome, each.detail] for each in changed]
    _print_some(["JOB", "QUEUE", "EFFECT", "DETAIL"], rows)
    if waiting := len(report.effects) - len(changed):
        print(f"Jobs that go on waiting: {waiting}")

    print(f"\nCould be evicted later, by reclaim{'' if report.evictable else ': nobody'}")
    rows = [[e.queue, str(e.pods), _amounts(e.resources), e.cause] for e in report.evictable]
    _print_some(["QUEUE", "PODS", "HOLDING", "WHY"], rows)
    if remarks := list(_remarks(report)):
        print("\nNotes")
        print("\n".join(_wrapped(each, "  - ") for each in remarks))
    if report.steps:
        print("\nTo apply, save this command's output with -o yaml as plan.yaml, and run:")
        print("\n".join(f"  {_command(step)}" for step in report.steps))
        print("Keep the file: it also has the way back.")
    if report.next:
        print("\nThen, to move a team to queues of its own:")
        print("\n".join(f"  {terminal_text(command)}" for command in report.next))


def print_manifests(report: Report) -> None:
    """Applying the whole output takes every step, and never the way back."""
    evicted = (each for each in report.effects if each.outcome is Outcome.EVICTED)
    lines = [f"EVICTS: {each.job} {each.detail}." for each in evicted] + list(_remarks(report))
    print("".join(f"{_wrapped(line, '# ', '# ')}\n#\n" for line in lines), end="")
    if not report.steps:
        print("# There is nothing to change.")
        return
    print("# Apply the steps in order. If Volcano's webhook refuses one, run it again.")
    print("".join(f"#   {_command(step)}\n" for step in report.steps), end="")
    print("".join(map(_documents, report.steps)), end="")
    print("\n# The way back. First delete any NamespaceQueues that were created since.")
    print(f"#   sed -n 's/^{_BACK}//p' plan.yaml > back.yaml")
    for command in (*(_command(step, "back.yaml") for step in report.way_back), *report.deletions):
        print(f"#   {command}")
    lines = "".join(map(_documents, report.way_back)).split("\n")[:-1]
    print("\n".join(_BACK + line for line in lines))


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, data: str) -> yaml.ScalarNode:
        # Kubernetes also reads y, n and 1e3 as other things than text.
        is_odd = data.lower() in ("y", "n") or data[:1].isdigit()
        style = "|" if "\n" in data else "'" if is_odd else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.text)


def _documents(step: Step) -> str:
    body = yaml.dump_all(step.objects, Dumper=_Dumper, sort_keys=False)
    return f"---\n{_wrapped(step.summary, f'# Step {step.name}: ', '# ')}\n{body}"


def _command(step: Step, file: str = "plan.yaml") -> str:
    return f"kubectl apply -f {file} -l {STEP_LABEL}={step.name}"


def _is_configuration(text: str | None) -> bool:
    return "tiers" in (text or "")


def _remarks(report: Report) -> Iterator[str]:
    for each in report.problems:
        yield f"Afterwards, {each.cause}. Fix: {each.fix.removesuffix('.')}."
    yield from report.notes


def _queue_rows(report: Report) -> Iterator[list[object]]:
    limited = {n for row in report.queues for n in (*row.guarantee, *row.deserved, *row.capability)}
    for row in report.queues:
        amounts = row.allocated, row.guarantee, row.deserved, row.capability
        resources = by_interest({name for each in amounts for name in each} & limited - {PODS})
        first: list[object] = ["  " * row.depth + row.name, row.change, row.weight]
        for resource in resources or [""]:
            yield [*first, resource, *(each.get(resource, "-") for each in amounts)]
            first = ["", "", ""]


def _print_some(header: list[str], rows: list[list[str]]) -> None:
    if rows:
        print_table(header, rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        print(f"and {len(rows) - _MOST_ROWS} more, which -o json lists")


def _amounts(resources: dict[str, str]) -> str:
    names: Iterable[str] = by_interest(resources)
    return ", ".join(f"{resources[name]} {name}" for name in names)


def _wrapped(text: str, first: str, later: str = "") -> str:
    return textwrap.fill(
        terminal_text(text),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=later or " " * len(first),
        break_on_hyphens=False,
        break_long_words=False,
    )
