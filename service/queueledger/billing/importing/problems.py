"""What is wrong with a file, by line and column."""

from queueledger.domain.errors import InputError

MAX_PROBLEMS = 20


class Problems:
    """Gathers enough to fix a file in few attempts, and stops the work once it has."""

    def __init__(self) -> None:
        self._found: list[tuple[int, str]] = []

    def add(self, line: int, column: str | None, cause: str) -> None:
        where = f"line {line}, column {column}" if column else f"line {line}"
        self._found.append((line, f"{where}: {cause}"))
        if len(self._found) >= MAX_PROBLEMS:
            self.check()

    def check(self) -> None:
        if self._found:
            lines = [text for _, text in sorted(self._found, key=lambda each: each[0])]
            more = ["There may be more."] * (len(lines) >= MAX_PROBLEMS)
            raise InputError("\n".join(["nothing was imported:", *lines, *more]))
