"""GRPO and SFT steps on an adapter. It trains the agent and the students alike."""

import io
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from pathlib import Path

import torch
from torch import Tensor

from nestrl.engine.cores import side_by_side
from nestrl.engine.example import Example
from nestrl.engine.lora import Adapter, layer_of
from nestrl.engine.memory import explaining_memory, release_gpu
from nestrl.engine.model import Model
from nestrl.engine.objective import TokenLoss, advantages, token_losses
from nestrl.engine.optimizers import learning_rate, make_optimizer
from nestrl.store.formats import FORMAT, Damaged, checked
from nestrl.types.errors import JobError
from nestrl.types.training import Algo, Learning

Group = Sequence[tuple[Example, float | None]]
"""The rollouts of one problem, each with its reward."""
Batch = Sequence[tuple[Example, float]]
Losses = Callable[[Batch, Tensor], Tensor]
"""The loss of each sampled token, from a micro-batch and its log-probabilities."""

# Gradients add up over micro-batches of about this many tokens, which bounds memory.
MICRO_BATCH_TOKENS = 1536
_USUAL_LAYERS = 15
_LARGER_HALF = 0.7


@dataclass(frozen=True)
class StepReport:
    groups_with_signal: int
    mismatch: float | None
    """Mean absolute log-ratio of trainer to sampler in the first update. Zero when on-policy."""


def with_advantages(groups: Sequence[Group], algo: Algo) -> list[Batch]:
    """The groups that have signal, with an advantage in place of each reward."""
    useful: list[Batch] = []
    for group in groups:
        if weights := advantages([reward for _, reward in group], algo):
            pairs = zip(group, weights, strict=True)
            useful.append([(example, w) for (example, _), w in pairs if w is not None])
    return useful


class Learner:
    def __init__(
        self,
        model: Model,
        adapter: Adapter,
        config: Learning,
        steps: int,
        token_loss: TokenLoss | None = None,
    ) -> None:
        self.adapter = adapter
        self.step = 0
        self.is_abandoned = False
        """A flag by which another thread ends a step early. The learner is then of no more use."""
        self._model = model
        self._config = config
        self._steps = steps
        self._token_loss = token_loss or partial(token_losses, loss=config.loss)
        self._parameters = [parameter.requires_grad_() for parameter in adapter.parameters()]
        self._optimizer = make_optimizer(self._parameters, config.optim)

    def grpo_step(self, useful: Sequence[Batch], temperature: float) -> StepReport:
        """One GRPO step on groups with their advantages, which were sampled at `temperature`."""
        gaps: list[list[Tensor]] = []

        def losses(batch: Batch, logprobs: Tensor) -> Tensor:
            old_logprobs = logprobs.new_tensor([p for e, _ in batch for p in e.trace.logprobs])
            advantage = logprobs.new_tensor([w for e, w in batch for _ in e.trace.sampled])
            gaps[-1].append((logprobs.detach() - old_logprobs).abs())
            return self._token_loss(logprobs, old_logprobs, advantage)

        updates = min(self._config.updates, len(useful))
        for share in range(updates):
            gaps.append([])
            self._update(
                self._micro_batches(list(chain(*useful[share::updates]))), temperature, losses
            )
        self.step += 1
        return StepReport(len(useful), torch.cat(gaps[0]).mean().item() if gaps else None)

    def sft_step(self, examples: Sequence[Example], share: float = 1.0) -> float:
        """One supervised step, at a `share` of the scheduled rate. Returns the loss per token."""
        parts = self._micro_batches([(example, 1.0) for example in examples])
        if is_paired := self._model.is_compute_bound:
            parts = [half for part in parts for half in self._halves(part)]
        loss = self._update(parts, 1.0, lambda _, logprobs: -logprobs, share, is_paired)
        self.step += 1
        return loss

    @explaining_memory()
    def _update(
        self,
        parts: Sequence[Batch],
        temperature: float,
        losses: Losses,
        share: float = 1.0,
        is_paired: bool = False,
    ) -> float:
        optim = self._config.optim
        token_count = sum(len(example.trace.sampled) for example, _ in chain(*parts))

        def loss_and_gradients(part: Batch) -> tuple[float, Sequence[Tensor | None]]:
            if self.is_abandoned:
                raise CancelledError
            logprobs = self._model.logprobs(self.adapter, [e for e, _ in part], temperature)
            loss = losses(part, logprobs).sum() / token_count
            return loss.item(), torch.autograd.grad(loss, self._parameters, allow_unused=True)

        total, passes = 0.0, [partial(loss_and_gradients, part) for part in parts]
        # The sums are taken in one order, so they do not depend on which passes ran together.
        for loss, gradients in side_by_side(passes) if is_paired else (one() for one in passes):
            total += loss
            for parameter, more in zip(self._parameters, gradients, strict=True):
                if more is not None:
                    parameter.grad = (
                        more.contiguous() if parameter.grad is None else parameter.grad + more
                    )
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, optim.max_norm, foreach=True)
        if not norm.isfinite():
            raise JobError("the loss became NaN; lower optim.lr, or scale the rewards down")
        rate = learning_rate(self.step, self._steps, optim.lr, self._config.scheduler)
        for group in self._optimizer.param_groups:
            group["lr"] = share * rate
        self._optimizer.step()
        for parameter in self._parameters:
            parameter.grad = None
        release_gpu()
        return total

    def _micro_batches(self, batch: Batch) -> list[Batch]:
        parts: list[list[tuple[Example, float]]] = [[]]
        rows, most, is_cpu = 0, MICRO_BATCH_TOKENS, self._model.device.type == "cpu"
        if is_cpu:
            # Smaller ones are no slower there, and reuse each other's memory.
            layers = len({layer_of(module) for module in self.adapter.pairs})
            most = most * _USUAL_LAYERS // max(layers, _USUAL_LAYERS)
        for example, weight in sorted(batch, key=lambda pair: pair[0].trace.tokens):
            part = parts[-1]
            added = self._model.rows(example.trace, part[-1][0].trace if part else None)
            rows += added
            # A cut here would run a long shared prefix twice, so where memory allows it is put off.
            is_dear = is_cpu and len(example.trace.tokens) - added > most // 3
            if part and rows > (2 * most if is_dear else most):
                parts.append([])
                rows = len(example.trace.tokens)
            parts[-1].append((example, weight))
        return [*parts]

    def _halves(self, part: Batch) -> list[Batch]:
        """A micro-batch as two of about one size, unless they would share much of their work."""
        traces = [example.trace for example, _ in part]
        sizes = list(accumulate(map(self._model.rows, traces, [None, *traces])))

        def larger(cut: int) -> int:
            return max(sizes[cut - 1], len(traces[cut].tokens) + sizes[-1] - sizes[cut])

        cut = min(range(1, len(part)), key=larger, default=0)
        return (
            [part[:cut], part[cut:]] if cut and larger(cut) < _LARGER_HALF * sizes[-1] else [part]
        )

    def save_state(self, path: Path) -> None:
        """Save the step and the optimizer's state, which a resumed run needs."""
        state = {"format": FORMAT, "step": self.step, "optimizer": self._optimizer.state_dict()}
        # Through memory, since torch would turn a full disk into an error of its own.
        torch.save(state, data := io.BytesIO())
        path.write_bytes(data.getbuffer())

    def load_state(self, path: Path) -> None:
        cure = "delete its checkpoint's folder, to go on from the one before"
        try:
            stored = torch.load(io.BytesIO(path.read_bytes()), "cpu", weights_only=True)
            state = checked(stored, path, cure)
            self.step = state["step"]
            self._optimizer.load_state_dict(state["optimizer"])
        except (pickle.UnpicklingError, EOFError, RuntimeError, LookupError, ValueError):
            raise Damaged(path, "not an optimizer's state", cure) from None
