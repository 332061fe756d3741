"""Output to a reader that may leave early, as `head` does."""

import io
import sys
from typing import Any


class _Pipe(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except ConnectionError:
            return len(data)


def discard_output_to_closed_pipes() -> None:
    """Stopping instead could leave an install or a rebuild half done, or hide a failed check."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__") and not stream.isatty():
            pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
            by_line = stream.line_buffering or stream.write_through
            setattr(
                sys, name, io.TextIOWrapper(pipe, stream.encoding, stream.errors, None, by_line)
            )
