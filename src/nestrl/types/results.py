"""What the commands return. With `--json` these are printed as they are."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from nestrl.types.job import CurvePoint
from nestrl.types.strict import Strict
from nestrl.types.training import StudentSize

Outcome = Literal["trained", "job_failed", "never_valid", "no_submission", "over_budget", "fault"]
Interval = tuple[float, float]


class Scores(Strict):
    """A student's scores on one split."""

    pre: float | None = None
    """The chosen student's score before training."""
    post: float | None = None
    best_pre: float | None = None
    """The score of the best untrained student that the task allows."""

    @property
    def post_or_untrained(self) -> float | None:
        """The score that a mean counts. A failed episode leaves the best untrained student."""
        return self.best_pre if self.post is None else self.post


class ExperimentRecord(Strict):
    name: str
    parent: str | None
    job: str
    """Its name in the queue, and that of its folder under the home's `adapters/`."""
    student: StudentSize
    charged: float
    """The share of the task's allowance that it used."""
    dev: float | None
    curve: tuple[CurvePoint, ...]
    cause: str | None
    submitted: bool


class EpisodeResult(Scores):
    """What came of an episode. Scores are on the hidden split, and null where not measured."""

    run_dir: Path
    task: str
    outcome: Outcome
    cause: str | None = None
    reward: float | None = None
    validation: float | None = None
    quality: float | None = None
    speed: float | None = None
    attempts: int = 0
    student: StudentSize | None = None
    allowance_used: float | None = None
    """The share of the task's allowance that the job and every experiment used."""
    experiments: tuple[ExperimentRecord, ...] = ()
    changed_files: tuple[str, ...] = ()
    curve: tuple[CurvePoint, ...] = ()
    notes: tuple[str, ...] = ()
    sealed: Scores | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cost_usd: float | None = 0.0


class Replay(EpisodeResult):
    original: Path
    differences: tuple[str, ...]
    """Where the tools' answers, the outcome, the scores or the reward differ."""


class Noise(Strict):
    """One job over several seeds. What was not measured, as after a fault, is null."""

    run_dir: Path
    task: str
    rewards: tuple[float | None, ...]
    posts: tuple[float | None, ...]
    """Each seed's score, which is the best untrained one if its job failed."""
    reward: float | None
    reward_ci: Interval | None
    reward_gap: float
    """The difference that two runs of the job exceed one time in twenty."""
    post: float | None
    post_ci: Interval | None
    post_gap: float | None
    failures: tuple[str, ...] = ()
    """The cause, for each seed that trained no student."""


class Summary(Strict):
    """Means over episodes. Those that a fault or the run's budget ended are left out."""

    episodes: int
    faults: int
    reward: float | None
    idle_reward: float | None
    """What a valid job that learns nothing would have earned."""
    valid: float | None
    best_pre: float | None
    post: float | None
    """The students' mean score. An episode that trained none counts at its `best_pre`."""
    changed_code: float | None
    """The share of episodes that changed a Python file."""
    chose_large: float | None
    cost_usd: float | None


class Step(Summary):
    """A line of `steps.jsonl`."""

    format: Literal[1] = 1
    step: int
    groups: tuple[str, ...]
    """The groups that it trained on, as folders under `episodes/`."""
    groups_with_signal: int
    staleness: int
    """The age of the oldest group, in steps."""
    mismatch: float | None
    seconds: float
    queued: int | None = None
    running: int | None = None
    """The home's jobs that waited, and that workers held, when the step ended."""
    spent_usd: float | None = None
    """What the run has spent so far, with its training calls and pods."""


class TrainResult(Strict):
    run_dir: Path
    steps: tuple[Step, ...]
    checkpoint: Path
    stopped: str | None = None
    """Why there are fewer steps than were asked for. The same name resumes."""


class TaskScores(Strict):
    """An evaluation's means on one task."""

    task: str
    family: str
    episodes: int
    valid: float | None
    reward: float | None
    best_pre: float | None
    post: float | None
    rewards: tuple[float | None, ...]
    posts: tuple[Annotated[float, Field(ge=0, le=1)] | None, ...]
    """Each episode's, in the order of their job seeds."""


class Evaluation(Summary):
    """Means in which every task weighs the same."""

    run_dir: Path
    split: Literal["hidden", "sealed"]
    """Where `post` and `best_pre` come from. The reward is always paid on the hidden split."""
    reward_ci: Interval | None
    post_ci: Interval | None
    stopped: str | None = None
    """Why there are fewer episodes than were asked for."""
    unscored_tasks: tuple[str, ...] = ()
    """The tasks that the means lack, since faults or the budget left them no episode."""
    agent: str | None = None
    scaffold: str | None = None
    suite: str | None = None
    fingerprint: str | None = None
    """A hash of the problems, limits and students. Results compare only if they share it."""
    reward_formula: str | None = None
    """A hash of the reward's settings."""
    version: str | None = None
    """nestrl's release, with a hash of its source."""
    precision: str | None = None
    seed: int | None = None
    by_task: tuple[TaskScores, ...] = ()


class Lead(Strict):
    """A mean of paired differences, in which every task weighs the same."""

    mean: float
    ci: Interval
    is_clear: bool
    """Whether the interval leaves out 0."""


class Difference(Strict):
    run: str
    agent: str | None
    tasks: int
    pairs: int
    score: float | None
    """Its own mean `post`."""
    post: Lead
    reward: Lead | None


class Comparison(Strict):
    reference: str
    post: float | None
    differences: tuple[Difference, ...]
    notes: tuple[str, ...]
    picture: Path


class Spend(Strict):
    run: str
    kind: str
    usd: float
    """Of the lines that have a price."""
    lines: int
    unpriced: int
    """Lines whose cost is unknown. They are not free."""
