"""`nestrl compare`: evaluations against the first of them, episode by episode."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Literal

from nestrl.scoring.intervals import bootstrap_interval
from nestrl.store.files import write_bytes
from nestrl.store.formats import read_record
from nestrl.store.home import Home, read_manifest
from nestrl.store.runs import find_run
from nestrl.types.errors import UserError
from nestrl.types.results import Comparison, Difference, Evaluation, Lead

_NOTED = {
    "version": "versions of nestrl",
    "precision": "precisions",
    "seed": "job seeds",
    "scaffold": "scaffolds",
}


def compare(
    *runs: str | Path, out: str | Path | None = None, home: str | Path = "runs"
) -> Comparison:
    """Each run's lead over the first. A run is an evaluation's name, folder or `result.json`."""
    if len(runs) < 2:
        raise UserError("compare: give two evaluations or more, with the one to beat first")
    every = [_read(run, home) for run in runs]
    default = f"compare-{'-'.join(name for name, _ in every):.100}.png"
    if len(dict(every)) < len(every):
        every = [(str(run), evaluation) for run, (_, evaluation) in zip(runs, every, strict=True)]
    (name, first), *others = every
    for other_name, other in others:
        _require_comparable(name, first, other_name, other)
    picture = Path(out).expanduser() if out else Home(home).root / default
    if picture.suffix.lower() != ".png" or (out and picture.exists()):
        raise UserError(f"--out {picture}: name a new file that ends in .png")
    result = Comparison(
        reference=name,
        post=first.post,
        differences=tuple(_difference(first, *other) for other in others),
        notes=tuple(_notes([evaluation for _, evaluation in every])),
        picture=picture,
    )
    _draw(result, [_by_task(first, other, "posts") for _, other in others])
    return result


def _read(run: str | Path, home: str | Path) -> tuple[str, Evaluation]:
    path = Path(run).expanduser()
    if not path.is_file():
        folder = find_run(home, run, "evaluation", _is_run)
        if read_manifest(folder).get("kind", "evaluation") != "evaluation":
            raise UserError(f"{folder} is not an evaluation; give a run of `nestrl evaluate`")
        if not (path := folder / "result.json").is_file():
            raise UserError(f"{folder}: no result.json; give an evaluation that has ended")
    evaluation = read_record(path, Evaluation, "give the result.json of `nestrl evaluate`")
    if evaluation.fingerprint is None or not evaluation.by_task:
        raise UserError(f"{path}: it has no scores by task; run `nestrl evaluate` again")
    return (path.resolve().parent.name if path.name == "result.json" else path.stem), evaluation


def _is_run(folder: Path) -> bool:
    """A scaffold or a package may have the name of the evaluation that measured it."""
    return bool(read_manifest(folder)) or (folder / "result.json").is_file()


def _require_comparable(name: str, first: Evaluation, other_name: str, other: Evaluation) -> None:
    if [row.task for row in other.by_task] != [row.task for row in first.by_task]:
        cause = "they played other tasks, or in another order"
    elif other.split != first.split:
        cause = f"one was scored on the {first.split} split, and one on the {other.split}"
    elif other.fingerprint == first.fingerprint:
        return
    else:
        cause = "their problems, limits or students differ, as the splits of two homes do"
    raise UserError(
        f"{name} and {other_name} do not compare: {cause}; "
        "evaluate both with --suite, or on the same tasks in one home"
    )


def _difference(first: Evaluation, name: str, other: Evaluation) -> Difference:
    posts = _by_task(first, other, "posts")
    if (post := _lead(posts)) is None:
        raise UserError(f"{name}: under two of its episodes pair up; evaluate both on more")
    is_paid_alike = first.reward_formula == other.reward_formula
    return Difference(
        run=name,
        agent=other.agent,
        tasks=len(posts),
        pairs=sum(map(len, posts)),
        score=other.post,
        post=post,
        reward=_lead(_by_task(first, other, "rewards")) if is_paid_alike else None,
    )


def _by_task(
    first: Evaluation, other: Evaluation, figure: Literal["posts", "rewards"]
) -> list[list[float]]:
    """The paired differences on each task. A pair that lacks a side is left out."""
    found = []
    for theirs, ours in zip(first.by_task, other.by_task, strict=True):
        pairs = zip(getattr(theirs, figure), getattr(ours, figure), strict=False)
        found.append([b - a for a, b in pairs if a is not None and b is not None])
    return list(filter(None, found))


def _lead(by_task: Sequence[Sequence[float]]) -> Lead | None:
    """Tasks are resampled, since a task's episodes are alike. A lone task has only its episodes."""
    units = by_task[0] if len(by_task) == 1 else list(map(fmean, by_task))
    if len(units) < 2:
        return None
    low, high = bootstrap_interval(units)
    return Lead(mean=fmean(units), ci=(low, high), is_clear=low > 0 or high < 0)


def _notes(every: Sequence[Evaluation]) -> Iterator[str]:
    for field, what in _NOTED.items():
        if len(values := dict.fromkeys(str(getattr(one, field)) for one in every)) > 1:
            yield f"they have different {what}: {', '.join(values)}"
    if len({one.reward_formula for one in every}) > 1:
        yield "rewards that were paid by different formulas are not compared"
    rows = every[0].by_task
    count, unit = (len(rows), "tasks") if rows[1:] else (rows[0].episodes, "episodes")
    if count < 10:
        yield f"an interval over only {count} {unit} is too narrow; use more"


def _draw(result: Comparison, differences: Sequence[Sequence[Sequence[float]]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 1.6 + 0.7 * len(differences)), layout="constrained")
    axes = figure.subplots()
    for at, (row, by_task) in enumerate(zip(result.differences, differences, strict=True)):
        spread = [at + 0.5 * (n / len(by_task) - 0.5) for n in range(len(by_task))]
        axes.scatter(list(map(fmean, by_task)), spread, s=10, color="grey", alpha=0.5, lw=0)
        axes.plot(row.post.ci, [at, at], color="C0", linewidth=3)
        axes.plot(row.post.mean, at, "o", color="C0", markersize=9)
    axes.axvline(0, color="black", linewidth=0.8)
    names = [row.run for row in result.differences]
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_title(f"The students' score, less that of {result.reference}", parse_math=False)
    axes.set_xlabel("each task, and their mean with its 95% interval")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture := io.BytesIO(), format="png", dpi=110)
    write_bytes(result.picture, picture.getvalue())
