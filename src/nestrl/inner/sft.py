"""Supervised fine-tuning (SFT) of a student, on each problem's solution and answer.

Where the task has labels, `label_fit` adds two regressions: a pooled classifier before the steps,
and a readout after them.

With `held_out`, the steps end when they stop helping. The rate stays level while the held-out
problems improve. Those then join the others, and the rate falls to zero, so no problem goes unused.
"""

from collections.abc import Iterator, Sequence

import torch

from nestrl.engine.learner import Learner
from nestrl.engine.tree_model import TreeModel
from nestrl.inner.demonstrations import Demonstrations, in_passes
from nestrl.inner.training import Training
from nestrl.types.job import CurvePoint, Stage

_NO_REGRESSIONS = (
    "the label regressions need a Llama, Qwen2 or Qwen3 student, so this one had only the "
    "supervised steps; use such a student, or give it more steps and layers"
)
_LEVEL_SHARE = 0.6
"""The share of the steps that comes before the rate falls."""
_PATIENCE = 2
"""The checks in a row that may fail to improve."""
_LEAST_PERIOD = 8

Schedule = Iterator[tuple[list[int], float]]
"""Each step's batch, with its share of the learning rate."""


def train_sft(run: Training, stage: Stage) -> Iterator[CurvePoint]:
    """Train `run.adapter`, and yield each step's point of the learning curve."""
    # 1. Draw the rows for the regressions.
    config, fit = stage.config, stage.label_fit
    run.drawn.update(range(len(run.problems)))
    shown = Demonstrations(run, stage.swaps)
    fitted = shown.labelled(fit.rows) if fit else []
    unseen = fitted[: min(fit.unseen, len(fitted) // 2)] if fit else []
    tree = run.model if fitted and isinstance(run.model, TreeModel) else None
    if fitted and tree is None:
        run.notes.append(_NO_REGRESSIONS)

    # 2. Fit the pooled head, unless the adapter goes on from one that has it.
    is_pooled = bool(fit and fit.pooled and not run.adapter.fixed)
    if tree and is_pooled:
        # One charge covers both regressions, and comes before the first.
        if not run.afford(shown.traces(fitted)):
            return
        run.adapter = shown.pooled(tree, run.adapter, fitted)

    # 3. Take a gradient step on each batch.
    learner = Learner(run.model, run.adapter, config, config.steps)
    for batch, share in _schedule(run, shown, stage, unseen if tree else []):
        examples = shown.variants(run.adapter, batch)
        if not run.afford(example.trace for example in examples):
            return
        loss = learner.sft_step(examples, share)
        yield CurvePoint(step=len(run.curve) + 1, reward=None, groups_with_signal=0, loss=loss)

    # 4. Fit the readout.
    if tree and (is_pooled or run.afford(shown.traces(fitted))):
        run.adapter = shown.with_readout(tree, run.adapter, fitted, len(unseen))


def _schedule(
    run: Training, shown: Demonstrations, stage: Stage, unseen: Sequence[int]
) -> Schedule:
    steps, size = stage.config.steps, stage.config.batch_size
    held = shown.sample(min(stage.held_out, len(shown) // 4))
    level = max(1, round(steps * _LEVEL_SHARE)) if held else steps
    period, scores = max(_LEAST_PERIOD, len(shown) // size), list[float]()
    for taken, batch in enumerate(shown.batches(level, size, [*held, *unseen]), 1):
        yield batch, 1.0
        if held and taken % period == 0 and taken < level:
            scores.append(_agreement(run, shown, held))
            if max(scores) not in scores[-_PATIENCE:]:
                run.notes.append(f"{len(held)} held-out rows had stopped improving by step {taken}")
                break
    falling = round(taken * steps / level) - taken
    for at, batch in enumerate(shown.batches(falling, size, unseen)):
        yield batch, 1 - at / falling


@torch.no_grad()
def _agreement(run: Training, shown: Demonstrations, held: Sequence[int]) -> float:
    """The mean probability of the right tokens.

    A few sure errors raise the loss long before the answers stop improving. This bounds their part.
    """
    chances = (
        run.model.logprobs(run.adapter, shown.examples(run.adapter, some), 1.0).exp()
        for some in in_passes(held)
    )
    return torch.cat(list(chances)).mean().item()
