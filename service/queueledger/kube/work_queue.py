"""Which namespaces need a pass."""

import asyncio

from queueledger.telemetry.tracing import MAX_LINKS, traceparent_of


class Marked:
    """A namespace is in one pass at a time. A mark that comes meanwhile waits for its end."""

    def __init__(self) -> None:
        self._marked: dict[str, _Mark] = {}
        self._taken: dict[str, _Mark] = {}
        self._any = asyncio.Event()

    def add(self, *names: str) -> None:
        for name in names:
            if name not in self._marked:
                self._marked[name] = _Mark()
                self._any.set()

    def trace(self, name: str) -> None:
        """Count the current span among the causes of this marked namespace's next pass."""
        causes = self._marked[name].causes
        if len(causes) < MAX_LINKS and (cause := traceparent_of()):
            causes.append(cause)

    def causes_of(self, name: str) -> list[str]:
        """The sampled traces behind the pass that this namespace is in."""
        return self._taken[name].causes

    async def take(self) -> set[str]:
        while not (names := {name for name in self._marked if name not in self._taken}):
            self._any.clear()
            await self._any.wait()
        self._taken |= {name: self._marked.pop(name) for name in names}
        return names

    def done(self, *names: str) -> None:
        for name in names:
            self._taken.pop(name).passed.set()
            if name in self._marked:
                self._any.set()

    async def passed(self, name: str) -> None:
        """Mark a namespace, and wait for the end of the pass that takes the mark."""
        self.add(name)
        await self._marked[name].passed.wait()


class _Mark:
    def __init__(self) -> None:
        self.causes: list[str] = []
        self.passed = asyncio.Event()
