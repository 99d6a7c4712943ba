"""Tasks made from a user's rows: their files, and the family that they stand in for."""

import functools
import json
import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nestrl.sandbox.process import Answer, User
from nestrl.sandbox.student_code import run_code
from nestrl.store.files import write_text
from nestrl.store.formats import as_record, read_stored_lines
from nestrl.tasks.families import find_family
from nestrl.tasks.family import Family
from nestrl.tasks.outside.family import OutsideFamily
from nestrl.tasks.scorers import SCORERS
from nestrl.tasks.user.process import UserProcess
from nestrl.tasks.user.tools import UserTools
from nestrl.types.errors import JobError, UserError
from nestrl.types.records import Problem, ToolCall, ToolSpec, Transcript
from nestrl.types.task import Rows, Task

FAMILY_NAME = "rows"


def write_rows(folder: Path, split: str, problems: Iterable[Problem]) -> None:
    write_text(folder / f"{split}.jsonl", "".join(as_line(p, format=1) for p in problems))


def as_line(problem: Problem, **more: Any) -> str:
    fields = more | problem.model_dump(mode="json", exclude_defaults=True)
    return json.dumps(fields, ensure_ascii=False) + "\n"


def read_rows(rows: Rows, split: str) -> tuple[Problem, ...]:
    """`split` is train, dev, hidden or sealed. Only the home's machine has these files."""
    path, cure = rows.folder / f"{split}.jsonl", "run `nestrl tune` again"
    if not (lines := read_stored_lines(path, cure)):
        raise UserError(f"{path}: missing; the task needs the run folder that `nestrl tune` made")
    return tuple(as_record(line, path, Problem, cure) for line in lines)


def _no_generator(rng: random.Random, level: int) -> dict[str, Any]:
    raise UserError("a task made from rows has no generator of problems")


@dataclass(frozen=True, kw_only=True)
class RowsFamily(Family):
    rows: Rows

    @cached_property
    def specs(self) -> tuple[ToolSpec, ...]:
        return self.rows.tools

    @cached_property
    def user_tools(self) -> UserTools:
        assert self.rows.tools_file is not None
        return UserTools(self.rows.tools_file, self.rows.calls, self.rows.folder / "calls.jsonl")

    def example(self, level: int) -> Problem:
        return read_rows(self.rows, "dev")[0]

    def max_turns(self, level: int) -> int:
        return super().max_turns(level) if self.specs else 1

    def run(self, world: Any, call: ToolCall) -> str:
        return self.user_tools.call(call.name, list(call.args.values()))

    def score(self, problem: Problem, transcript: Transcript) -> float:
        if transcript.answer is None:
            return 0.0
        return self.score_answer(transcript.answer, problem.answer, problem.prompt)

    def score_answer(self, answer: str, expected: str, prompt: str) -> float:
        if scorer := SCORERS.get(self.rows.scorer):
            return scorer(answer, expected)
        function = self.rows.scorer.rpartition(":")[2]
        score = float(self._scorer_process.ask("score", function, answer, expected, prompt))
        if not (math.isfinite(score) and 0 <= score <= 1):
            raise UserError(f"--scorer {function}: returned {score}; return a number from 0 to 1")
        return score

    def for_workspace(self) -> Callable[[str, Sequence[str]], str | float]:
        """Answers what one probe's or job's sandboxed code asks of the user's tools and scorer."""
        cap = self.rows.calls.max_calls + (self.user_tools.calls_made if self.specs else 0)

        def answer(kind: str, words: Sequence[str]) -> str | float:
            if kind == "score" and len(words) == 3:
                return self.score_answer(*words)
            if kind != "call" or not self.is_call(words):
                return "error: no such tool, or the wrong number of arguments"
            result = self.user_tools.call(words[0], words[1:])
            if self.user_tools.calls_made > cap:
                most = self.rows.calls.max_calls
                raise JobError(f"tools.py: over {most:,} different calls (tune.calls.max_calls)")
            return result

        return answer

    def close(self) -> None:
        """End the processes of the user's files. They start again on need."""
        for name in ("user_tools", "_scorer_process"):
            if started := vars(self).get(name):
                started.close()

    @cached_property
    def _scorer_process(self) -> UserProcess:
        return UserProcess(Path(self.rows.scorer.rpartition(":")[0]), self.rows.calls.seconds)


@functools.lru_cache(maxsize=4)
def rows_family(rows: Rows) -> RowsFamily:
    return RowsFamily(FAMILY_NAME, "A user's rows.", _no_generator, (), max_level=16, rows=rows)


def family_of(task: Task) -> Family:
    return rows_family(task.rows) if task.rows else find_family(task.family)


def user_code(task: Task) -> User:
    """What a `SandboxedWorkspace` of this task takes as `user`."""
    family = family_of(task)
    own = family.for_workspace() if isinstance(family, RowsFamily | OutsideFamily) else None

    def answer(kind: str, words: Sequence[str]) -> Answer:
        if kind == "run_code" and words:
            return run_code(words[0], words[1:])
        return own(kind, words) if own else "error: this task offers only user.run_code"

    return answer
