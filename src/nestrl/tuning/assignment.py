"""Make a task from a data set."""

import heapq
import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import tomli_w

from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.rollouts.students import check_student
from nestrl.rollouts.tokenizer import load_tokenizer
from nestrl.store.files import write_text
from nestrl.tasks.calls import reply_text
from nestrl.tasks.families import rows_family
from nestrl.tasks.rows import FAMILY_NAME, as_line, write_rows
from nestrl.tuning.data.example import Example
from nestrl.tuning.dataset import MAX_ANSWER_CHARACTERS, Dataset
from nestrl.tuning.recipe import Recipe, recipe_for
from nestrl.tuning.replies import replies_of, with_names
from nestrl.types.errors import UserError
from nestrl.types.records import Chat, Problem
from nestrl.types.settings import Settings
from nestrl.types.task import Constraints, Rows, SplitSizes, Task

# What a workspace can hold, with room for the agent's own files.
_MAX_TRAIN_ROWS = 10_000
_MAX_TRAIN_CHARACTERS = 3_000_000
_MAX_HELD_ROWS = {"dev": 100, "hidden": 10_000, "sealed": 10_000}
_MEASURED_ANSWERS = 1000
# Tokens merge differently where a prompt meets the template.
_SEAM_TOKENS = 4
_MIN_PROMPT_TOKENS = 16
_LEVEL_WITHOUT_SOLUTIONS = 3
# The limits on steps bound the work, whatever the student's size.
_NO_ALLOWANCE = 1e20


def rows_of(
    data: Dataset, folder: Path, settings: Settings, tools_file: Path | None = None
) -> Rows:
    """The record that tells a job about the data set."""
    return Rows(
        folder=folder,
        inputs=data.examples.inputs,
        label=data.examples.label,
        max_characters=settings.tune.max_characters,
        max_tokens=data.max_tokens,
        labels=data.examples.labels,
        longest_answer=""
        if data.reward
        else _longest_answer(data.splits["train"], settings.students.small),
        scorer=data.scorer,
        tools_file=tools_file,
        tools=data.tools,
        calls=settings.tune.calls,
        replies=None if data.tools else replies_of(data, settings.tune),
    )


def _longest_answer(examples: Sequence[Example], student: str) -> str:
    """The answer with most tokens, which may not be the one with most characters."""
    turns = (message for row in examples if row.chat for message in row.chat.messages)
    earlier = (
        reply_text(turn)[:MAX_ANSWER_CHARACTERS] for turn in turns if turn["role"] == "assistant"
    )
    answers = dict.fromkeys([*(row.answer for row in examples), *earlier])
    long = heapq.nlargest(_MEASURED_ANSWERS, answers, key=lambda answer: len(answer.encode()))
    return max(long, key=lambda answer: len(load_tokenizer(student).text(answer)))


def prompt_tokens(data: Dataset, settings: Settings) -> int:
    """The tokens that the student's context leaves for a prompt, beside the preamble and answer."""
    student, most = settings.students.small, 4 * settings.tune.max_characters  # its bytes, at most
    context = check_student(student)
    prompt_format = format_of(data, settings)
    if len(prompt_format.choices) < len(data.examples.labels or ()):
        raise UserError(f"{student} cannot tell some labels apart; use another --student")
    answer = prompt_format.max_turn_tokens
    # Each chat offers its own functions, and is cut as a whole.
    bare = Chat(messages=[{"role": "user", "content": ""}]) if prompt_format.replies else None
    taken = len(prompt_format.opening("", bare)) + answer + _SEAM_TOKENS
    # Calls and their results get half.
    if (room := (context - taken) // (2 if data.tools else 1)) < _MIN_PROMPT_TOKENS:
        raise UserError(
            f"{student} holds {context:,} tokens, and the instructions and the longest answer need "
            f"{taken:,}, which leaves too few for a row; use a --student with a longer context"
        )
    return min(most, room)


def chat_tokens(form: PromptFormat, settings: Settings) -> int:
    """The tokens that a chat may have, with its functions."""
    room = check_student(settings.students.small) - form.max_turn_tokens - _SEAM_TOKENS
    return min(settings.tune.max_chat_tokens, room)


def format_of(data: Dataset, settings: Settings) -> PromptFormat:
    """The student's prompt format, with room for any row's answer."""
    student = settings.students.small
    longest = {"longest_answer": _longest_answer(data.examples.rows, student)}
    rows = rows_of(data, Path(), settings).model_copy(update=longest)
    return PromptFormat.of(rows_family(rows), 1, student)


def problems_of(data: Dataset, rows: Rows, split: str, most: int | None = None) -> list[Problem]:
    return [
        Problem(
            prompt=row.prompt, answer=row.answer, conversation=with_names(row.chat, rows.replies)
        )
        for row in data.splits[split][:most]
    ]


def forecast(data: Dataset, settings: Settings) -> tuple[Recipe, list[str]]:
    """A tune's recipe, and the note that it would give if that leaves training rows unused."""
    rows, sizes = rows_of(data, Path(), settings), {s: len(r) for s, r in data.splits.items()}
    kept = _fitted(problems_of(data, rows, "train", _MAX_TRAIN_ROWS))
    recipe = recipe_for(rows, _LEVEL_WITHOUT_SOLUTIONS, kept, sizes["sealed"], settings)
    return recipe, _unused_rows(recipe, len(kept), len(kept), sizes["train"], sizes["sealed"])


def write_task(
    name: str, data: Dataset, rows: Rows, train: Sequence[Problem], settings: Settings
) -> tuple[Task, Recipe, list[str]]:
    """Write the task to `rows.folder`. The notes say where a limit cut the training short."""
    kept = _fitted(train)
    held = {split: problems_of(data, rows, split, most) for split, most in _MAX_HELD_ROWS.items()}
    for split, problems in {"train": kept, **held}.items():
        write_rows(rows.folder, split, problems)
    level = max(len(problem.solution) for problem in kept) or _LEVEL_WITHOUT_SOLUTIONS
    shown = [problem for problem in kept if getattr(problem, "imitate", True)]
    recipe = recipe_for(rows, level, shown, len(held["sealed"]), settings)
    write_text(rows.folder / "config.toml", tomli_w.dumps(config := recipe.config))
    first, base = (
        config.get("supervised", {"steps": 0, "batch_size": 0}),
        settings.tasks.constraints,
    )
    task = Task(
        name=re.sub(r"\W+", "_", name)[:80] or "rows",
        family=FAMILY_NAME,
        level=level,
        description=f"Give a row's {rows.label} from its {', '.join(rows.inputs)}."[:1000],
        constraints=Constraints(
            students=("small",),
            max_steps=max(base.max_steps, config["steps"]),
            max_batch_size=max(base.max_batch_size, config["batch_size"], first["batch_size"]),
            max_lora_rank=max(base.max_lora_rank, settings.tune.rank),
            allowance=_NO_ALLOWANCE,
            max_supervised_steps=2 * first["steps"],
        ),
        splits=SplitSizes(**{split: len(problems) for split, problems in held.items()}),
        rows=rows,
    )
    write_text(rows.folder / "task.json", task.model_dump_json(indent=2) + "\n")
    return (
        task,
        recipe,
        _unused_rows(recipe, len(shown), len(kept), len(train), len(held["sealed"])),
    )


def _unused_rows(recipe: Recipe, shown: int, kept: int, total: int, sealed: int) -> list[str]:
    notes = [f"a workspace holds {kept} of {total} rows"] * (kept < total)
    if recipe.rows < shown and "supervised" in recipe.config:
        notes = [f"the recipe learns from {recipe.rows} of {total} rows; raise --minutes for more"]
    if recipe.rival_rows < sealed:
        notes.append(
            f"to save time, the untuned student is scored on {recipe.rival_rows} sealed rows"
        )
    return notes


def _fitted(train: Sequence[Problem]) -> list[Problem]:
    """The first training rows, as many as a workspace can hold."""
    sizes = accumulate(len(as_line(problem)) for problem in train[:_MAX_TRAIN_ROWS])
    return list(train[: sum(size <= _MAX_TRAIN_CHARACTERS for size in sizes)])
