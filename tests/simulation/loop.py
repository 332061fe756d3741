"""An event loop whose time jumps, and processes on it that can be stopped between any two steps."""

import asyncio
import heapq
import itertools
from contextvars import Context, ContextVar, copy_context

START = 1_772_326_740
"""2026-03-01T00:59:00Z, so that a run crosses the edge of an hour."""

_PROCESS = ContextVar("process", default=None)


class Handle:
    """Much cheaper than asyncio's, of which a run makes thousands."""

    __slots__ = ("args", "callback", "context")

    def __init__(self, callback, args, context):
        self.callback, self.args = callback, args
        self.context = copy_context() if context is None else context

    def cancel(self):
        self.callback = None


class Loop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.now = 0.0
        self._timers = []
        self._order = itertools.count()
        self._outside = Context()
        self.errors = []
        self._main = None
        self.set_exception_handler(lambda _, context: self.fail(context))

    def fail(self, context):
        self.errors.append(context)
        self._main.cancel()

    def time(self):
        return self.now

    def call_soon(self, callback, *args, context=None):
        self._ready.append(handle := Handle(callback, args, context))
        return handle

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        timer = Handle(callback, args, context)
        heapq.heappush(self._timers, (when, next(self._order), timer))
        return timer

    def at(self, when, callback, *args):
        """Call back outside every process, so that no pause or crash holds it up."""
        timer = Handle(callback, args, self._outside)
        heapq.heappush(self._timers, (when, next(self._order), timer))

    def _run_once(self):
        ready = self._ready
        while ready or not self._stopping:
            if ready:
                handle = ready.popleft()
            else:
                when, _, handle = heapq.heappop(self._timers)
                self.now = max(self.now, when)
            if handle.callback is None:
                continue
            process = handle.context.get(_PROCESS)
            # `may_run` can kill the process, and so cancel this very handle.
            if (process is None or process.may_run(handle)) and handle.callback:
                try:
                    handle.context.run(handle.callback, *handle.args)
                except Exception as error:
                    self.fail({"exception": error})

    def play(self, main):
        """Run `main`, end whatever it leaves running, and raise what any callback raised."""
        try:
            Clock.loop = self
            self._main = self.create_task(main)
            self.run_until_complete(asyncio.wait([self._main]))
            if self.errors:
                raise self.errors[0].get("exception") or AssertionError(self.errors[0])
            return self._main.result()
        finally:
            if tasks := asyncio.all_tasks(self):
                for task in tasks:
                    task.cancel()
                self.run_until_complete(asyncio.wait(tasks))
            self.close()


class Process:
    """Runs `work` again after each of the errors that a supervisor would expect."""

    def __init__(self, loop, work, expected=(), skew=0):
        self.skew = skew
        self.alive = True
        self.paused_until = 0
        self._loop = loop
        self._held = None
        self._trap = None
        context = Context()
        context.run(_PROCESS.set, self)
        self._task = loop.create_task(self._keep(work, expected), context=context)

    async def _keep(self, work, expected):
        while self.alive:
            try:
                await work()
            except expected:
                await asyncio.sleep(1)
            except Exception as error:
                self._loop.fail({"exception": error})
                break

    def may_run(self, handle):
        if self._trap:
            steps, action = self._trap
            self._trap = (steps - 1, action) if steps else None
            if not steps:
                action()
        if self._held is not None:
            self._held.append(handle)
        return self._held is None

    def after_steps(self, steps, action):
        self._trap = steps, action

    def pause(self, seconds):
        if self._held is None and self.alive:
            self._held, self.paused_until = [], self._loop.now + seconds
            self._loop.at(self.paused_until, self._resume)

    def _resume(self):
        self._loop._ready.extend(self._held or ())
        self._held = None

    def kill(self):
        """What it has sent still arrives; it sends nothing more."""
        self.alive, self._trap = False, None
        self._resume()
        self._task.cancel()


def refuse_the_dead():
    """A task may take a step between its process's death and its own cancellation."""
    if (process := _PROCESS.get()) and not process.alive:
        raise ConnectionResetError


class Clock:
    """Stands in for the module `time`. Each process has its own idea of the time of day."""

    loop = None

    @staticmethod
    def time():
        process = _PROCESS.get()
        return START + Clock.loop.now + (process.skew if process else 0)

    @staticmethod
    def monotonic():
        return Clock.loop.now


def settle(future, outcome):
    if not future.done():
        (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)
        # Its process may die before it looks.
        future.exception()
