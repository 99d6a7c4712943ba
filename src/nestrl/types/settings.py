"""Every setting, once. A profile is a TOML file of these, and `--set` changes any of them."""

from collections.abc import Sequence
from statistics import median
from types import MappingProxyType
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, ValidationError, field_validator

from nestrl.types.strict import Extended, Strict, explain
from nestrl.types.task import CallLimits, Constraints, SplitSizes, Students
from nestrl.types.training import Algo, JobConfig, Learning, Loss, LossType, Optim, Scheduler

Scaffold = Literal["blank", "starter"]
OwnFunction = Annotated[str, Field(pattern=r".:\w+$")]
"""`FILE.py:FUNC`. Only the user's settings have this type, and never a job's config."""
Role = Literal["mender", "writer"]
KindName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,39}$")]
"""The name of a module that `store/kinds.py` finds."""


class TaskSettings(Strict):
    """What built-in tasks are made from, and what a task file leaves out."""

    levels: dict[str, int] = {}
    allowances: dict[str, PositiveFloat] = {}
    """Allowances by family, in place of `constraints.allowance`."""
    constraints: Constraints = Constraints()
    varies_limits: bool = False
    """Whether each generated family draws limits of its own, of which these are the highest."""
    splits: SplitSizes = SplitSizes()


class SandboxSettings(Strict):
    enabled: bool = True
    """`--no-sandbox` turns confinement off. The caps below still hold."""
    request_seconds: float = Field(10.0, gt=0)
    """The CPU time for one request, such as loading the code or scoring one batch."""
    total_seconds: int = Field(600, ge=1)
    """The CPU time for a whole probe or job."""
    memory_mb: int = Field(1024, ge=64)
    output_kb: int = Field(1024, ge=1)
    """How much the code may print."""
    message_mb: int = Field(32, ge=1)
    """The size of one reply."""


class RewardSettings(Extended):
    validation: float = 0.35
    quality: float = 0.60
    speed: float = 0.05
    attempt_decay: float = Field(0.85, ge=0, le=1)
    uplift_share: float = Field(0.75, ge=0, le=1)
    """Uplift's share of quality. The rest is `post`."""
    uplift: Literal["signed", "floored"] = "signed"
    """How uplift enters quality. `signed` maps it to (1 + uplift) / 2, so that every gain pays.
    `floored` takes it as it is and cuts quality off at 0, as release 0.1.0 did."""
    no_submission: float = -0.1
    function: str | None = None
    """`FILE.py:FUNC`, which takes an episode's result and returns the reward in its place."""

    earlier = MappingProxyType({"uplift": "floored"})


class EpisodeSettings(Strict):
    scaffold: str | None = Field(None, min_length=1)
    """The first files: `blank`, `starter`, or a folder to lay over `blank`. If it is unset, each
    agent brings its own."""
    instructions: str | None = Field(None, min_length=1)
    """A file to give as `INSTRUCTIONS.md`, where `{default}` stands for the usual text."""
    max_turns: int = Field(40, ge=1)
    max_nudges: int = Field(2, ge=0)
    max_attempts: int = Field(4, ge=1)
    budget_usd: float | None = Field(1.0, ge=0)


class ApiSettings(Strict):
    max_tokens: int = Field(16_000, ge=1)
    """The most tokens in one reply, reasoning included."""
    timeout_seconds: float = Field(300.0, gt=0)
    retries: int = Field(5, ge=0)
    backoff_seconds: float = Field(1.0, ge=0)
    usd_per_million_prompt: float | None = Field(None, ge=0)
    """Prices for an endpoint that reports no cost."""
    usd_per_million_completion: float | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0)
    """This and the next two are sent only if they are set."""
    seed: int | None = Field(None, ge=0, lt=2**31)
    """The first conversation's seed. Each later one takes the next, so that episodes differ."""
    reasoning_effort: str | None = Field(None, min_length=1)
    extra_body: dict[str, Any] = {}
    """More fields for each request, such as OpenRouter's `provider`."""

    @field_validator("extra_body")
    @classmethod
    def _leaves_our_fields_alone(cls, body: dict[str, Any]) -> dict[str, Any]:
        """The conversation, and the budget's worst case for a call, rest on these."""
        ours = {"model", "messages", "tools", "stream", "n", "max_tokens", "max_completion_tokens"}
        if name := min(body.keys() & ours, default=None):
            cure = "set api.max_tokens" if name.startswith("max_") else "leave it out"
            raise ValueError(f"takes no {name}, which nestrl chooses; {cure}")
        return body


class AgentSettings(Strict):
    """The local agent."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    role: Role = "mender"
    """A mender edits the starter, one line to a call. A writer writes whole files from `blank`."""
    temperature: float = Field(1.0, ge=0)
    min_p: float = Field(0.0, ge=0, le=1)
    """No token is drawn whose chance is under this share of the likeliest token's. That keeps rare
    slips out, and leaves choices free."""
    max_turn_tokens: int = Field(64, ge=1)
    max_context_tokens: int = Field(760, ge=1)
    tokens_per_experiment: int = Field(120, ge=0)
    """The context that is added for each experiment that a task grants."""

    @property
    def scaffold(self) -> Scaffold:
        return "blank" if self.role == "writer" else "starter"


class WarmStartSettings(Strict):
    steps: int = Field(100, ge=0)
    tasks_per_step: int = Field(1, ge=1)
    episodes_per_task: int = Field(4, ge=1)
    drills: int = Field(0, ge=0)
    """A writer's drills on an example, for each task. It gets half as many on baselines."""
    lr: float = Field(2e-3, gt=0)
    optimizer: Literal["adamw", "muon"] = "adamw"
    """The embedded trainer's. Tinker has only AdamW."""
    seed: int = Field(0, ge=0, lt=2**31)
    rewrite_steps: int = Field(0, ge=0)
    """The number of extra steps whose episodes write the config anew, where the others edit it.
    In a long run, such an agent learns to mend the config too."""
    experiment_steps: int = Field(40, ge=1)
    """The number of extra steps that show how to run experiments, where tasks grant them."""
    imitate: tuple[str, ...] = ()
    """Runs or episodes to learn from, in place of the scripted demonstrations."""
    min_reward: float = 0.7
    """The least reward of a saved episode that is learnt from. An idle job earns about 0.6."""


class OuterAlgo(Algo, Extended):
    """The agent's advantage. What only a user may choose goes here, and not in `Algo`."""

    type: Literal["grpo", "max_rl"] | OwnFunction = "grpo"  # type: ignore[assignment]
    """A built-in advantage, or a function from a group's results to one for each episode."""
    max_shortfall: float = Field(0.15, ge=0)
    """The furthest below its group's median that a reward counts, or 0 for no limit. A failed
    episode is long and loses far more than a good choice gains, so it would swamp the step."""

    earlier = MappingProxyType({"max_shortfall": 0.0})

    def least_counted(self, rewards: Sequence[float]) -> float:
        return median(rewards) - self.max_shortfall if self.max_shortfall else min(rewards)


class OuterLoss(Loss):
    """The agent's loss. What only a user may choose goes here, and not in `Loss`."""

    type: LossType | OwnFunction = "default"  # type: ignore[assignment]


class InnerSettings(Strict):
    """What the user, and never the agent, chooses of the students' training."""

    loss: OwnFunction | None = None
    """A loss for every job, in place of the one that its config names."""


class OuterSettings(Learning):
    """How the agent is trained. These models extend those of an agent's own `config.toml`."""

    trainer: KindName = "embedded"
    """What trains the agent: `embedded`, `tinker`, or a trainer of your own."""
    steps: int = Field(20, ge=1)
    groups: int = Field(3, ge=1)
    group_size: int = Field(8, ge=2)
    max_staleness: int = Field(1, ge=0)
    checkpoint_every: int = Field(5, ge=1)
    """The interval, in steps, of the checkpoints that are kept. The newest two are kept too."""
    tasks: tuple[str, ...] = ()
    """The tasks to train on; by default, those of the core families that are not held out."""
    sampler: Literal["even"] | OwnFunction = "even"
    """What chooses each group's task. `even` plays them all equally often."""
    hold_out: tuple[str, ...] = ()
    """Families to leave out, beside `triage`, which always is."""
    updates: int = Field(1, ge=1, le=16)
    optim: Optim = Optim(lr=3e-4)
    scheduler: Scheduler = Scheduler(warmup_steps=4)
    """Adam's first steps are full-sized however little their batches say, so without a warm-up
    the agent takes on every habit of its first lucky episode."""
    algo: OuterAlgo = OuterAlgo()
    loss: OuterLoss = OuterLoss(type="clip")


class TinkerSettings(Strict):
    usd_per_million_prefill: float | None = Field(None, ge=0)
    """Tinker's prices. One that is unset comes from Tinker's published list."""
    usd_per_million_cached_prefill: float | None = Field(None, ge=0)
    usd_per_million_sample: float | None = Field(None, ge=0)
    usd_per_million_train: float | None = Field(None, ge=0)
    sample_timeout_seconds: float = Field(900.0, gt=0)
    """The time for one turn, the SDK's retries included. Past it, the episode is a fault."""


class Rung(Strict):
    gpu: str = Field(min_length=1)
    """Runpod's id of a GPU type."""
    count: int = Field(2, ge=1, le=8)

    def __str__(self) -> str:
        return f"{self.count} x {self.gpu}"


DEFAULT_LADDER = tuple(
    Rung(gpu=f"NVIDIA {name}") for name in ("RTX A5000", "A40", "GeForce RTX 4090", "RTX A6000")
)


class RunpodSettings(Strict):
    """What to rent, and when to let it go."""

    max_pods: int = Field(16, ge=1, le=256)
    ladder: tuple[Rung, ...] = ()
    """What to rent, best first. Unset: the home's `ladder.json`, or else `DEFAULT_LADDER`."""
    cloud: Literal["SECURE", "COMMUNITY"] = "SECURE"
    image: str = "ghcr.io/primeintellect-ai/prime-rl:v0.8.1.dev67"
    python: str = "/app/.venv/bin/python"
    """The path of Python inside the image."""
    min_cuda: str = "12.8"
    disk_gb: int = Field(80, ge=10)
    idle_seconds: float = Field(300.0, ge=0)
    """A pod with no job for this long is ended."""
    start_seconds: float = Field(1200.0, gt=0)
    """The time from creating a pod until it serves. A host that lacks the image first pulls it."""
    silence_seconds: float = Field(600.0, gt=0)
    """A pod that hears nothing from its controller for this long ends itself."""
    stuck_seconds: float = Field(3600.0, gt=0)
    """A pod that says nothing for this long in a job is ended. Its own time-outs are shorter."""
    no_stock_seconds: float = Field(3600.0, gt=0)
    """How long jobs may wait with no pod to be had."""
    poll_seconds: float = Field(5.0, gt=0)
    """The time between listings of the account's pods. Runpod allows 60 requests a minute."""
    url: str = "https://api.runpod.io"


class RaySettings(Strict):
    """Which cluster to use, and how much of it a job takes."""

    address: str = Field("auto", min_length=1)
    """The head's `HOST:PORT`. `auto` is `RAY_ADDRESS`, or else this machine's `ray start`."""
    max_jobs: int = Field(64, ge=1, le=1024)
    """How many jobs may run at once."""
    cpus: int = Field(1, ge=1)
    """Cores for a job, and so its threads."""
    gpus: float | None = Field(None, ge=0, le=8)
    """GPUs for a job; a fraction shares a card. Unset: 2 for prime-rl, and otherwise a quarter of
    one, or none if `device` is `cpu`, or is `auto` on a cluster with no GPU."""
    idle_seconds: float = Field(60.0, ge=0)
    """Cores and GPUs with no job for this long go back to the cluster."""
    start_seconds: float = Field(3600.0, gt=0)
    """How long jobs may wait with no place on the cluster."""
    stuck_seconds: float = Field(3600.0, gt=0)
    """A job that says nothing for this long is stopped, and runs again."""

    @field_validator("gpus")
    @classmethod
    def _ray_can_give_it(cls, gpus: float | None) -> float | None:
        if gpus and (gpus < 0.01 or (gpus > 1 and not gpus.is_integer())):
            raise ValueError("give a whole number, or a fraction of one GPU from 0.01")
        return gpus


class PrimeRlSettings(Strict):
    """How prime-rl and vLLM run on a worker's machine."""

    venv: str | None = Field(None, min_length=1)
    """prime-rl's virtual environment. Unset: the one whose `rl` is beside nestrl or on PATH."""
    start_seconds: float = Field(1200.0, gt=0)
    """The time for prime-rl or vLLM to load the student."""
    stall_seconds: float = Field(600.0, gt=0)
    """The time for a step or for vLLM's reply, beside what the sandbox allows the job's code."""
    gpu_memory_share: float = Field(0.85, gt=0, le=1)
    """How much of its GPU vLLM takes."""


class Imitation(Strict):
    epochs: float | None = Field(None, gt=0, le=1000)
    """The most passes over the training rows, in place of the recipe's own limit."""
    max_tokens: int | None = Field(None, ge=1)
    lr: float = Field(gt=0, le=10)
    layers: int = Field(ge=1, le=1000)
    """How many of the top layers are trained."""


class Reinforcement(Strict):
    """GRPO on rows that have no answers."""

    steps: int = Field(40, ge=1, le=100_000)
    """The most steps. The time may allow fewer."""
    groups: int = Field(4, ge=1, le=64)
    group_size: int = Field(8, ge=2, le=64)
    lr: float = Field(5e-4, gt=0, le=10)
    layers: int = Field(10, ge=1, le=1000)
    max_tokens: int = Field(48, ge=1, le=4096)
    """The length at which a reply is cut."""
    criteria: str = "A good reply is correct, and does just what the user asks, in the form asked."
    """What `--judge` is told to look for."""


class TuneSettings(Strict):
    minutes: float = Field(9.0, gt=0, le=100_000)
    """The time that the whole tune is planned to take at most, on idle cores."""
    max_characters: int = Field(800, ge=20, le=2000)
    """The length to which an input is cut."""
    max_chat_tokens: int = Field(2048, ge=16, le=6144)
    """The length past which a chat loses its oldest exchanges."""
    sealed_share: float = Field(0.2, gt=0, le=0.9)
    """The share of the rows that is sealed, unless `--test` gives that split."""
    max_sealed_rows: int = Field(1000, ge=1, le=10_000)
    max_sealed_characters: int = Field(200_000, ge=1)
    labels: Imitation = Imitation(lr=2e-3, layers=5)
    """The recipe for labels with no tools, where the fit does most of the work."""
    answers: Imitation = Imitation(lr=1e-3, layers=1000)
    """The recipe for all other answers, and with tools."""
    reward: Reinforcement = Reinforcement()
    swaps: float = Field(0.5, ge=0, le=1)
    """How often rows trade a value that their call or JSON answer copies from the input."""
    fit_tokens: int | None = Field(None, ge=0)
    """The most tokens of training rows to which the choice between labels is fitted."""
    pooled: bool = True
    """Whether labels with no tools get a pooled head too."""
    encoder: str = ""
    """The sentence encoder that is one of a classifier's rivals, if any."""
    batch_size: int = Field(10, ge=2, le=1024)
    rank: int = Field(16, ge=1, le=256)
    grpo_steps: int = Field(4, ge=0, le=10_000)
    """The GRPO steps after the supervised stage, which are taken only with tools."""
    grpo_lr: float = Field(5e-5, gt=0, le=10)
    calls: CallLimits = CallLimits()
    teacher_rows: int = Field(300, ge=1, le=10_000)
    """How many training rows `--teacher` is asked to solve."""


Precision = Literal["auto", "fp32", "bf16"] | None
"""None is what older records mean: bf16 only on a GPU that has it."""


class Settings(Strict):
    profile: str = "nano"
    seed: int = Field(0, ge=0, lt=2**31)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Precision = None
    """The number type of models. Profiles say `auto`, which a run resolves once, as it starts."""
    trainer: KindName = "embedded"
    """What trains the students: `embedded`, `prime_rl`, or a trainer of your own."""
    compute: KindName = "local"
    """Where they are trained: `local`, `ray`, `runpod`, or a provider of your own."""
    workers: int | None = Field(None, ge=0)
    """The local workers to start; by default one a core, at most 8, and no more than a GPU holds.
    Zero relies on `nestrl worker`, whatever the compute."""
    budget_usd: float | None = Field(None, ge=0)
    """The cap on a run's spending. Pods and Tinker need one, and API calls have a default."""
    students: Students = Students()
    tasks: TaskSettings = TaskSettings()
    sandbox: SandboxSettings = SandboxSettings()
    reward: RewardSettings = RewardSettings()
    episode: EpisodeSettings = EpisodeSettings()
    api: ApiSettings = ApiSettings()
    agent: AgentSettings = AgentSettings()
    warm_start: WarmStartSettings = WarmStartSettings()
    outer: OuterSettings = OuterSettings()
    inner: InnerSettings = InnerSettings()
    method_seconds: float = Field(300.0, gt=0)
    """The time for one call of your own agent, advantage, loss or sampler."""
    tinker: TinkerSettings = TinkerSettings()
    prime_rl: PrimeRlSettings = PrimeRlSettings()
    runpod: RunpodSettings = RunpodSettings()
    ray: RaySettings = RaySettings()
    tune: TuneSettings = TuneSettings()
    recipe: dict[str, Any] = {}
    """The fixed recipe's `config.toml`, before a task's constraints cut it down."""

    @field_validator("recipe")
    @classmethod
    def _is_a_config(cls, recipe: dict[str, Any]) -> dict[str, Any]:
        try:
            JobConfig.model_validate({"student": "small", "steps": 1, **recipe})
        except ValidationError as error:
            raise ValueError(explain(error, JobConfig)) from None
        return recipe


def own_methods(settings: Settings) -> dict[str, str]:
    """The settings of either loop that name a function of the user's."""
    outer = settings.outer
    named = {"outer.algo.type": outer.algo.type, "outer.loss.type": outer.loss.type}
    named |= {"outer.sampler": outer.sampler, "inner.loss": settings.inner.loss or ""}
    return {key: name for key, name in named.items() if ":" in name}
