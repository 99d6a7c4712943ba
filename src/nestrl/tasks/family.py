"""`Family`: all that the rest of nestrl may ask of a kind of task. No other package tests kinds."""

import itertools
import random
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from nestrl.sandbox.process import Answer, User
from nestrl.sandbox.student_code import run_code
from nestrl.types.job import Prediction
from nestrl.types.records import (
    ChatStudent,
    Environment,
    Exchange,
    Json,
    Problem,
    RolloutId,
    ToolCall,
    ToolSpec,
    Transcript,
)
from nestrl.types.task import Constraints, Rows, Split

Steps = Sequence[Sequence[str]]
Mistake = Literal["wrong", "missing", "spoilt"]
Preamble = tuple[tuple[str, str], ...]
Ended = Sequence[tuple[Problem, Transcript]]
Runner = Callable[[Iterable[Sequence[Problem]], Callable[[], ChatStudent]], Iterator[Prediction]]

MAX_FILE_CHARACTERS = 1_000_000
"""The most that one file of a workspace may hold."""


def mistakes(solution: Steps, answer: str) -> dict[Mistake, tuple[Steps, str | None]]:
    """Calls and an answer with one thing amiss: the answer, its absence, or every argument."""
    spoilt = [[name, *["?"] * len(values)] for name, *values in solution]
    wrong = "-1" if answer.isdigit() else "unknown"
    return {"wrong": (solution, wrong), "missing": (solution, None), "spoilt": (spoilt, answer)}


def is_error(result: str) -> bool:
    """Whether a tool's result is an error message, as `error: unknown name` is."""
    return bool(re.match(r"\W*\w*error\W*:|\W*error\b", result, re.IGNORECASE))


class TokenBudget(NamedTuple):
    """Tokens that are ample for a prompt, for a call's name and arguments, and for a result."""

    prompt: int = 128
    call: int = 12
    result: int = 32


class Family:
    """A source of problems, with their tools and scorer.

    A new kind is a module of `families`. It sets `name` and `description`, and writes `problem` and
    `files`, with `specs` and `run` if it has tools. The defaults suit generated problems.
    """

    name: str
    description: str
    version = ""
    """A hash of any code and data outside nestrl that its problems and scores depend on."""
    specs: tuple[ToolSpec, ...] = ()
    default_level = max_level = 1
    held_out = False
    """Whether it is kept out of the agent's training and warm start."""

    # Problems and splits.
    has_generator = True
    """Whether its splits are drawn with the home's salt. If not, `stored_problems` gives them."""
    most_problems: int | None = None
    """The size that a split can surely reach, if the problems run out."""
    example_seeds: Sequence[int] = (0,)
    """A seed for each worked example. A student with no tool template learns the tools there."""

    # The student's prompt, and the eval.
    rows: Rows | None = None
    """The columns and labels that a saved prompt format keeps, to serve new rows with."""
    runner: Runner | None = None
    """Another library's runner, which plays the eval as a chat. The whole reply is the answer."""
    is_served = False
    """Whether its students are scored in fp32 on a CPU. In bf16 a near tie depends on the batch, so
    a server would not always give the answer that was scored."""
    keeps_predictions = False
    """Whether every job's result holds each answer, and not only the mean score."""

    # The workspace, and the probe.
    scoring = ""
    """What the agent is told of the scorer. It is empty if the eval only matches the answer."""
    brings_job = False
    """Whether `files` is a whole job, which then serves as every scaffold and as the recipe."""
    packages: tuple[str, ...] = ()
    """The packages that `files` import."""
    hidden_packages: tuple[str, ...] = ()
    """The packages that a workspace must never import, since they hold the hidden problems."""
    max_prompt_characters = 2000
    costly_mistakes: tuple[Mistake, ...] = ("wrong", "missing")
    """The mistakes for which the eval gives less than for a solution, as a rubric then must."""
    has_answers = True
    """Whether a problem's `answer` is a right one, and not only a name for the problem."""
    has_live_tools = False
    """Whether its tools may reach real services, which need not survive the probe's nonsense."""

    # Where it can run.
    runs_user_code = False
    """Whether a job runs the user's own code, so that only their command's workers may take it."""
    needs_this_machine: str | None = None
    """Why its jobs cannot go to another machine, if they cannot."""
    needs_embedded_trainer: str | None = None
    """Why prime-rl cannot train on it, if it cannot."""
    needs_pretrained_student = False
    """Whether nano students that have not seen it are refused, and not only warned of."""

    @property
    def reference(self) -> str:
        """The text that a task stores, from which any process finds this same family."""
        return self.name

    @property
    def task_name(self) -> str:
        """The name of the task that the family stands for, where no file gives one."""
        return re.sub(r"[^\w.-]", "_", self.name.split(":", 1)[-1]).lstrip(".-")[:80]

    def varied(self, limits: Constraints) -> Constraints:
        """Its task's limits, where a profile asks for them to vary. None is above those given."""
        return limits

    @property
    def cache_key(self) -> str:
        """What a score depends on, beside the student, the problems and the prompt format."""
        return self.reference

    def problem(self, rng: random.Random, level: int) -> Problem:
        """Draw a problem with a fresh world, and a solution of at most `level` calls."""
        raise NotImplementedError

    def stored_problems(self, split: Split) -> tuple[Problem, ...]:
        raise NotImplementedError

    def example(self, level: int) -> Problem:
        return self.problem(random.Random(self.example_seeds[0]), level)

    def examples(self, level: int) -> list[Problem]:
        return [self.problem(random.Random(seed), level) for seed in self.example_seeds]

    def run(self, world: Any, call: ToolCall) -> str:
        """Run a tool on a rollout's own world, which it may change. Any text gets an answer."""
        raise NotImplementedError

    def score(self, problem: Problem, transcript: Transcript) -> float:
        """Score a rollout from 0 to 1. `problem` holds the world as the rollout left it."""
        return float((transcript.answer or "").strip().lower() == problem.answer.lower())

    def score_all(self, ended: Ended) -> list[float]:
        return [self.score(problem, transcript) for problem, transcript in ended]

    def training_environment(self, workspace: Environment) -> Environment:
        """The workspace's environment, with any reward that the family gives beside its rubric."""
        return workspace

    def preamble(self, by_line: bool) -> Preamble:
        """The student's first messages. `by_line` is for a student with no tool template."""
        if by_line:
            return (("system", "Reply with one tool call a line."),)
        ending = "the value alone" if "wrong" in self.costly_mistakes else "done"
        return (("system", f"Use the tools, then call answer with {ending}."),)

    def max_turns(self, level: int) -> int:
        """The turns for a solution, one slip and the answer."""
        return level + 2

    def budget(self, level: int) -> TokenBudget:
        return TokenBudget()

    def turn_tokens(self, level: int, answer_tokens: Callable[[str], int]) -> int:
        """The tokens for one turn. `answer_tokens` measures a turn that gives a certain answer."""
        return self.budget(level).call + level

    def files(self) -> dict[str, str]:
        """The starter's `generator.py` and `tools.py`, and any `scorer.py`, `terms.py` or data."""
        raise NotImplementedError

    def blank_files(self) -> dict[str, str]:
        """The files that even a blank workspace gets."""
        return {}

    def guide(self, level: int) -> str:
        """What the agent is told of the eval and of `files`, if the usual text does not fit."""
        return ""

    def for_workspace(self) -> User | None:
        """A function that lends one probe or job the tools and scorer that cannot be copied."""
        return None

    def unseen_by(self, pretraining: Json) -> str | None:
        """What to tell the user, if a nano student with this record cannot do the family."""
        origin = self.reference.rpartition("#")[0]
        command = shlex.join(["nestrl", "pretrain", *(["--add", origin] if origin else [])])
        cure = f"run `{command}`, and add the flags that it prints"
        if self.name not in pretraining["families"]:
            if self.needs_pretrained_student:
                return f"the nano students cannot do {self.name}; add --profile cpu"
            return f"the nano students have not seen {self.name}, so expect scores of 0; {cure}"
        if pretraining.get("versions", {}).get(self.name, "") != self.version:
            return (
                f"the nano students saw another version of {self.name}; "
                f"if its words or tools have changed, {cure}"
            )
        return None

    def close(self) -> None:
        """End any process that the family started. It starts again on need."""

    # The rest is the same for every kind.

    def user_code(self) -> User:
        """The function behind a workspace's `user` module, for one probe or job."""
        own = self.for_workspace()

        def answer(kind: str, words: Sequence[str]) -> Answer:
            if kind == "run_code" and words:
                return run_code(words[0], words[1:])
            return own(kind, words) if own else "error: this task offers only user.run_code"

        return answer

    def flaw_in(self, step: Sequence[str]) -> str | None:
        """Why a step is not a tool's name with a value for each of that tool's parameters."""
        spec = next((spec for spec in self.specs if step and spec.name == step[0]), None)
        if spec is None:
            known = ", ".join(spec.name for spec in self.specs) or "none"
            return f"{step!r:.80} calls an unknown tool; the task's tools are: {known}"
        if len(step) != 1 + len(spec.params):
            return f"{step!r:.80} is not [tool, argument, ...] for {spec.signature}"
        return None

    def as_call(self, step: Sequence[str]) -> ToolCall:
        """A step of a solution as a call."""
        name, *values = step
        params = next(spec.params for spec in self.specs if spec.name == name)
        return ToolCall(name, dict(zip(params, values, strict=True)))

    def solve(self, problem: Problem) -> Transcript:
        return self.play(problem, problem.solution, problem.answer)[1]

    def play(
        self, problem: Problem, steps: Steps, answer: str | None = None
    ) -> tuple[Problem, Transcript]:
        """Make the calls on a copy of the problem, which comes back as they left it."""
        played = problem.model_copy(deep=True)
        exchanges = tuple(Exchange(c, self.run(played.world, c)) for c in map(self.as_call, steps))
        return played, Transcript(exchanges, answer)


class FamilyEnvironment:
    """The eval's environment. It runs the family's own tools, and never a workspace's."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._ids = itertools.count()
        self._open: dict[RolloutId, Problem] = {}

    def open(self, problems: Sequence[Problem]) -> list[RolloutId]:
        opened = {next(self._ids): problem.model_copy(deep=True) for problem in problems}
        self._open |= opened
        return list(opened)

    def call(self, calls: Sequence[tuple[RolloutId, ToolCall]]) -> list[str]:
        return [self._family.run(self._open[id_].world, call) for id_, call in calls]

    def score(self, done: Mapping[RolloutId, Transcript]) -> list[float | None]:
        return [*self._family.score_all([(self._open.pop(id_), done[id_]) for id_ in done])]
