"""A student in training: the state that the stages of one embedded job share."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from nestrl.engine.lora import Adapter
from nestrl.engine.model import Model
from nestrl.engine.objective import TokenLoss
from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.tasks.family import Family
from nestrl.types.job import CurvePoint
from nestrl.types.records import Environment, Problem, Trace


@dataclass
class Training:
    model: Model
    adapter: Adapter
    family: Family
    prompt_format: PromptFormat
    env: Environment
    problems: Sequence[Problem]
    order: Iterator[int]
    """Endless shuffled epochs of indices into `problems`."""
    rng: random.Random
    allowance: float
    token_loss: TokenLoss | None = None
    """The user's own, in place of the config's."""
    work: float = 0.0
    """The part of the allowance that is spent, in tokens times parameters."""
    curve: list[CurvePoint] = field(default_factory=list)
    drawn: set[int] = field(default_factory=set)
    """The problems that it has trained on."""
    notes: list[str] = field(default_factory=list)

    def afford(self, traces: Iterable[Trace]) -> bool:
        """Charge for the traces. False if that overran the allowance: do not train on them."""
        work = self.model.parameter_count * sum(len(trace.tokens) for trace in traces)
        self.work = min(self.allowance, self.work + work)
        return self.work < self.allowance
