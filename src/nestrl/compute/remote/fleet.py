"""What providers of remote machines share: the one thread that starts, watches and ends them."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress


class Fleet(ABC):
    """A provider starts `_thread`, and stops it by setting `_closing`."""

    def __init__(self, name: str, poll_seconds: float, say: Callable[[str], None]) -> None:
        self._poll_seconds = poll_seconds
        self._print = say
        self._error: BaseException | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def tend(self) -> None:
        """Raise what stopped the thread, if anything has."""
        if self._error:
            raise self._error

    @abstractmethod
    def _tick(self) -> None: ...

    @abstractmethod
    def _end_all(self) -> None: ...

    def _run(self) -> None:
        try:
            while not self._closing.is_set():
                self._tick()
                self._closing.wait(self._poll_seconds)
        except BaseException as error:
            self._error = error
        finally:
            self._end_all()

    def _say(self, text: str) -> None:
        """A closed terminal or pipe must not keep machines from being ended. rich exits on one."""
        with suppress(OSError, SystemExit):
            self._print(text)
