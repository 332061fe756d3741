"""From cells to rows in one normal form, so that any spelling of a row is the same row."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial

from queueledger.billing.importing.cells import Spelling, quoted, read_amount, read_time
from queueledger.billing.importing.columns import read_header
from queueledger.billing.importing.csv_reader import Sheet
from queueledger.billing.importing.problems import Problems
from queueledger.domain.accounting.facts import ImportFact
from queueledger.domain.errors import InputError
from queueledger.domain.instants import Instant, instant_text
from queueledger.domain.queues.references import DEFAULT_QUEUE, NO_QUEUE, QueueRef
from queueledger.domain.units import WELL_KNOWN, Units
from queueledger.store.import_staging import Row

_NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
_QUEUE = re.compile(r"[a-z0-9]([a-z0-9._-]{0,251}[a-z0-9])?")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|#+)")
_MAX_NAME = 253
_MAX_LABEL = 63
_MAX_LABELS = 100_000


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
        self.columns = read_header(sheet.header, sheet.header_line, known.get("resource", ()))
        self._sheet = sheet
        self._spelling = spelling
        self._now = now
        self._units = units
        self._queue = lru_cache(maxsize=4096)(partial(_queue, known=queues))
        self._exact = {name: set(known.get(name, ())) for name in ("tenant", "node_class")}
        self._folded = {
            name: {each.casefold(): each for each in sorted(values)}
            for name, values in self._exact.items()
        }

    def __iter__(self) -> Iterator[Row]:
        """The good rows. If there are bad ones, it ends by raising them."""
        problems = Problems()
        for line, cells in self._sheet.above_header():
            with suppress(_CellError):
                self._row(line, cells)
                problems.add(line, None, "a row of data is above the header; was the file sorted?")
        for line, cells in self._sheet:
            try:
                yield self._row(line, cells)
            except _CellError as error:
                problems.add(line, *error.args)
        problems.check()

    def _row(self, line: int, cells: Sequence[str]) -> Row:
        columns = self.columns
        if len(cells) < columns.width or any(cells[columns.width :]):
            raise _CellError(None, f"{len(cells)} cells, but the header has {columns.width}")

        def field[T](name: str, read: Callable[..., T], *given: str) -> T:
            at = columns.fields.get(name)
            return _read(name, "" if at is None else cells[at], read, *given)

        name, namespace = field("name", _name), field("namespace", _namespace)
        start, end = field("start", self._time), field("end", self._time)
        if end < start:
            raise _CellError("end", f"{instant_text(end)} is before {instant_text(start)}")
        amounts = {
            resource: _read(resource, cells[at], self._amount, resource)
            for resource, at in columns.resources.items()
            if cells[at]
        }
        for at in columns.doubtful:
            if cells[at][:1].isdigit():
                raise _CellError(
                    quoted(self._sheet.header[at]),
                    "this looks like an amount, but the column is not a resource; rename it to "
                    "one, such as cpu, memory or nvidia.com/gpu, or remove it",
                )
        fact = ImportFact(
            queue=field("queue", self._queue, namespace),
            start=start,
            end=end,
            resources={name: amount for name, amount in sorted(amounts.items()) if amount != "0"},
            tenant=field("tenant", self._label, "tenant"),
            node_class=field("node_class", self._label, "node_class"),
        )
        return Row(line, namespace, name, fact)

    def _time(self, text: str) -> Instant:
        instant = read_time(_plain(_required(text)), self._spelling)
        if instant > self._now:
            raise InputError(f"{instant_text(instant)} is in the future; check --tz and the date")
        return instant

    def _amount(self, text: str, resource: str) -> str:
        decimal, delimiter = self._spelling.decimal, self._sheet.delimiter
        return read_amount(_plain(text), resource, decimal, delimiter, self._units)

    def _label(self, text: str, column: str) -> str:
        """Case counts in a label's value, so a slip of case would bill a tenant of its own."""
        if text and text not in self._exact[column]:
            text = _text(text, _MAX_LABEL)
            other = self._folded[column].setdefault(text.casefold(), text)
            if other != text and text not in self._exact[column]:
                raise InputError(f"{quoted(text)} is {quoted(other)} elsewhere; spell them alike")
            if len(self._exact[column]) >= _MAX_LABELS:
                raise InputError(f"more different values than the limit of {_MAX_LABELS:,}")
            self._exact[column].add(text)
        return text


def _read[T](column: str, text: str, read: Callable[..., T], *given: str) -> T:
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


def _required(text: str) -> str:
    if not text:
        raise InputError("it is empty")
    return text


def _plain(text: str) -> str:
    """Full-width letters and digits, and no-break spaces, as their usual selves."""
    if text.isascii() or any(unicodedata.category(each) == "No" for each in text):
        return text  # 10² is not 102.
    return unicodedata.normalize("NFKC", text)


def _text(text: str, limit: int) -> str:
    text = unicodedata.normalize("NFC", text)
    if _CONTROL.search(text):
        raise InputError(f"{quoted(text)} holds a line break, tab or other control character")
    if len(text) > limit:
        raise InputError(f"{quoted(text)} is longer than the limit of {limit} characters")
    return text


def _name(text: str) -> str:
    return _text(_required(text), _MAX_NAME)


def _namespace(text: str) -> str:
    namespace = _plain(_required(text)).lower()
    if not _NAMESPACE.fullmatch(namespace):
        raise InputError(f"{quoted(text)} is not a namespace's name (up to 63 of a-z, 0-9 and -)")
    return namespace


def _queue(text: str, namespace: str, known: Collection[QueueRef]) -> str:
    """Any spelling of a queue that the namespace can use. Empty is Volcano's `default`."""
    queue = _plain(text).lower() or DEFAULT_QUEUE
    if not queue.startswith(f"{namespace}/"):
        named = QueueRef.from_user(queue, namespace, known)
        # Another namespace's mirror keeps its name, as when the collector records it.
        queue = str(named) if named.namespace in ("", namespace) else queue
    if queue != NO_QUEUE and not _QUEUE.fullmatch(queue.removeprefix(f"{namespace}/")):
        raise InputError(
            f"{quoted(text)} is neither a Queue's name nor {namespace}/<a NamespaceQueue's name>"
        )
    return queue
