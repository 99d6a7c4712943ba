"""A user's rows as a family: their files, and the job that every agent starts from."""

import functools
import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from nestrl.sandbox.process import User
from nestrl.store.documents import read_user_text
from nestrl.store.files import write_text
from nestrl.store.formats import as_record, read_stored_lines
from nestrl.store.user_module import find_function
from nestrl.tasks.family import MAX_FILE_CHARACTERS, Family, Preamble
from nestrl.tasks.module_family import NO_TOOLS, standalone
from nestrl.tasks.scorers import SCORERS
from nestrl.tasks.user.process import UserProcess
from nestrl.tasks.user.tools import UserTools
from nestrl.types.errors import JobError, UserError
from nestrl.types.records import Problem, ToolCall, Transcript
from nestrl.types.task import Rows

FAMILY_NAME = "rows"

_CALL_TOKENS = 40
_MAX_LISTED_CHARACTERS = 2000
_TURNS = """\
The student reads a prompt, calls tools, and ends with `answer(value)`. It has {} turns,
the answer included. nestrl owns the prompt format and the call syntax, and adds `answer` itself."""
_PLAIN = """\
The student reads a prompt, or a problem's `conversation` if it has one. Its reply is the answer."""
_GUIDE = """\
{turns}
The eval is greedy, and scores the answer from 0 to 1 as the `rubric.py` that you start with does.
{labels}
The workspace already works. `train*.jsonl` hold the training rows, and the eval's rows are others
like them. `import user` gives `user.call(tool, argument, ...)` and
`user.score(answer, expected, prompt)`, which run the eval's own tools and scorer."""
_DATA = """import json
from pathlib import Path


def problems(rng):
    parts = sorted(Path(__file__).parent.glob("train*.jsonl"))
    return [json.loads(line) for part in parts for line in part.read_bytes().splitlines()]
"""
_TOOLS = '"""The task\'s own tools, which run outside the sandbox."""\n\nimport user as _user\n'
_RUBRIC = """{}


def reward(problem, rollout):
    if rollout["answer"] is None:
        return 0.0
    return {}(rollout["answer"], problem["answer"]{})
"""


def write_rows(folder: Path, split: str, problems: Iterable[Problem]) -> None:
    write_text(folder / f"{split}.jsonl", "".join(as_line(p, format=1) for p in problems))


def as_line(problem: Problem, **more: Any) -> str:
    fields = more | problem.model_dump(mode="json", exclude_defaults=True)
    return json.dumps(fields, ensure_ascii=False) + "\n"


def read_rows(rows: Rows, split: str) -> tuple[Problem, ...]:
    """Read the train, dev, hidden or sealed rows. Only the home's machine has these files."""
    path, cure = rows.folder / f"{split}.jsonl", "run `nestrl tune` again"
    if not (lines := read_stored_lines(path, cure)):
        raise UserError(f"{path}: missing; the task needs the run folder that `nestrl tune` made")
    return tuple(as_record(line, path, Problem, cure) for line in lines)


class RowsFamily(Family):
    name, description = FAMILY_NAME, "A user's rows."
    rows: Rows
    example_seeds = ()
    has_generator = False
    brings_job = has_live_tools = keeps_predictions = True
    needs_embedded_trainer = "prime-rl cannot train on your own rows"

    def __init__(self, rows: Rows) -> None:
        self.rows, self.specs = rows, rows.tools
        self.is_served = rows.replies is not None
        if rows.scorer == "calls":
            # Where no call is right, so is any reply that has none.
            self.costly_mistakes = ("missing",)
        self.runs_user_code = bool(rows.tools) or rows.scorer not in SCORERS
        if self.runs_user_code:
            self.needs_this_machine = "your tools and scorer run only here"

    @property
    def cache_key(self) -> str:
        # The user's code, and the services behind it, may change from one run to the next.
        return str(self.rows.folder) if self.runs_user_code else ""

    @functools.cached_property
    def user_tools(self) -> UserTools:
        assert self.rows.tools_file is not None
        return UserTools(self.rows.tools_file, self.rows.calls, self.rows.folder / "calls.jsonl")

    def stored_problems(self, split: str) -> tuple[Problem, ...]:
        return read_rows(self.rows, split)

    def example(self, level: int) -> Problem:
        return self.stored_problems("dev")[0]

    def run(self, world: Any, call: ToolCall) -> str:
        return self.user_tools.call(call.name, list(call.args.values()))

    def score(self, problem: Problem, transcript: Transcript) -> float:
        if transcript.answer is None:
            return 0.0
        return self.score_answer(transcript.answer, problem.answer, problem.prompt)

    def score_answer(self, answer: str, expected: str, prompt: str) -> float:
        if scorer := SCORERS.get(self.rows.scorer):
            return scorer(answer, expected)
        name = find_function("--scorer", self.rows.scorer).name
        score = float(self.scorer_process.ask("score", name, answer, expected, prompt))
        if not (math.isfinite(score) and 0 <= score <= 1):
            raise UserError(f"--scorer {name}: returned {score}; return a number from 0 to 1")
        return score

    def preamble(self, by_line: bool) -> Preamble:
        label, listed = self.rows.label, ", ".join(self.rows.labels or ())
        if replies := self.rows.replies:
            text = "" if replies.reads_chats else f"Reply with the {label}."
        elif not by_line:
            text = f"{'Use the tools, then call' if self.specs else 'Call'} answer with {label}."
        elif self.specs:
            text = "".join(f"{tool.signature}: {tool.description}\n" for tool in self.specs)
            text += f"Reply with one tool call a line, and end with answer({label})."
        else:
            text = f"Reply with answer({label})."
        # Training teaches the labels, and would pay for a list of them at every step.
        if self.rows.shots and 0 < len(listed) <= _MAX_LISTED_CHARACTERS:
            text += f" The {label} is one of: {listed}."
        return (("system", text.strip()), *self.rows.shots)

    def max_turns(self, level: int) -> int:
        return super().max_turns(level) if self.specs else 1

    def turn_tokens(self, level: int, answer_tokens: Callable[[str], int]) -> int:
        if self.rows.replies and self.rows.replies.max_tokens:
            return self.rows.replies.max_tokens
        longest = answer_tokens(self.rows.longest_answer)
        return max(longest * 3 // 2, _CALL_TOKENS if self.specs else 0)

    def files(self) -> dict[str, str]:
        config = read_user_text(self.rows.folder / "config.toml")
        files = {"config.toml": config, "data.py": _DATA, "tools.py": self._tools_file()}
        if scorer := SCORERS.get(self.rows.scorer):
            name = scorer.__name__
            files["rubric.py"] = _RUBRIC.format(f"from scorer import {name}", name, "")
            files["scorer.py"] = standalone(scorer)
        else:
            files["rubric.py"] = _RUBRIC.format("import user", "user.score", ', problem["prompt"]')
        return files | self._train_files()

    def guide(self, level: int) -> str:
        count = len(self.rows.labels or ())
        labels = f"In the eval the student can answer only with one of the {count} labels.\n"
        turns = _PLAIN if self.rows.replies else _TURNS.format(self.max_turns(level))
        return _GUIDE.format(turns=turns, labels=labels if count else "")

    def for_workspace(self) -> User:
        most = self.rows.calls.max_calls
        cap = most + (self.user_tools.calls_made if self.specs else 0)

        def answer(kind: str, words: Sequence[str]) -> str | float:
            if kind == "score" and len(words) == 3:
                return self.score_answer(*words)
            if kind != "call" or self.flaw_in(words):
                return "error: no such tool, or the wrong number of arguments"
            result = self.user_tools.call(words[0], words[1:])
            if self.user_tools.calls_made > cap:
                raise JobError(f"tools.py: over {most:,} different calls (tune.calls.max_calls)")
            return result

        return answer

    def unseen_by(self, pretraining: object) -> None:
        """The user chose the student for these rows."""

    def close(self) -> None:
        for name in ("user_tools", "scorer_process"):
            if started := vars(self).get(name):
                started.close()

    @functools.cached_property
    def scorer_process(self) -> UserProcess:
        file = find_function("--scorer", self.rows.scorer).file
        return UserProcess(file, self.rows.calls.seconds)

    def _tools_file(self) -> str:
        text = _TOOLS
        for spec in self.specs:
            arguments = ", ".join([repr(spec.name), *spec.params])
            text += f"\n\ndef {spec.in_workspace}:\n    return _user.call({arguments})\n"
        return text if self.specs else NO_TOOLS

    def _train_files(self) -> dict[str, str]:
        parts: list[list[str]] = [[]]
        size = 0
        for line in map(as_line, self.stored_problems("train")):
            if (size := size + len(line)) > MAX_FILE_CHARACTERS:
                parts.append([])
                size = len(line)
            parts[-1].append(line)
        return {f"train{f'-{n + 1}' if n else ''}.jsonl": "".join(p) for n, p in enumerate(parts)}
