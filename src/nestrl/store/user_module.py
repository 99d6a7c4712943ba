"""A user's own Python file, run in this process. It is trusted; its errors name file and line."""

import asyncio
import functools
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType
from typing import SupportsFloat

from nestrl.store.documents import read_user_text
from nestrl.types.errors import UserError
from nestrl.types.strict import digest


@dataclass(frozen=True)
class UserFunction:
    """The function that `FILE.py:FUNC` names. As text, it names the same one from any folder."""

    file: Path
    name: str
    text: str | None = None
    """The file's text, if it was read elsewhere."""
    given: Callable[..., object] | None = None
    """The function itself, if it was given from Python."""

    @property
    def source(self) -> str:
        is_read = self.text is None and (self.given is None or self.file.is_file())
        return read_user_text(self.file) if is_read else self.text or ""

    @property
    def is_importable(self) -> bool:
        """Whether another process can load it from its file. A script would run all over again."""
        module = getattr(self.given, "__module__", "__main__")
        is_named = getattr(self.given, "__qualname__", "") == self.name
        return self.given is None or (module != "__main__" and is_named and self.file.is_file())

    @property
    def version(self) -> str:
        return digest([self.name, self.source])

    def __str__(self) -> str:
        return f"{self.file.resolve()}:{self.name}"

    def beside_its_modules(self) -> "UserFunction":
        """Let the file import those beside it. They come last, so that none hides a library."""
        if self.given is None and (folder := str(self.file.resolve().parent)) not in sys.path:
            sys.path.append(folder)
        return self

    def load(self, parameters: str) -> Callable[..., object]:
        """Run the file and return the function. An error suggests it with these `parameters`."""
        function = self.given or getattr(load_module(self.file, self.source), self.name, None)
        if callable(function):
            return function
        raise UserError(f"{self.file}: no function {self.name}; define {self.name}({parameters})")


_given: dict[str, UserFunction] = {}


def code_of(function: Callable[..., object]) -> CodeType | None:
    """The code behind a function, a decorator, a partial or an object that can be called."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return code_of(function.func)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def reference_to(function: Callable[..., object]) -> str:
    """Text that stands for a callable in settings, for as long as this process lives."""
    if known := next((name for name, found in _given.items() if found.given is function), None):
        return known
    code = code_of(function)
    name, file = getattr(function, "__qualname__", ""), code.co_filename if code else "<python>"
    if not name.isidentifier() or f"{file}:{name}" in _given:
        name = f"callable_{len(_given)}"
    _given[reference := f"{file}:{name}"] = UserFunction(Path(file), name, given=function)
    return reference


def find_function(flag: str, reference: str, cure: str = "write FILE.py:FUNC") -> UserFunction:
    """Split the `FILE.py:FUNC` given to `flag`, and check that the file exists. Nothing is run."""
    if reference in _given:
        return _given[reference]
    file, _, name = reference.rpartition(":")
    if not (file and name.isidentifier()):
        raise UserError(f"{flag} {reference}: {cure}")
    if not (path := Path(file).expanduser()).is_file():
        raise UserError(f"{flag} {reference}: no such Python file; {cure}")
    return UserFunction(path, name)


def load_module(path: Path, source: str) -> ModuleType:
    """Run `source` as a module. Importing the file would miss an edit made within a second."""
    module = ModuleType(f"nestrl_user_{digest([str(path), source])}")
    # Standard output belongs to the caller's results, with or without `--json`.
    vars(module).update(__file__=str(path), print=functools.partial(print, file=sys.stderr))
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    with blaming(path):
        exec(compile(source, path, "exec"), vars(module))
    return module


@contextmanager
def blaming(path: Path, context: str = "") -> Iterator[None]:
    """Turn whatever the file's code raises into one line, which ends with `context`."""
    try:
        yield
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        cause = str(error)
        if isinstance(error, SyntaxError) and error.filename == str(path):
            lines, cause = [error.lineno], error.msg
        place = f"{path}:{lines[-1]}" if lines else path
        cause = " ".join(cause.split())
        raise UserError(f"{place}: {type(error).__name__}: {cause:.200}{context}") from error


def as_number(returned: object) -> float:
    """What a user's function returned, as a float. NumPy's scalars count, and the rest is NaN."""
    with suppress(TypeError, ValueError, OverflowError):
        if isinstance(returned, SupportsFloat) and not isinstance(returned, str):
            return float(returned)
    return math.nan
