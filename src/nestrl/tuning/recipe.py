"""The config of a tune's job: as much training as the rows can use, and the minutes allow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.rollouts.students import check_student
from nestrl.tasks.families import rows_family
from nestrl.tuning.pace import Pace
from nestrl.types.errors import UserError
from nestrl.types.records import Problem, Trace, shared_length
from nestrl.types.settings import Settings
from nestrl.types.task import Rows

_MEASURED_ROWS = 100
_MIN_STEPS = 12
_START_SECONDS = 30
"""Loading the student, and fitting the rivals."""
_RIVALS_SHARE, _LEAST_RIVAL_ROWS = 0.06, 24
_FEW_EPOCHS, _LABEL_EPOCHS, _EPOCHS = 2, 6, 16
"""The passes that cannot overfit, and the most for labels and for other answers."""
_EXAMPLES_A_LABEL = 60
"""The regressions choose the label, so the steps need only teach the student to write each."""
_LEAST_UNSEEN = 30
_LEAST_BATCH, _ENOUGH_STEPS = 6, 150
"""Where time is short, smaller batches give more steps."""
_HELD_SHARE, _HELD_ROWS = 0.1, range(8, 64)
_GRPO = {"batch_size": 32, "group_size": 4, "updates": 1, "temperature": 0.8}

_Plan = tuple[dict[str, Any], float, int]
"""A config, the seconds that it trains for, and the number of rows that it learns from."""


@dataclass(frozen=True)
class Recipe:
    config: dict[str, Any]
    seconds: float
    """The most that the whole tune should take on idle cores."""
    rows: int
    """How many of the training rows it learns from."""
    rival_rows: int
    """How many of the sealed rows the untrained and the few-shot student are scored on."""


@dataclass(frozen=True)
class _Sizes:
    """A row's mean number of tokens."""

    shared: int
    """Those that all rows start with, which are run once a batch."""
    own: float
    learnt: float
    reply: float


def recipe_for(
    rows: Rows, level: int, shown: Sequence[Problem], sealed: int, settings: Settings
) -> Recipe:
    form = PromptFormat.of(rows_family(rows), level, settings.students.small)
    sizes, pace = _sizes(rows, form, shown, settings.students.small), Pace.of(settings)
    is_rewarded = bool(rows.replies and rows.replies.reward)
    # A label is scored at its forks alone, and an untuned student writes on to its limit.
    is_label, seconds = bool(rows.labels and not rows.tools), 60 * settings.tune.minutes
    to_score, to_rival = (
        pace.sampling(sizes.own - sizes.reply, 3 if is_label else written)
        for written in (sizes.reply, form.max_turn_tokens)
    )
    to_rival *= 1 if is_rewarded else 2
    rival_rows = min(sealed, max(_LEAST_RIVAL_ROWS, int(_RIVALS_SHARE * seconds / to_rival)))
    rival_rows = sealed if is_rewarded else rival_rows
    fixed = _START_SECONDS + sealed * to_score + rival_rows * to_rival
    # Scoring may take much of a short time, but must not leave none to train in.
    left = max(seconds - fixed, seconds / 4)
    config, training, used = (_reinforcement if is_rewarded else _imitation)(
        rows, len(shown), sizes, pace, left, settings
    )
    return Recipe({"student": "small", **config}, fixed + training, used, rival_rows)


def _imitation(
    rows: Rows, count: int, sizes: _Sizes, pace: Pace, seconds: float, settings: Settings
) -> _Plan:
    limits = settings.tune
    only_classifies = bool(rows.labels) and not rows.tools
    plan = limits.labels if only_classifies else limits.answers
    tokens = sizes.own + sizes.shared / _LEAST_BATCH
    # The regressions read a row about three times, and may take half of the time.
    to_fit = 3 * pace.training(tokens, 0, 0)
    to_train = pace.training(tokens, sizes.learnt, plan.layers)
    to_train += pace.step(plan.layers) / limits.batch_size
    fitted = min(count, seconds / 2 / to_fit, (limits.fit_tokens or math.inf) / tokens)
    fitted = int(fitted) if rows.labels and limits.fit_tokens != 0 else 0
    grpo_steps = limits.grpo_steps if rows.tools else 0
    grpo = grpo_steps * _GRPO["batch_size"] * (to_train + pace.sampling(0, sizes.own))
    # Confidence is calibrated on rows that the steps have not learnt by heart.
    unseen = fitted // 8 if fitted // 8 >= _LEAST_UNSEEN else 0
    epochs = plan.epochs or (_label_epochs(rows, count, unseen) if rows.labels else _EPOCHS)
    examples = (seconds - fitted * to_fit - grpo) / to_train
    examples = min(examples, epochs * count, (plan.max_tokens or math.inf) / tokens)
    size = min(limits.batch_size, max(_LEAST_BATCH, int(examples / _ENOUGH_STEPS)))
    size = limits.batch_size if rows.labels else size
    steps, may_overfit = max(_MIN_STEPS, math.ceil(examples / size)), examples > _FEW_EPOCHS * count
    first: dict[str, Any] = {
        "steps": steps,
        "batch_size": size,
        "optim": {"lr": plan.lr},
        "scheduler": {"type": "linear", "warmup_steps": min(steps // 10, 20)},
    }
    if fitted > 1:
        is_pooled = limits.pooled and only_classifies
        first["label_fit"] = {"rows": fitted, "pooled": is_pooled, "unseen": unseen * may_overfit}
    elif may_overfit and (held := round(_HELD_SHARE * count)) >= _HELD_ROWS.start:
        first["held_out"] = min(held, _HELD_ROWS.stop)
        first["scheduler"]["type"] = "constant"
    if may_overfit and rows.scorer in ("json", "calls") and not rows.tools:
        first["swaps"] = limits.swaps
    config = {
        "steps": grpo_steps,
        **_GRPO,
        "optim": {"lr": limits.grpo_lr},
        "lora": {"rank": limits.rank, "layers": plan.layers},
        "supervised": first,
    }
    seen = steps * size
    return config, seen * to_train + fitted * to_fit + grpo, min(count, max(seen, fitted))


def _label_epochs(rows: Rows, count: int, unseen: int) -> int:
    wanted = _EXAMPLES_A_LABEL * len(rows.labels or ()) // count if unseen else 0
    return min(_LABEL_EPOCHS, max(_FEW_EPOCHS, wanted))


def _reinforcement(
    rows: Rows, count: int, sizes: _Sizes, pace: Pace, seconds: float, settings: Settings
) -> _Plan:
    plan = settings.tune.reward
    read, written = plan.groups * sizes.own, plan.groups * plan.group_size * sizes.reply
    a_step = pace.sampling(read, written) + pace.training(read + written, written, plan.layers)
    a_step += pace.step(plan.layers)
    steps = max(1, min(plan.steps, int(seconds / a_step)))
    config = {
        "steps": steps,
        "batch_size": plan.groups * plan.group_size,
        "group_size": plan.group_size,
        "updates": 1,
        "optim": {"lr": plan.lr},
        "scheduler": {"type": "linear", "min_lr": plan.lr / 4},
        "lora": {"rank": settings.tune.rank, "layers": plan.layers},
    }
    return config, steps * a_step, min(count, steps * plan.groups)


def _sizes(rows: Rows, form: PromptFormat, shown: Sequence[Problem], student: str) -> _Sizes:
    # A prompt was cut to fit, but the results of its calls were not.
    sample = shown if rows.tools and any(p.solution for p in shown) else shown[:_MEASURED_ROWS]
    traces = [_trace(rows, form, problem) for problem in sample]
    if (longest := max(len(t.tokens) for t in traces)) > (context := check_student(student)):
        raise UserError(
            f"{student} holds {context:,} tokens, and a row with its calls has {longest:,}; "
            "lower tune.calls.result_characters, or use a --student with a longer context"
        )
    shared = shared_length([form.opening("a"), *(trace.tokens for trace in traces)])
    openings = (form.opening(p.prompt, p.conversation) for p in sample[:_MEASURED_ROWS])
    traces = traces[:_MEASURED_ROWS]
    whole = fmean(len(trace.tokens) for trace in traces)
    learnt = fmean(len(set(trace.sampled)) for trace in traces)
    return _Sizes(shared, whole - shared, learnt, whole - fmean(map(len, openings)))


def _trace(rows: Rows, form: PromptFormat, problem: Problem) -> Trace:
    """A row with its answer, or else with a reply of the greatest length."""
    if not (rows.replies and rows.replies.reward):
        return form.trace(problem, rows_family(rows).solve(problem))
    trace = Trace([*form.opening(problem.prompt, problem.conversation)])
    trace.write([0] * form.max_turn_tokens)
    return trace
