"""From cells to rows in one normal form, so that any spelling of a row is the same row."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial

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
        self._is_bytes = lru_cache(maxsize=4096)(units.is_bytes)
        self._resource = lru_cache(maxsize=4096)(partial(resource_named, known=resources))
        self._queue = lru_cache(maxsize=4096)(partial(read_queue, known=queues))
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
        cell, is_sacct = partial(self._cell, cells), self._sheet.is_sacct
        times = cell("start"), cell("end")
        if _TOTAL.fullmatch(next(filter(None, cells))) and not re.search("[0-9]", "".join(times)):
            return True
        self._check_width(cells)
        if not re.search("[0-9]", "".join(cells)):
            raise _CellError(
                None,
                "it has no time or amount; if it gives units, which would change what the "
                "amounts mean, move them into the header, as in Memory (GiB)",
            )
        job = cell("job_id") or (cell("name") if is_sacct else "")
        if slurm.is_step(job, self._last_job, is_sacct):
            self.steps += 1
            return True
        self._last_job = job
        lacks_time = any(each in slurm.NO_TIME for each in times)
        if is_sacct and (lacks_time or cell("state") in slurm.UNFINISHED_STATES):
            self.unfinished += 1
            return True
        return False

    def _check_width(self, cells: Sequence[str]) -> None:
        width = self.columns.width
        if len(cells) < width or any(cells[width:]):
            raise _CellError(None, f"{len(cells)} cells, but the header has {width}")

    def _row(self, line: int, cells: Sequence[str]) -> Row:
        self._check_width(cells)
        cell = partial(self._cell, cells)

        def field[T](name: str, read: Callable[..., T], *given: object) -> T:
            return _read(name, cell(name), read, *given)

        ids = (field(name, read_text, _MAX_LABEL) for name in ("job_id", "task_id") if cell(name))
        job_id = "_".join(each.removesuffix(".0") for each in ids).lstrip(NUMBERED)
        name = _read("name", cell("name") or job_id, read_name)
        namespace = field("namespace", self._namespace)
        start = field("start", self._time)
        if "end" in self.columns.fields:
            end = field("end", self._time)
        else:
            end = field("duration", self._end_after, start)
        if end < start:
            raise _CellError("end", f"{instant_text(end)} is before {instant_text(start)}")
        tres, gpu_type = field("tres", slurm.read_tres)
        node_class = self._spelling.renamed(cell("node_class") or gpu_type)
        fact = ImportFact(
            queue=field("queue", self._queue, namespace),
            start=start,
            end=end,
            resources=self._resources(cells, tres),
            tenant=field("tenant", self._label, "tenant"),
            node_class=_read("node_class", node_class, self._label, "node_class"),
            job_id=job_id,
        )
        return Row(line, namespace, name, fact)

    def _resources(self, cells: Sequence[str], tres: Mapping[str, str]) -> dict[str, str]:
        columns, amounts = self.columns, {}
        for name, text in tres.items():
            if resource := self._resource(self._spelling.renamed(name)):
                amounts[resource] = _read(name, text, self._amount, resource)
            elif name not in columns.ignored and len(columns.ignored) < _MAX_IGNORED:
                columns.ignored.append(name)
        for resource, at in columns.resources.items():
            if cells[at] and resource not in amounts:
                amounts[resource] = _read(resource, cells[at], self._in_column, resource, cells)
        for at in columns.doubtful:
            if _AN_AMOUNT.match(cells[at]):
                raise _CellError(
                    quoted(self._sheet.header[at]),
                    "this looks like an amount, but the column is not a resource; rename it to "
                    "one, such as cpu, memory or nvidia.com/gpu, or remove it",
                )
        return {name: amount for name, amount in sorted(amounts.items()) if amount != "0"}

    def _in_column(self, text: str, resource: str, cells: Sequence[str]) -> str:
        if not (self._sheet.is_sacct and resource == "memory"):
            return self._amount(text, resource, self.columns.units[resource])
        at = self.columns.resources.get("cpu")
        cpus = "" if at is None else cells[at]
        text, times = slurm.whole_memory(text, cpus, self._cell(cells, "nodes"))
        each = self._amount(text, resource, self.columns.units[resource])
        return decimal_text(parse_quantity(each) * times)

    def _amount(self, text: str, resource: str, unit: str = "") -> str:
        return read_amount(plain(text), self._notation, self._is_bytes(resource), unit)

    def _namespace(self, text: str) -> str:
        text = slurm.namespace_of(text) if self._has_accounts else text
        return read_namespace(text or self._spelling.namespace or "")

    def _time(self, text: str) -> Instant:
        return self._past(read_time(plain(required(text)), self._spelling, self._orders))

    def _end_after(self, text: str, start: Instant) -> Instant:
        unit = self.columns.units["duration"]
        return self._past(start + read_duration(plain(required(text)), self._notation, unit))

    def _past(self, instant: Instant) -> Instant:
        if instant > self._now:
            raise InputError(f"{instant_text(instant)} is in the future; check --tz and the date")
        return instant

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
