"""Questions from a job to the command that started it, as files in the run's folder.

Only that command holds the judge's key and its budget. The files stay as a record, and a job that
runs again pays for no question twice.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nestrl.store.files import write_json, write_text
from nestrl.store.formats import read_stored
from nestrl.types.errors import Fault
from nestrl.types.records import Json
from nestrl.types.strict import digest

POLL_SECONDS = 0.02
_MOST_SECONDS = 3600
_OPEN, _ASKED, _ANSWERED = "open", ".asked", ".json"
_CURE = "delete it"


def ask(folder: Path, questions: Sequence[Json]) -> list[Any]:
    """The answers, in order. None is for a question that failed, which may be asked again."""
    paths = [folder / f"{digest(question)}{_ANSWERED}" for question in questions]
    for path, question in zip(paths, questions, strict=True):
        if not path.exists():
            write_json(path.with_suffix(_ASKED), {"format": 1, **question})
    deadline = time.monotonic() + _MOST_SECONDS
    while not all(map(Path.exists, paths)):
        if time.monotonic() > deadline or not (folder / _OPEN).exists():
            raise Fault("no judge answered; a judge serves only the `nestrl tune` that named it")
        time.sleep(POLL_SECONDS)
    answers = [read_stored(path, _CURE)["answer"] for path in paths]
    for path, answer in zip(paths, answers, strict=True):
        if answer is None:
            path.unlink(missing_ok=True)
    return answers


@contextmanager
def answering(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    write_text(folder / _OPEN, "")
    try:
        yield
    finally:
        (folder / _OPEN).unlink()


def take_questions(folder: Path) -> Iterator[tuple[Path, Json]]:
    """The new questions, each with the path to give `answer`."""
    for path in sorted(folder.glob(f"*{_ASKED}")):
        question = read_stored(path, _CURE)
        path.unlink()
        yield path.with_suffix(_ANSWERED), question


def answer(path: Path, question: Json, value: Any) -> None:
    write_json(path, question | {"answer": value})
