"""The check of a GGUF file: a stock `llama-server` is asked as any client would ask it."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.serving.wire import request_of
from nestrl.tasks.calls import reply_text
from nestrl.tasks.scorers import as_calls
from nestrl.tuning.data.conversations import read_chat
from nestrl.types.errors import Fault, UserError
from nestrl.types.records import Problem, Progress
from nestrl.types.strict import one_line

PROGRAM = "llama-server"
_SECONDS = 600
_CONTEXT = 8192


def is_installed() -> bool:
    return shutil.which(PROGRAM) is not None


def answers(
    file: Path, form: PromptFormat, problems: Sequence[Problem], progress: Progress
) -> list[str | None]:
    """llama.cpp's reply to each problem, as the student would write it. None is for an error."""
    made: list[str | None] = []
    with llama_server(file) as client:
        for problem in problems:
            asked = request_of(problem, form) | {"temperature": 0}
            reply, text = client.post("/v1/chat/completions", json=asked), None
            # A call that was cut short has arguments that are not JSON.
            with suppress(UserError, httpx.HTTPStatusError):
                message = reply.raise_for_status().json()["choices"][0]["message"]
                text = reply_text(read_chat({"messages": [message]}).messages[0])
            made.append(text)
            progress.update("asking llama.cpp", len(made), len(problems))
    return made


def is_same(answer: str | None, scored: str | None) -> bool:
    """Whether two replies make the same calls, or have the same words if they make none."""
    calls = as_calls(scored or "")
    return as_calls(answer or "") == calls if calls else answer == scored


@contextmanager
def llama_server(file: Path) -> Iterator[httpx.Client]:
    """A server on loopback, which takes only this client's key."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    key = secrets.token_hex()
    flags = f"--jinja --host 127.0.0.1 --port {port} --ctx-size {_CONTEXT} --parallel 1".split()
    how = {"base_url": f"http://127.0.0.1:{port}", "headers": {"Authorization": f"Bearer {key}"}}
    with (
        tempfile.TemporaryFile() as log,
        httpx.Client(**how, timeout=_SECONDS, trust_env=False) as client,  # type: ignore[arg-type]
        subprocess.Popen(
            [PROGRAM, "--model", file, *flags],
            env={k: v for k, v in os.environ.items() if not k.startswith("LLAMA_")}
            | {"LLAMA_API_KEY": key},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        ) as server,
    ):
        try:
            deadline = time.monotonic() + _SECONDS
            while not _is_ready(client):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise httpx.ConnectError("it did not start")
                time.sleep(0.1)
            yield client
        except httpx.TransportError as error:
            log.seek(0)
            said = one_line(log.read()[-300:].decode(errors="replace"))
            raise Fault(
                f"{PROGRAM} failed ({error}): {said}; update it, or give --rows 0"
            ) from None
        finally:
            server.kill()


def _is_ready(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False
