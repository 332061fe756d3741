"""From cells to rows in one normal form, so that any spelling of a row is the same row."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from operator import itemgetter

from queueledger.billing.importing import slurm
from queueledger.billing.importing.amounts import Notation, read_amount
from queueledger.billing.importing.cells import Spelling, plain, quoted, required
from queueledger.billing.importing.columns import heading, read_header, resource_named
from queueledger.billing.importing.csv_reader import Sheet
from queueledger.billing.importing.durations import read_duration
from queueledger.billing.importing.names import read_name, read_namespace, read_queue, read_text
from queueledger.billing.importing.problems import Problems
from queueledger.billing.importing.times import ANY_ORDER, date_orders, read_time
from queueledger.domain.accounting.facts import ImportFact
from queueledger.domain.errors import InputError
from queueledger.domain.instants import Instant, instant_text, moment_of
from queueledger.domain.quantities import decimal_text, parse_quantity
from queueledger.domain.queues.references import QueueRef
from queueledger.domain.units import WELL_KNOWN, Units
from queueledger.store.import_staging import NUMBERED, Row

_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!|CALC!|#+)")
_TOTAL = re.compile(r"((grand |sub)?totals?|sum):?", re.IGNORECASE)
_AN_AMOUNT = re.compile(r"[0-9]|gpu:", re.IGNORECASE)
_DIGIT = re.compile("[0-9]")
_FIELDS = "job_id", "task_id", "name", "namespace", "start", "queue", "tenant", "node_class", "tres"
_REMEMBERED = 4096
_MAX_REMEMBERED_CHARACTERS = 256
_MAX_LABEL = 63
_MAX_LABELS = 100_000
_MAX_IGNORED = 1000


class _CellError(Exception):
    """Its arguments are the column, or None for the whole row, and the cause."""


class Rows:
    """`known` has the ledger's spellings of each `resource`, `tenant` and `node_class`."""

    def __init__(
        self,
        sheet: Sheet,
        spelling: Spelling,
        known: Mapping[str, Collection[str]],
        now: Instant,
        units: Units = WELL_KNOWN,
        queues: Collection[QueueRef] = (),
    ) -> None:
        resources = known.get("resource", ())
        columns = read_header(sheet.header, sheet.header_line, resources, sheet.is_sacct)
        if "namespace" not in columns.fields and not spelling.namespace:
            raise InputError(
                f"line {sheet.header_line}: the header has no column namespace; add it, say which "
                "it is with --rename COLUMN=namespace, or give --namespace"
            )
        self.columns = columns
        self.steps = self.unfinished = 0
        """How many of Slurm's rows were left out for being so."""
        self._sheet, self._spelling, self._now = sheet, spelling, now
        self._notation = Notation(
            sheet.delimiter, spelling.decimal, spelling.byte_units, sheet.is_sacct
        )
        self._orders = ANY_ORDER
        self._last_job = ""
        self._has_accounts = heading(self._cell(sheet.header, "namespace")) == "account"
        self._is_bytes = lru_cache(_REMEMBERED)(units.is_bytes)
        self._resource = lru_cache(_REMEMBERED)(partial(resource_named, known=resources))
        self._read_namespace = _remembering("namespace", self._namespace)
        self._read_queue = _remembering("queue", partial(read_queue, known=queues))
        self._read_tenant = _remembering("tenant", self._label, "tenant")
        self._read_node_class = _remembering("node_class", self._label, "node_class")
        self._read_duration = _remembering("duration", self._duration)
        self._read_tres = lru_cache(_REMEMBERED)(_tres)
        self._read_amounts = lru_cache(_REMEMBERED)(self._amounts)
        # A column that the file lacks is read from an empty cell, which is put after the last.
        self._fields = itemgetter(*(columns.fields.get(name, -1) for name in _FIELDS))
        slurms = (columns.fields.get(name, -1) for name in ("tres", "nodes"))
        self._amount_cells = itemgetter(*columns.resources.values(), *slurms)
        self._exact = {name: set(known.get(name, ())) for name in ("tenant", "node_class")}
        self._folded = {
            name: {each.casefold(): each for each in sorted(values)}
            for name, values in self._exact.items()
        }

    def __iter__(self) -> Iterator[Row]:
        """The good rows. If there are bad ones, it ends by raising them."""
        if not self._spelling.date_order:
            self._orders = date_orders(self._times(), moment_of(self._now).year)
        problems = Problems()
        for line, cells in self._sheet.above_header():
            with suppress(_CellError):
                self._check_width(cells)
                self._row(line, cells)
                problems.add(line, None, "a row of data is above the header; was the file sorted?")
        for line, cells in self._sheet:
            try:
                if not self._is_left_out(cells):
                    yield self._row(line, cells)
            except _CellError as error:
                problems.add(line, *error.args)
        problems.check()

    def _cell(self, cells: Sequence[str], name: str) -> str:
        at = self.columns.fields.get(name, len(cells))
        return cells[at] if at < len(cells) else ""

    def _times(self) -> Iterator[tuple[int, str]]:
        for line, cells in self._sheet:
            for name in ("start", "end"):
                yield line, plain(self._cell(cells, name))

    def _is_left_out(self, cells: Sequence[str]) -> bool:
        """Whether it is a total, a job's step, or a job that has yet to end."""
        cell, is_sacct = self._cell, self._sheet.is_sacct
        is_total = _TOTAL.fullmatch(cells[0] or next(filter(None, cells)))
        if is_total and not _DIGIT.search(cell(cells, "start") + cell(cells, "end")):
            return True
        self._check_width(cells)
        if not _DIGIT.search("".join(cells)):
            raise _CellError(
                None,
                "it has no time or amount; if it gives units, which would change what the "
                "amounts mean, move them into the header, as in Memory (GiB)",
            )
        job = cell(cells, "job_id") or (cell(cells, "name") if is_sacct else "")
        if "." in job and slurm.is_step(job, self._last_job, is_sacct):
            self.steps += 1
            return True
        self._last_job = job
        if is_sacct and (
            cell(cells, "start") in slurm.NO_TIME
            or cell(cells, "end") in slurm.NO_TIME
            or cell(cells, "state") in slurm.UNFINISHED_STATES
        ):
            self.unfinished += 1
            return True
        return False

    def _check_width(self, cells: Sequence[str]) -> None:
        width = self.columns.width
        if len(cells) != width and (len(cells) < width or any(cells[width:])):
            raise _CellError(None, f"{len(cells)} cells, but the header has {width}")

    def _row(self, line: int, cells: Sequence[str]) -> Row:
        """The cells must have the header's width. Only the first bad one is reported."""
        columns, cells = self.columns, [*cells, ""]
        job_id, task_id, name, namespace, began, queue, tenant, node_class, tres = self._fields(
            cells
        )
        if job_id or task_id:
            job_id = _job_id(job_id, task_id)
        name = _read("name", name or job_id, read_name)
        namespace = self._read_namespace(namespace)
        start = _read("start", began, self._time)
        if "end" in columns.fields:
            end = _read("end", cells[columns.fields["end"]], self._time)
        else:
            end = start + self._read_duration(cells[columns.fields["duration"]])
            if end > self._now:
                raise _CellError("duration", _in_the_future(end))
        if end < start:
            raise _CellError("end", f"{instant_text(end)} is before {instant_text(start)}")
        # A huge cell must not be kept.
        amounts = self._amount_cells(cells)
        is_short = len("".join(amounts)) <= _MAX_REMEMBERED_CHARACTERS
        _, gpu_type = (self._read_tres if is_short else _tres)(tres)
        queue = self._read_queue(queue, namespace)
        resources = (self._read_amounts if is_short else self._amounts)(*amounts)
        for at in columns.doubtful:
            if _AN_AMOUNT.match(cells[at]):
                raise _CellError(
                    quoted(self._sheet.header[at]),
                    "this looks like an amount, but the column is not a resource; rename it to "
                    "one, such as cpu, memory or nvidia.com/gpu, or remove it",
                )
        tenant = self._read_tenant(tenant)
        node_class = self._read_node_class(self._spelling.renamed(node_class or gpu_type))
        fact = ImportFact(queue, start, end, resources, tenant, node_class, job_id=job_id)
        return Row(line, namespace, name, fact)

    def _amounts(self, *texts: str) -> dict[str, str]:
        """From the cells of the resources, the TRES and the nodes. Equal rows share the result."""
        columns, amounts = self.columns, {}
        *own, tres, nodes = texts
        for name, text in _tres(tres)[0].items():
            if resource := self._resource(self._spelling.renamed(name)):
                amounts[resource] = _read(name, text, self._amount, resource)
            elif name not in columns.ignored and len(columns.ignored) < _MAX_IGNORED:
                columns.ignored.append(name)
        cells = dict(zip(columns.resources, own, strict=True))
        counts = cells.get("cpu", ""), nodes
        for resource, text in cells.items():
            if text and resource not in amounts:
                amounts[resource] = _read(resource, text, self._in_column, resource, *counts)
        return {name: amount for name, amount in sorted(amounts.items()) if amount != "0"}

    def _in_column(self, text: str, resource: str, cpus: str, nodes: str) -> str:
        if not (self._sheet.is_sacct and resource == "memory"):
            return self._amount(text, resource, self.columns.units[resource])
        text, times = slurm.whole_memory(text, cpus, nodes)
        each = self._amount(text, resource, self.columns.units[resource])
        return decimal_text(parse_quantity(each) * times)

    def _amount(self, text: str, resource: str, unit: str = "") -> str:
        return read_amount(plain(text), self._notation, self._is_bytes(resource), unit)

    def _namespace(self, text: str) -> str:
        text = slurm.namespace_of(text) if self._has_accounts else text
        return read_namespace(text or self._spelling.namespace or "")

    def _time(self, text: str) -> Instant:
        instant = read_time(plain(required(text)), self._spelling, self._orders)
        if instant > self._now:
            raise InputError(_in_the_future(instant))
        return instant

    def _duration(self, text: str) -> int:
        unit = self.columns.units["duration"]
        return read_duration(plain(required(text)), self._notation, unit)

    def _label(self, text: str, column: str) -> str:
        """Case counts in a label's value, so a slip of case would bill a tenant of its own."""
        if text and text not in self._exact[column]:
            text = read_text(text, _MAX_LABEL)
            other = self._folded[column].setdefault(text.casefold(), text)
            if other != text and text not in self._exact[column]:
                raise InputError(f"{quoted(text)} is {quoted(other)} elsewhere; spell them alike")
            if len(self._exact[column]) >= _MAX_LABELS:
                raise InputError(f"more different values than the limit of {_MAX_LABELS:,}")
            self._exact[column].add(text)
        return text


def _in_the_future(instant: Instant) -> str:
    return f"{instant_text(instant)} is in the future; check --tz and the date"


def _job_id(job: str, task: str) -> str:
    cells = ("job_id", job), ("task_id", task)
    ids = [_read(name, text, read_text, _MAX_LABEL) for name, text in cells if text]
    return "_".join([each.removesuffix(".0") for each in ids]).lstrip(NUMBERED)


def _tres(text: str) -> tuple[dict[str, str], str]:
    return _read("tres", text, slurm.read_tres)


def _remembering[T](column: str, read: Callable[..., T], *fixed: object) -> Callable[..., T]:
    """For a column whose values repeat. Only good values are kept, and those are short."""
    return lru_cache(_REMEMBERED)(lambda text, *given: _read(column, text, read, *given, *fixed))


def _read[T](column: str, text: str, read: Callable[..., T], *given: object) -> T:
    try:
        if "\ufffd" in text:
            raise InputError(
                f"{quoted(text)} is in another encoding; name it, such as --encoding cp1252, "
                "or save the file as UTF-8"
            )
        if text.startswith("#") and _SPREADSHEET_ERROR.fullmatch(text):
            raise InputError(f"{quoted(text)} is a spreadsheet's error, not a value")
        return read(text, *given)
    except InputError as error:
        raise _CellError(column, str(error)) from None
