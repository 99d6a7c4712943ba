"""A researcher's own agent, advantage, loss or sampler, called within a time limit.

Whatever goes wrong is a `UserError` with the file and line, so it is never scored as a choice.
"""

import asyncio
import inspect
import sys
import threading
import traceback
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, NoReturn

from nestrl.store.user_module import UserFunction, blaming, code_of
from nestrl.types.errors import UserError

_LEAST_LOADING_SECONDS = 30


@dataclass
class _Call:
    function: Callable[..., object]
    args: tuple[Any, ...]
    ended: Future[None] = field(default_factory=Future)
    value: Any = None
    error: BaseException | None = None
    task: asyncio.Task[None] | None = None

    def begin(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            self.value = self.function(*self.args)
        except BaseException as error:
            self.error = error
        if inspect.isawaitable(self.value):
            self.task = loop.create_task(self._finish(self.value))
        else:
            self.ended.set_result(None)

    async def _finish(self, awaitable: Awaitable[Any]) -> None:
        try:
            self.value = await awaitable
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            self.error = error
        self.ended.set_result(None)


class UserMethod:
    """The file and its function run on a thread of their own, which a hang cannot take from us.

    One event loop serves all its calls, since an async client is bound to the first that uses it.
    """

    def __init__(self, found: UserFunction, parameters: str, seconds: float) -> None:
        self._found = found
        self._seconds = seconds
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=_serve, args=[self._loop, self._calls], daemon=True)
        self._thread.start()
        weakref.finalize(self, _hand_over, self._loop, self._calls, None)
        loading = self._start(found.load, (parameters,))
        wait([loading.ended], max(seconds, _LEAST_LOADING_SECONDS))
        if loading.error:
            raise loading.error
        self._function = self._value(loading)
        code = code_of(self._function)
        self.is_async = bool(code and code.co_flags & inspect.CO_COROUTINE)

    def __call__(self, *args: Any) -> Any:
        call = self._start(self._function, args)
        wait([call.ended], self._seconds)
        return self._value(call)

    async def awaited(self, *args: Any) -> Any:
        call = self._start(self._function, args)
        await asyncio.wait([asyncio.wrap_future(call.ended)], timeout=self._seconds)
        return self._value(call)

    def refuse(self, returned: object, cure: str) -> NoReturn:
        code = code_of(self._function)
        place = f"{self._found.file}:{code.co_firstlineno}" if code else self._found.file
        shown = " ".join(f"{returned!r:.120}".split())
        raise UserError(f"{place}: {self._found.name} returned {shown}; {cure}")

    def _start(self, function: Callable[..., object], args: tuple[Any, ...]) -> _Call:
        _hand_over(self._loop, self._calls, call := _Call(function, args))
        return call

    def _value(self, call: _Call) -> Any:
        if not call.ended.done():
            raise UserError(
                f"{self._place_of(call)}: {self._found.name} was still here after "
                f"{self._seconds:g} s; mend it, or raise method_seconds"
            )
        with blaming(self._found.file):
            if call.error:
                raise call.error
        return call.value

    def _place_of(self, call: _Call) -> str:
        """Where the call is stuck: on the thread's stack, or else at an `await`."""
        file, running = str(self._found.file), sys._current_frames().get(self._thread.ident or 0)
        frames = [*(frame for frame, _ in traceback.walk_stack(running) if running)]
        frames += filter(None, [getattr(call.value, "cr_frame", None)])
        own = (frame.f_lineno for frame in frames if frame.f_code.co_filename == file)
        return f"{file}:{line}" if (line := next(own, None)) else file


class _DaemonThreads(ThreadPoolExecutor):
    """Threads for `asyncio.to_thread`. Python would wait at its exit for a hung one of a pool's."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **named: Any) -> Future[Any]:
        def run() -> None:
            try:
                future.set_result(function(*args, **named))
            except BaseException as error:
                future.set_exception(error)

        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        threading.Thread(target=run, daemon=True).start()
        return future


def _hand_over(
    loop: asyncio.AbstractEventLoop, calls: SimpleQueue[_Call | None], call: _Call | None
) -> None:
    calls.put(call)
    with suppress(RuntimeError):  # The thread has already taken its last, and closed the loop.
        loop.call_soon_threadsafe(loop.stop)


def _serve(loop: asyncio.AbstractEventLoop, calls: SimpleQueue[_Call | None]) -> None:
    """Calls begin while the loop is paused, so that a plain function may run a loop of its own."""
    loop.set_default_executor(_DaemonThreads())
    while True:
        loop.run_forever()
        while not calls.empty():
            if (call := calls.get()) is None:
                # Calls that hung are dropped, which is no news by now.
                loop.set_exception_handler(lambda *_: None)
                return loop.close()
            call.begin(loop)
