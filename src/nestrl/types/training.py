"""The models of a workspace's `config.toml`. Names follow prime-rl.

An agent writes that file and a worker reads it unconfined, so every field here is a number or a
fixed choice. A setting that names a file belongs in a subclass in `settings.py`.
"""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from nestrl.types.strict import Strict

StudentSize = Literal["small", "large"]
LossType = Literal["default", "ipo", "clip", "importance_sampling"]


class Optim(Strict):
    type: Literal["adamw", "sgd", "sign_sgd", "muon"] = "adamw"
    """The optimizer."""
    lr: float = Field(1e-3, gt=0, le=10)
    """The peak learning rate."""
    weight_decay: float = Field(0.01, ge=0, le=1)
    """Pulls the adapter towards zero."""
    max_norm: float = Field(1.0, gt=0, le=1e6)
    """The gradient is clipped to this norm."""


class Algo(Strict):
    type: Literal["grpo", "max_rl"] = "grpo"
    """The advantage: reward minus the group's mean (grpo), or that over the mean (max_rl,
    which skips a group unless its mean is positive)."""

    def least_counted(self, rewards: Sequence[float]) -> float:
        """The value to which a group's lower rewards are raised before they are compared."""
        return min(rewards)


class Scheduler(Strict):
    type: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls to min_lr after the warm-up."""
    warmup_steps: int = Field(0, ge=0, le=100_000)
    """Steps over which the learning rate first rises."""
    min_lr: float = Field(0.0, ge=0, le=10)
    """Where linear and cosine end."""


class Loss(Strict):
    type: LossType = "default"
    """What to do with tokens that moved since sampling: mask those that moved far in the
    advantage's direction (default) or in either (ipo), clip their ratio, or nothing."""
    dppo_mask_low: float = Field(0.2, ge=0, le=1)
    """default: how far a discouraged token's probability may fall."""
    dppo_mask_high: float = Field(0.2, ge=0, le=1)
    """default: how far an encouraged token's probability may rise."""
    ipo_threshold: float = Field(0.1, ge=0, le=1)
    """ipo: how far a token's probability may move."""
    max_ratio: float = Field(2.0, ge=1, le=1e6)
    """clip: the largest importance ratio."""
    kl_tau: float = Field(1e-3, ge=0, le=1e3)
    """Weight of the squared log-ratio to the sampler."""


class Lora(Strict):
    rank: int = Field(8, ge=1, le=256)
    """The adapter's rank."""
    alpha: float = Field(32.0, gt=0, le=1024)
    """The adapter is scaled by alpha / rank."""
    layers: int = Field(10, ge=1, le=1000)
    """How many of the top layers are trained; all of them if the model has fewer."""


class Learning(Strict):
    """How rewards become weight updates, for agent and student alike."""

    updates: int = Field(2, ge=1, le=16)
    """Optimizer updates a step, each on its share of the groups. Losses differ from the second."""
    optim: Optim = Optim()
    algo: Algo = Algo()
    scheduler: Scheduler = Scheduler()
    loss: Loss = Loss()
    lora: Lora = Lora()


class JobConfig(Learning):
    student: StudentSize
    """The model to train."""
    steps: int = Field(ge=1)
    """Rounds of sampling and training."""
    batch_size: int = Field(48, ge=2)
    """Rollouts a step; a multiple of group_size."""
    group_size: int = Field(8, ge=2)
    """Rollouts a problem."""
    temperature: float = Field(1.0, ge=0.05, le=5)
    """For training rollouts. The eval is greedy."""

    @model_validator(mode="after")
    def _has_whole_groups(self) -> Self:
        if self.batch_size % self.group_size:
            fitted = self.batch_size // self.group_size * self.group_size
            raise ValueError(
                f"batch_size: {self.batch_size} is not a multiple of group_size {self.group_size}; "
                + (f"use {fitted}" if fitted else "lower group_size")
            )
        return self


class LabelFit(Strict):
    rows: int = Field(ge=2, le=10_000)
    """After the steps, fit the choice between labels to this many problems by regression."""
    pooled: bool = False
    """Before the steps, make one attention head into a classifier of the prompt's mean token."""
    unseen: int = Field(0, ge=0, le=5000, exclude_if=lambda rows: not rows)
    """So many of those problems are left out of the steps, and alone calibrate the confidence."""


class Supervised(Strict):
    steps: int = Field(ge=1)
    """Supervised steps, which come before any GRPO."""
    batch_size: int = Field(10, ge=2)
    """Problems a supervised step."""
    optim: Optim = Optim(lr=5e-4)
    scheduler: Scheduler = Scheduler(type="linear")
    label_fit: LabelFit | None = None
    held_out: int = Field(0, ge=0, le=1000)
    """Problems that choose when to stop. They join the others as the rate falls to 0 at the end."""
    swaps: float = Field(0.0, ge=0, le=1)
    """How often problems trade a value that their call or JSON answer copies from the input."""


class StagedConfig(JobConfig):
    """The surface of a task that allows supervised training."""

    steps: int = Field(ge=0)
    """Rounds of GRPO; 0 for supervised training alone."""
    supervised: Supervised | None = None

    @model_validator(mode="after")
    def _trains(self) -> Self:
        if not self.steps and not self.supervised:
            raise ValueError("steps: 0 trains nothing; raise it, or add a [supervised] table")
        return self
