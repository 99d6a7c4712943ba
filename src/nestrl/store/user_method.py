"""A researcher's own agent, advantage, loss or sampler, called within a time limit.

Whatever goes wrong is a `UserError` with the file and line, so it is never scored as a choice.
"""

import asyncio
import inspect
import sys
import threading
import traceback
import weakref
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, NoReturn

from nestrl.store.user_module import UserFunction, blaming
from nestrl.types.errors import UserError


@dataclass
class _Call:
    ended: Future[None] = field(default_factory=Future)
    value: Any = None
    error: BaseException | None = None


class UserMethod:
    """The function runs on a thread and an event loop of its own, which a hang cannot take from us.

    One loop serves all its calls, since an async client is bound to the first that uses it.
    """

    def __init__(self, found: UserFunction, parameters: str, seconds: float) -> None:
        self._function = found.load(parameters)
        self._found = found
        self._seconds = seconds
        self.is_async = inspect.iscoroutinefunction(self._function)
        self._loop = loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=_serve, args=[loop], daemon=True)
        self._thread.start()
        weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)

    def __call__(self, *args: Any) -> Any:
        call = self._start(args)
        wait([call.ended], self._seconds)
        return self._value(call)

    async def awaited(self, *args: Any) -> Any:
        call = self._start(args)
        await asyncio.wait([asyncio.wrap_future(call.ended)], timeout=self._seconds)
        return self._value(call)

    def refuse(self, returned: object, cure: str) -> NoReturn:
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        place = f"{self._found.file}:{code.co_firstlineno}" if code else self._found.file
        shown = " ".join(f"{returned!r:.120}".split())
        raise UserError(f"{place}: {self._found.name} returned {shown}; {cure}")

    def _start(self, args: tuple[Any, ...]) -> _Call:
        call, function = _Call(), self._function

        async def run() -> None:
            try:
                call.value = function(*args)
                if inspect.isawaitable(call.value):
                    call.value = await call.value
            except (Exception, SystemExit) as error:
                call.error = error

        call.ended = asyncio.run_coroutine_threadsafe(run(), self._loop)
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


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()
