"""What the page shows of one run, by the run's kind. Weights & Biases gets the same numbers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nestrl.agent_env.reward import reward_range
from nestrl.scoring.intervals import SCORE_RANGE, UNBOUNDED, Strata, interval, mean, score_interval
from nestrl.store.home import read_manifest
from nestrl.store.profiles import flattened
from nestrl.tasks import scorers
from nestrl.tuning.errors import fields_of
from nestrl.types.results import EpisodeResult, Evaluation, Interval, Noise, Step
from nestrl.types.tuning import ScoredRow, TuneResult
from nestrl.viewer.episodes import Played, cut
from nestrl.viewer.reading import Warnings

View = dict[str, Any]

RUN_FILES = ("manifest.json", "steps.jsonl", "result.json", "tune.json", "predictions.jsonl")
"""The files that a view is made from, beside its episodes."""

_PASSWORD = re.compile(r"(?<=://)[^/@\s]+@")
_CHECKPOINT = re.compile(r"(.+)(?:@|/checkpoints/step_)(\d{1,9})/?")
Metrics = dict[str, float | None]

_PENALISED = ("no_submission", "over_budget")


def run_view(folder: Path, episodes: Mapping[str, Played]) -> View:
    """What the page shows of a run. `episodes` are keyed by their names on the page."""
    warnings = Warnings()
    manifest = warnings.attempt(lambda: read_manifest(folder)) or {}
    kind, settings = _kind(folder, manifest), manifest.get("settings")
    settings = dict(flattened(settings)) if isinstance(settings, dict) else {}
    if kind == "train":
        settings["started_from"] = manifest.get("started_from")
    rows = [{"id": name, **episode.row} for name, episode in episodes.items()]
    agent = settings.get("agent.model") if kind == "train" else manifest.get("agent")
    view: View = {
        "kind": kind,
        "agent": str(agent or ""),
        "settings": {key: _PASSWORD.sub("", str(value)) for key, value in settings.items()},
        "episodes": rows,
    }
    played = list(episodes.values())
    if kind == "train":
        view |= _training(folder, manifest, played, rows, warnings)
    elif kind == "tune":
        view |= _tune(folder, warnings)
    elif kind != "episode":
        view |= _evaluation(folder, kind, manifest, played, warnings)
    warnings += (warning for episode in played for warning in episode.detail["warnings"])
    return view | {"warnings": list(dict.fromkeys(warnings))}


def checkpoint_of(agent: str) -> tuple[str, int | None]:
    """The run and step that an evaluation's agent names. A bare run's step was not recorded."""
    found = _CHECKPOINT.fullmatch(agent)
    return (Path(found[1]).name, int(found[2])) if found else (Path(agent).name, None)


def _kind(folder: Path, manifest: Mapping[str, Any]) -> str:
    """The run's kind. Its files tell, if the manifest is lost or not yet written."""
    if (folder / "tune.json").exists() or (folder / "task").is_dir():
        return "tune"
    if manifest.get("kind") in ("train", "evaluation", "noise", "episode"):
        return str(manifest["kind"])
    if (folder / "steps.jsonl").exists():
        return "train"
    return "evaluation" if (folder / "episodes").is_dir() else "episode"


def _training(
    folder: Path, manifest: View, played: Sequence[Played], rows: Sequence[View], warnings: Warnings
) -> View:
    steps = warnings.lines(folder / "steps.jsonl", Step)
    step_of = {group: step.step for step in steps for group in step.groups}
    by_step: dict[int | None, list[Played]] = defaultdict(list)
    for episode, row in zip(played, rows, strict=True):
        row["group"] = group = episode.folder.parent.name
        row["step"] = step_of.get(group)
        by_step[row["step"]].append(episode)
    families: dict[str, list[View]] = defaultdict(list)
    for step in steps:
        for family, metrics in family_metrics(by_step[step.step]).items():
            families[family].append({"step": step.step, **metrics})
    tasks = listed if isinstance(listed := manifest.get("tasks"), list) else []
    return {
        # A family that no step has drawn yet is still not held out.
        "trained_on": sorted({str(task.get("family")) for task in tasks if isinstance(task, dict)}),
        "steps": [step_metrics(step, by_step[step.step]) for step in steps],
        "families": sorted(families.items()),
    }


def _evaluation(
    folder: Path, kind: str, manifest: View, played: Sequence[Played], warnings: Warnings
) -> View:
    split = "sealed" if manifest.get("split") == "sealed" else "hidden"
    result = warnings.record(folder / "result.json", Noise if kind == "noise" else Evaluation)
    shown = result.model_dump(mode="json", exclude={"run_dir"}) if result else None
    if shown and is_whole(played, shown.get("episodes") or len(shown.get("rewards", ()))):
        shown |= (own := means(played, split))
        shown |= {f"{n}_ci": (own[f"{n}_low"], own[f"{n}_high"]) for n in ("reward", "post")}
    return {"result": shown, "split": split, "families": [*family_metrics(played, split).items()]}


def _tune(folder: Path, warnings: Warnings) -> View:
    result = warnings.record(folder / "tune.json", TuneResult)
    rows = warnings.lines(folder / "predictions.jsonl", ScoredRow)
    scorer = result.scorer if result else ""
    is_json = all(scorers.as_object(row.expected) is not None for row in rows)
    # Under a reward, what is stored as expected is only the row's other columns.
    is_rewarded = bool(result and result.post is not None and result.majority is None)
    has_fields = not is_rewarded and (is_json or scorer in ("calls", "tags"))
    return {
        "result": result and result.model_dump(mode="json", exclude={"run_dir", "worst"}),
        "rivals": list(result.rivals().items()) if result else [],
        "is_rewarded": is_rewarded,
        "predictions": [
            row.model_dump(exclude={"format", "calls"})
            | {"prompt": cut(row.prompt), **(_fields(row, scorer) if has_fields else {})}
            for row in rows
        ],
    }


def _fields(row: ScoredRow, scorer: str) -> View:
    is_read = scorer in ("calls", "tags") or scorers.as_object(row.answer or "") is not None
    return {"fields": [field._asdict() for field in fields_of(row, scorer)], "is_object": is_read}


def step_metrics(step: Step, episodes: Sequence[Played]) -> Metrics:
    """A step's line, with what its episodes add. If one of them is lost, the line stands alone."""
    metrics = step.model_dump(exclude={"format", "groups"}) | {"groups": len(step.groups)}
    results = _counted(episodes)
    if not (results and is_whole(episodes, step.episodes)):
        return metrics
    for name in ("validation", "quality", "speed"):
        metrics |= _with_interval(name, [getattr(result, name) for result in results])
    valid = [float(result.outcome in ("trained", "job_failed")) for result in results]
    metrics["valid_low"], metrics["valid_high"] = score_interval(valid)
    edits = [e.row["keys"] for e in episodes if e.row["keys"] is not None]
    added = {
        "penalty": mean(r.reward if r.outcome in _PENALISED else 0.0 for r in results),
        "changed_config": mean(bool({*keys} - {"student"}) for keys in edits),
        "tokens": sum(r.prompt_tokens + r.completion_tokens for r in results),
    }
    return metrics | added | means(episodes)


def is_whole(episodes: Iterable[Played], count: int) -> bool:
    return sum(episode.result is not None for episode in episodes) == count


def means(episodes: Sequence[Played], split: str | None = None) -> Metrics:
    """Mean reward and scores. An evaluation gives its `split`, and its tasks weigh the same.

    They replace stored means, as those of an older run left out the episodes that failed.
    """
    results = _counted(episodes)
    scores = [(split == "sealed" and result.sealed) or result for result in results]
    tasks = [hash(result.task) for result in results] if split else None
    ranges = (reward_range(e.manifest.settings.reward) for e in episodes if e.manifest)
    return {
        **_with_interval("reward", [r.reward for r in results], next(ranges, UNBOUNDED), tasks),
        **_with_interval("post", [score.post_or_untrained for score in scores], strata=tasks),
        "best_pre": mean((score.best_pre for score in scores), tasks),
    }


def family_metrics(episodes: Iterable[Played], split: str | None = None) -> dict[str, Metrics]:
    families: dict[str, list[Played]] = defaultdict(list)
    for episode in episodes:
        if episode.manifest:
            families[episode.manifest.task.family].append(episode)
    return {
        family: {"episodes": len(_counted(own)), **means(own, split)}
        for family, own in sorted(families.items())
    }


def _counted(episodes: Iterable[Played]) -> list[EpisodeResult]:
    return [e.result for e in episodes if e.result and e.result.validation is not None]


def _with_interval(
    name: str, values: Sequence[float | None], within: Interval = SCORE_RANGE, strata: Strata = None
) -> Metrics:
    low, high = interval(values, within, strata) or (None, None)
    return {name: mean(values, strata), f"{name}_low": low, f"{name}_high": high}
