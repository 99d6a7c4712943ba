"""`nestrl predict`: one text, or each row of a data file."""

import os
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nestrl.console.progress import Silent
from nestrl.serving.predictor import Predictor, Question
from nestrl.store.files import require_replaceable, write_bytes
from nestrl.tasks.scorers import as_calls
from nestrl.tuning.data.chat_examples import has_question, located
from nestrl.tuning.data.columns import find_column
from nestrl.tuning.data.conversations import read_chat
from nestrl.tuning.data.examples import prompt_of
from nestrl.tuning.data.files import WRITTEN_SUFFIXES, read_table, with_columns
from nestrl.tuning.data.header import distinct_names
from nestrl.tuning.data.names import INPUTS, counted, listed, role_word
from nestrl.tuning.data.table import Table
from nestrl.types.errors import NestrlError, UserError
from nestrl.types.records import Progress
from nestrl.types.strict import Strict

_SECOND = 10**9


class Predicted(Strict):
    prediction: str | None
    """The answer. It is null if the student gave none, which cannot happen with labels."""
    confidence: float | None
    """The prediction's probability among the labels, if there are any."""
    calls: tuple[dict[str, Any], ...]
    """The calls that it made of its tools, or that its reply asks the client to make."""


class PredictedFile(Strict):
    out: Path
    rows: int
    notes: tuple[str, ...]


def predict(
    run: str | Path,
    texts: Sequence[str] | str,
    *,
    tools: str | Path | None = None,
    device: str = "cpu",
    home: str | Path = "runs",
    trust: bool = False,
) -> list[Predicted]:
    """The student's answer to each text."""
    with Predictor(run, tools, device, home, trust) as predictor:
        given = [texts] if isinstance(texts, str) else texts
        questions = list(map(predictor.question, given))
        if not all(questions):
            raise UserError("a text is empty; give the student something to read")
        return list(filter(None, _answers(predictor, questions, Silent())))


def predict_file(
    predictor: Predictor,
    file: Path,
    out: Path,
    inputs: Sequence[str],
    force: bool,
    progress: Progress,
) -> PredictedFile:
    """Write the rows of `file` again, each with a prediction and its confidence."""
    names = predictor.inputs
    table = read_table(file, names[0] if len(names) == 1 and not inputs else None)
    is_whole = predictor.reads_chats and table.has_chats
    asked = list(_chats(predictor, table) if is_whole else _prompts(predictor, table, inputs))
    questions = [question for question, _ in asked]
    answers = _answers(predictor, questions, progress)
    added = {
        position: (one.prediction, one.confidence and round(one.confidence, 4))
        if one
        else (None, None)
        for position, one in zip(table.positions, answers, strict=True)
    }
    headings = distinct_names([*table.columns, "prediction", "confidence"], [])[-2:]
    _write(file, out, with_columns(table, out, headings, added), force)
    counts = {
        "made no prediction for {} with no input": answers.count(None),
        "the student gave no answer to {}": sum(one.prediction is None for one in answers if one),
        "cut {}, as in training": sum(is_cut for _, is_cut in asked),
    }
    notes = [note.format(counted(count, "row")) for note, count in counts.items() if count]
    return PredictedFile(out=out, rows=len(asked), notes=(*table.notes, *notes))


def _prompts(
    predictor: Predictor, table: Table, inputs: Sequence[str]
) -> Iterator[tuple[Question, bool]]:
    """Each row's question, and whether it was cut."""
    names = predictor.inputs
    columns = [table.cells[column] for column in _input_columns(table, names, inputs)]
    for cells in zip(*columns, strict=True):
        row = dict(zip(names, cells, strict=True))
        if predictor.reads_chats:
            yield predictor.question(*cells), False
        else:
            yield (prompt := predictor.prompt(row)), prompt != prompt_of(row, names, sys.maxsize)


def _chats(predictor: Predictor, table: Table) -> Iterator[tuple[Question, bool]]:
    """The same for chats. A last turn of the assistant's is the one to predict."""
    assert predictor.format.replies
    known = predictor.format.replies.offered(None)
    for place, position in zip(table.places, table.positions, strict=True):
        with located(table, place):
            chat = read_chat(table.records[position - 1], known)
            if chat.messages and chat.messages[-1]["role"] == "assistant":
                chat.messages.pop()
            chat = chat if known else chat.model_copy(update={"functions": []})
            fitted = predictor.fitted(chat) if has_question(chat) else None
        yield fitted or "", fitted not in (None, chat)


def as_file(word: str) -> Path | None:
    """The file that `word` names, or None for a text. A mistyped file name is refused."""
    # A text may be too long for a name, or start with ~.
    with suppress(OSError, RuntimeError):
        if (path := Path(word).expanduser()).exists() and not path.is_dir():
            return path
    if word.lower().endswith((*WRITTEN_SUFFIXES, ".txt", ".ndjson", ".xls")):
        raise UserError(f"{word}: no such file; check the path, or give a text with --text")
    return None


def _answers(
    predictor: Predictor, questions: Sequence[Question], progress: Progress
) -> list[Predicted | None]:
    """The answer to each question that is not empty. A tool's first outage is raised."""
    distinct, answers = {repr(question): question for question in questions if question}, {}
    may_call = bool(predictor.format.replies and predictor.format.replies.functions)
    for key, rollout in zip(distinct, predictor.answer(list(distinct.values())), strict=True):
        if isinstance(rollout, NestrlError):
            raise rollout
        said = rollout.transcript.to_json()
        asked = as_calls(said["answer"]) if may_call else ()
        calls = said["calls"] + [{"name": c["name"], "args": c["arguments"]} for c in asked]
        answers[key] = Predicted(
            prediction=said["answer"], confidence=rollout.confidence, calls=calls
        )
        progress.update("predicting", len(answers), len(distinct))
    return [answers.get(repr(question)) for question in questions]


def choose_out(file: Path, out: Path | None, force: bool) -> Path:
    """The file to write. What would stop that is found now, and not after the last row."""
    suffix = file.suffix if file.suffix.lower() in WRITTEN_SUFFIXES else ".csv"
    out = out.expanduser() if out else file.with_name(f"{file.stem}.predictions{suffix}")
    if out.exists() and out.samefile(file):
        raise UserError(f"--out {out}: that is the input; give another name")
    if out.suffix.lower() not in WRITTEN_SUFFIXES or out.is_dir():
        raise UserError(f"--out {out}: name a file that ends in {', '.join(WRITTEN_SUFFIXES)}")
    folder = next(parent for parent in out.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"{out}: cannot be written; give another --out")
    _check_unedited(out, force)
    return out.resolve()


def _check_unedited(out: Path, force: bool) -> None:
    is_own = out.is_file() and out.stat().st_mtime_ns % _SECOND == _stamp(out.read_bytes())
    require_replaceable(out, force or is_own)


def _stamp(data: bytes) -> int:
    """A checksum, kept as the nanoseconds of our file's time, since `predict` has no home."""
    return zlib.crc32(data) % (_SECOND - 1) + 1


def _write(file: Path, out: Path, data: bytes, force: bool) -> None:
    _check_unedited(out, force)  # again, since someone may have edited it meanwhile
    try:
        write_bytes(out, data, secret=not file.stat().st_mode & 0o004)
        os.utime(out, ns=(time.time_ns(), int(time.time()) * _SECOND + _stamp(data)))
    except OSError as error:
        raise UserError(f"{out}: {error.strerror}; write it somewhere else") from None


def _input_columns(table: Table, trained: Sequence[str], given: Sequence[str]) -> list[str]:
    """The file's column for each of the student's inputs."""
    if given and len(given) != len(trained):
        raise UserError(f"--input: give one for each of {listed(trained)}, in that order")
    is_alone = not given and len(table.columns) == len(trained) == 1
    if is_alone and role_word(table.columns[0]) in ("", *INPUTS):
        return [table.columns[0]]
    return [find_column(table, name, "--input") for name in given or trained]
