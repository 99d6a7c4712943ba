"""The check of an export: it is loaded as its users will load it, and scored beside the run."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from statistics import fmean
from typing import Any

import torch
from peft import PeftModel

from nestrl.agent_env.instructions import opening
from nestrl.engine.lora import Adapter
from nestrl.engine.plain import PlainModel
from nestrl.engine.processor import uses_gpu
from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.scoring import evaluator
from nestrl.scoring.intervals import score_interval
from nestrl.serving import llama_cpp
from nestrl.serving.source import Source, load_weights, salt_of
from nestrl.store.exports import GGUF, Weights
from nestrl.store.formats import as_record, read_stored_lines
from nestrl.store.models import model_folder
from nestrl.tasks.families import family_of
from nestrl.tasks.rewarded_rows import JUDGE
from nestrl.tasks.splits import split_problems
from nestrl.types.errors import Fault
from nestrl.types.records import Progress, Sampler, Sampling
from nestrl.types.task import Task
from nestrl.types.tuning import ScoredRow

_ROWS_AT_ONCE = 16
_AGENT_TASKS = 3
_FIRST_TURN_TOKENS = 32
Scored = list[tuple[Any, float]]
"""An answer and its score, for each row."""


def plain_model(weights: Weights, device: str) -> PlainModel:
    """The weights as transformers and PEFT load them, in 32 bits as the model card does."""
    like = torch.empty(0, device="cuda" if uses_gpu(device) else "cpu")
    model = PlainModel(model_folder(weights.model), like)
    if weights.adapter:
        # PEFT only warns of a tensor that fits no layer.
        Adapter.load(weights.adapter, model.shapes, model.device)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            model.network = PeftModel.from_pretrained(model.network, str(weights.adapter)).eval()
    return model


def check_export(
    source: Source,
    tasks: Sequence[Task],
    form: PromptFormat,
    exported: Weights,
    most: int | None,
    device: str,
    progress: Progress,
) -> dict[str, Any]:
    """The scores of `Exported`, on `most` sealed rows or tasks. It fails if any answer differs."""
    weights, task, plain = source.weights, tasks[0], plain_model(exported, device)
    if not weights.is_student:
        tasks = tasks[: most or _AGENT_TASKS]
        before = _first_turns(load_weights(weights, device)(), tasks, form)
        return _compared(before, _first_turns(plain.sampler(None, 0), tasks, form))
    assert source.run is not None
    # Away from its home, an episode gets fresh problems.
    problems = split_problems(task, "sealed", salt_of(source.run) or "export")[:most]

    def answers(new_sampler: Callable[[], Sampler], model: str, label: str) -> Scored:
        made: Scored = []
        for start in range(0, len(problems), _ROWS_AT_ONCE):
            some = problems[start : start + _ROWS_AT_ONCE]
            predictions = evaluator.predict(new_sampler, model, task, some, form)
            made += [(prediction.answer, prediction.score) for prediction in predictions]
            progress.update(label, len(made), len(problems))
        return made

    def llama_cpp_check(scored: Scored) -> dict[str, int]:
        if not ((file := exported.folder / GGUF).is_file() and llama_cpp.is_installed()):
            return {}
        pairs = zip(llama_cpp.answers(file, form, problems, progress), scored, strict=True)
        same = sum(llama_cpp.is_same(theirs, ours) for theirs, (ours, _) in pairs)
        return {"llama_cpp_same_answers": same}

    path, cure = source.run / "predictions.jsonl", "delete it"
    saved = [as_record(row, path, ScoredRow, cure) for row in read_stored_lines(path, cure)[:most]]
    before = [(row.answer, row.score) for row in saved]
    # A judge is gone by now, and the same answers would only be paid for again.
    is_judged = bool(task.rows and task.rows.scorer == JUDGE)
    if task.rows and is_judged:
        replies = task.rows.replies and task.rows.replies.model_copy(update={"reward": None})
        rows = task.rows.model_copy(update={"scorer": "exact", "replies": replies})
        task = task.model_copy(update={"rows": rows})
    with closing(family_of(task)):
        # Answers that were saved in bf16 may differ from any in 32 bits, where two nearly tie.
        if len(before) != len(problems) or source.was_bf16:
            before = answers(
                load_weights(weights, device, "fp32"), weights.model, "scoring the run"
            )
        after = answers(lambda: plain.sampler(None, 0), exported.model, "scoring the export")
    scores = _compared(before, after)
    if is_judged:
        return scores | {"score": None, "reloaded_score": None} | llama_cpp_check(before)
    return scores | {"reloaded_ci": score_interval([s for _, s in after])} | llama_cpp_check(before)


def _first_turns(sampler: Sampler, tasks: Sequence[Task], form: PromptFormat) -> Scored:
    """An agent's greedy first turns, scored by probability per token. A reward takes episodes."""
    prefixes = [form.opening(opening(task)[-1].content) for task in tasks]
    how = Sampling(0, min(form.max_turn_tokens, _FIRST_TURN_TOKENS), form.syntax.stop)
    return [(turn.tokens, math.exp(fmean(turn.logprobs))) for turn in sampler.sample(prefixes, how)]


def _compared(before: Scored, after: Scored) -> dict[str, Any]:
    if changed := sum(a != b for (a, _), (b, _) in zip(before, after, strict=True)):
        raise Fault(
            f"nothing was exported, as {changed} of {len(after)} answers differ from the run's; "
            "restore the model, adapter and tools that were scored, or skip the check with --rows 0"
        )
    return {
        "rows": len(after),
        "same_answers": len(after),
        "score": fmean(score for _, score in before),
        "reloaded_score": fmean(score for _, score in after),
    }
