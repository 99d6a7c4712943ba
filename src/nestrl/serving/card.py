"""An export's model card. It has figures and names, and never a row."""

import html
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nestrl.agent_env.instructions import load_template
from nestrl.outer.checkpoints import read_steps
from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.scoring.intervals import SCORE_RANGE, interval, mean, score_interval
from nestrl.serving.folder import hub_name, hub_revision
from nestrl.serving.predictor import line_parts
from nestrl.serving.source import RESTORE, Source
from nestrl.store.documents import read_document
from nestrl.store.exports import ADAPTER_CONFIG, OWN_BASE, has_tinkers_layout, vllm_rank
from nestrl.store.formats import read_record
from nestrl.store.models import model_config, model_folder
from nestrl.store.runs import TINKER_STATE
from nestrl.tasks.module_family import standalone
from nestrl.tuning.data.cutting import fitted
from nestrl.types.results import EpisodeResult, Interval
from nestrl.types.settings import Settings
from nestrl.types.strict import Record, printable
from nestrl.types.task import Task
from nestrl.types.tuning import TuneResult

_TEMPLATE = Path(__file__).parent / "templates" / "card.md.j2"
Figure = tuple[str, float, Interval | None]


def model_card(
    record: Mapping[str, Any],
    source: Source,
    tasks: Sequence[Task],
    form: PromptFormat,
    settings: Settings,
    folder: Path,
) -> str:
    """The text of `README.md`, for the export in `folder`. `record` is what `export.json` holds."""
    tune, is_agent = _stored(source, "tune.json", TuneResult), record["kind"] == "agent"
    if is_agent:
        measured, figures = _agent_figures(source)
    elif tune:
        count, whole = tune.splits["sealed"], None if tune.whole == tune.post else tune.whole
        scores = {"this student": tune.post, "its wholly right rows": whole, **tune.rivals()}
        measured, figures = f"{count} sealed rows", _shares(scores, count)
        if form.replies and form.replies.reward:
            figures = [
                (name, score, None if at else tune.post_ci)
                for at, (name, score, _) in enumerate(figures)
            ]
    elif result := _stored(source, "result.json", EpisodeResult):
        count = tasks[0].splits.hidden
        scores = {"this student": result.post, "the untrained student": result.pre}
        measured, figures = f"{count} hidden problems", _shares(scores, count)
    else:
        measured, figures = "", []
    is_tinkers = has_tinkers_layout(source.weights.folder)
    base = model_config(model_folder(source.weights.model, weights=False))
    adapter = {} if record["merged"] else read_document(folder / ADAPTER_CONFIG)
    rank = adapter.get("r")
    template = load_template(_TEMPLATE, text=as_text, quoted=json.dumps, figure="{:.3f}".format)
    return template.render(
        record,
        name=source.name,
        is_agent=is_agent,
        is_tinkers=is_tinkers,
        is_ours=bool(source.run)
        or not (is_tinkers or (source.weights.folder / TINKER_STATE).exists()),
        # Such an adapter has the names of the whole model, of which the other class loads a part.
        auto_class="AutoModelForImageTextToText"
        if is_tinkers and "vision_config" in base
        else "AutoModelForCausalLM",
        dtype='"auto"' if is_tinkers else "torch.float32",
        rank=rank,
        adapts_head="lm_head" in adapter.get("target_modules", ()),
        vllm_rank=rank and vllm_rank(rank),
        hub_base=hub_name(source.weights.model),
        revision=hub_revision(source.weights.model),
        own_base=OWN_BASE.removeprefix("./"),
        tasks=[task.name for task in tasks] if source.run else [],
        profile=settings.profile,
        tune=tune,
        data=form.rows,
        labels=form.rows.labels if form.rows else None,
        tools=form.tools if is_agent else form.tools[:-1],
        cutting=f"{standalone(line_parts)}\n\n{standalone(fitted)}",
        syntax=form.syntax.name,
        measured=measured,
        figures=figures,
    )


def as_text(value: object) -> str:
    """One line that Markdown shows as it is: no tag, link, emphasis, formula or end of a cell."""
    line = " ".join(printable(str(value)).split())
    marks = r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return html.escape(re.sub(marks, r"\\\g<0>", line), quote=False)


def _shares(scores: Mapping[str, float | None], count: int) -> list[Figure]:
    return [
        (name, score, score_interval([score] * count))
        for name, score in scores.items()
        if score is not None
    ]


def _stored(source: Source, name: str, model: type[Record]) -> Record | None:
    path = source.run and source.run / name
    return read_record(path, model, RESTORE) if path and path.is_file() else None


def _agent_figures(source: Source) -> tuple[str, list[Figure]]:
    """The figures of the step that made the agent. They are of training episodes, not a test."""
    steps = read_steps(source.run) if source.run else []
    results = [
        read_record(path, EpisodeResult, "delete it")
        for step in steps
        if source.run and source.name.endswith(f"@{step.step}")
        for group in step.groups
        for path in source.run.glob(f"episodes/{group}/*/result.json")
    ]
    values = {
        "reward": [result.reward for result in results],
        "trained students": [result.post_or_untrained for result in results],
        "best untrained students": [result.best_pre for result in results],
    }
    figures = [
        (name, average, interval(some) if name == "reward" else interval(some, SCORE_RANGE))
        for name, some in values.items()
        if (average := mean(some)) is not None
    ]
    return f"the {len(results)} training episodes of its last step", figures
