"""The process in which one of the user's Python files runs.

It answers each JSON request with one reply, whose key is `value`, `rejected` (the arguments were
bad), `outage` (a service failed) or `broken` (the file needs mending).
"""

import asyncio
import functools
import inspect
import json
import math
import os
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from nestrl.store.user_module import as_number
from nestrl.tasks.user.failures import Secrets, http_status, is_outage
from nestrl.tasks.user.signatures import Tool


class UserFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._module = sys.modules["nestrl_user_code"] = types.ModuleType("nestrl_user_code")
        self._module.__file__ = str(path)
        self._tool = functools.cache(lambda name: Tool(name, self._function(name)))
        # One loop for all calls, since an async client is bound to the first that uses it.
        self._loop = asyncio.Runner()
        self._secrets = Secrets()

    def load(self) -> None:
        sys.path.insert(0, str(self._path.parent))
        source = self._path.read_bytes()
        self._secrets.add_literals(source.decode(errors="replace"))
        try:
            exec(compile(source, self._path, "exec", dont_inherit=True), vars(self._module))
        finally:
            self._secrets.add_named(vars(self._module))
            self._secrets.add_named(os.environ)

    def describe(self) -> list[dict[str, Any]]:
        """The functions in `__all__`, or else the public ones that the file defines."""
        names = getattr(self._module, "__all__", None) or [
            name
            for name, value in vars(self._module).items()
            if inspect.isfunction(inspect.unwrap(value) if callable(value) else value)
            and value.__module__ == self._module.__name__
            and not name.startswith("_")
            and name != "main"
        ]
        return [self._tool(name).describe() for name in names]

    def call(self, name: str, arguments: list[str]) -> str:
        result = self._finished(self._tool(name).call(arguments))
        return result if isinstance(result, str) else to_json(result, fallback=_plain).decode()

    def score(self, name: str, answer: str, expected: str, prompt: str) -> float:
        function = self._function(name)
        # Another parameter with a default, such as a tolerance, keeps it.
        asked = [
            p.name
            for p in list(inspect.signature(function).parameters.values())[2:]
            if p.name == "prompt" or (p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD)
        ]
        score = self._finished(function(answer, expected, **dict.fromkeys(asked[:1], prompt)))
        if score is None:
            raise TypeError(f"{name} returned None; return a number from 0 to 1")
        return float(score)

    def rewards(self, name: str, given: dict[str, list[Any]]) -> list[float]:
        """A reward function in TRL's form. It gets the columns that it takes, and None counts 0."""
        function = self._function(name)
        parameters = inspect.signature(function).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        rewards = self._finished(
            function(**{k: given[k] for k in given if takes_all or k in parameters})
        )
        listed = rewards.tolist() if hasattr(rewards, "tolist") else rewards
        if isinstance(listed, list | tuple) and len(listed) == len(given["completions"]):
            numbers = [0.0 if reward is None else as_number(reward) for reward in listed]
            if all(map(math.isfinite, numbers)):
                return numbers
        raise TypeError(f"{name} returned {rewards!r:.60}; return a number for each completion")

    def reply(self, method: str, *args: Any) -> dict[str, Any]:
        try:
            return {"value": self._secrets.hidden(getattr(self, method)(*args))}
        except (Exception, SystemExit) as error:
            cause = self._secrets.hidden_in_error(_cause(error))[:300]
            told = f"{self._place(error)}: {cause}"
            if is_outage(error):
                return {"outage": told, "status": http_status(error)}
            is_broken = isinstance(error, ImportError | NameError | SystemExit)
            return {"broken": told} if is_broken or method != "call" else {"rejected": cause}

    def _function(self, name: str) -> Callable[..., Any]:
        function: Callable[..., Any] | None = getattr(self._module, name, None)
        if not callable(function):
            raise NameError(f"no function {name}; define it")
        return function

    def _finished(self, result: Any) -> Any:
        return self._loop.run(result) if inspect.iscoroutine(result) else result

    def _place(self, error: BaseException) -> str:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(self._path)]
        if isinstance(error, SyntaxError) and error.filename and Path(error.filename).is_file():
            return f"{Path(error.filename).name}:{error.lineno}"
        return f"{self._path.name}:{lines[-1]}" if lines else self._path.name


def _plain(value: Any) -> Any:
    """Convert what JSON has no form for: database rows, arrays and the user's own objects."""
    if hasattr(value, "keys"):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    # Python's own text for an object is only its address.
    if str(value) == object.__repr__(value) and hasattr(value, "__dict__"):
        return {name: item for name, item in vars(value).items() if not name.startswith("_")}
    return str(value)


def _cause(error: BaseException) -> str:
    if status := http_status(error):
        # The library's own message quotes the address, which may hold a token.
        return f"HTTP {status}"
    if isinstance(error, ValidationError):
        return str(error.errors()[0]["msg"])
    text = error.msg if isinstance(error, SyntaxError) else str(error)
    return " ".join(f"{type(error).__name__}: {text}".split())


def _end_with_parent(parent: int) -> None:
    """Exit when the parent does. A call that hangs would never see the connection close."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def main() -> None:
    # The connection moves off standard input, where the file's input() would corrupt it.
    parent = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
    file = UserFile(Path(sys.argv[1]))
    while True:
        parent.send_bytes(json.dumps(file.reply(*json.loads(parent.recv_bytes()))).encode())


if __name__ == "__main__":
    main()
