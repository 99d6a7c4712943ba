"""Results as lines for a person."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from nestrl.types.results import (
    Comparison,
    EpisodeResult,
    Evaluation,
    ExperimentRecord,
    Interval,
    Lead,
    Noise,
    Replay,
    Spend,
    Step,
    TrainResult,
)
from nestrl.types.settings import RewardSettings
from nestrl.types.strict import one_line, printable
from nestrl.types.task import Task
from nestrl.types.tuning import FieldErrors, TuneResult

Row = Sequence[object]
_BARS = "▁▂▃▄▅▆▇█"
_SHOWN_LABELS = 10
_SHOWN_ERRORS = 5
_CELL_WIDTH = 32
_PARTIAL = ("json", "tags", "calls")


def step_line(step: Step) -> str:
    idle = "" if step.idle_reward is None else f" (idle {step.idle_reward:.2f})"
    line = (
        f"step {step.step:>3}  reward {_number(step.reward)}{idle}  "
        f"student {_number(step.best_pre)} -> {_number(step.post)}  "
        f"valid {_number(step.valid)}  staleness {step.staleness}"
    )
    line += f"  {step.faults} faults left out" if step.faults else ""
    return line + ("" if step.groups_with_signal else "  nothing learnt: all rewards were equal")


def describe_episode(episode: EpisodeResult, weights: RewardSettings) -> str:
    rows: list[Row] = [
        ("task", episode.task),
        ("outcome", episode.outcome),
        ("cause", episode.cause),
    ]
    rows += [("note", note) for note in episode.notes]
    rows += [(f"experiment {one.name}", _experiment(one)) for one in episode.experiments]
    if episode.student:
        gain = f"{_number(episode.pre)} -> {_number(episode.post)}"
        best = f"best untrained {_number(episode.best_pre)}"
        rows.append(("student", f"{episode.student}, hidden score {gain} ({best})"))
    if rewards := [point.reward for point in episode.curve if point.reward is not None]:
        span = f"{rewards[0]:.2f} -> {rewards[-1]:.2f}"
        rows.append(("training", f"{_sparkline(rewards)}  rubric {span}"))
    rows.append(("reward", _number(episode.reward, 3)))
    if episode.outcome in ("trained", "job_failed", "never_valid") and not weights.function:
        for term in ("validation", "quality", "speed"):
            weight, value = getattr(weights, term), getattr(episode, term)
            rows.append((f"  {term}", f"{weight * value:.3f} = {weight:.2f} x {value:.3f}"))
    rows += [
        ("attempts", episode.attempts),
        ("tokens", f"{episode.prompt_tokens:,} read, {episode.completion_tokens:,} written"),
        ("cost", _dollars(episode.cost_usd)),
        ("folder", episode.run_dir),
    ]
    return table(rows)


def _experiment(one: ExperimentRecord) -> str:
    origin = f"from {one.parent}" if one.parent else one.student
    ending = one.cause or f"{len(one.curve)} steps, dev {_number(one.dev)}"
    return f"{origin}, {one.charged:.0%} of the allowance, {ending}{', submitted' * one.submitted}"


def describe_replay(result: Replay, weights: RewardSettings) -> str:
    verdict = f"The same as {result.original}."
    if result.differences:
        verdict = "\n  ".join([f"Not the same as {result.original}:", *result.differences])
        verdict += "\nScores repeat with the same salt, settings, release and machine."
    return f"{describe_episode(result, weights)}\n\n{printable(verdict)}"


def describe_noise(result: Noise) -> str:
    rows = [
        ("rewards", " ".join(map(_number, result.rewards))),
        *((f"{count} failed", cause) for cause, count in Counter(result.failures).items()),
        ("reward", _with_interval(result.reward, result.reward_ci)),
        ("hidden score", _with_interval(result.post, result.post_ci)),
        ("folder", result.run_dir),
    ]
    return (
        f"{table(rows)}\n\nBetween two such jobs, each run once, a difference in reward is real "
        f"(95%) above {result.reward_gap:.3f}.\n"
        "For means over n seeds, divide that by the root of n."
    )


def describe_training(result: TrainResult) -> str:
    rows: list[Row] = [("steps", len(result.steps)), ("stopped", result.stopped)]
    if result.steps:
        first, last = result.steps[0], result.steps[-1]
        rows += [
            ("reward", f"{_number(first.reward)} -> {_number(last.reward)} (first and last step)"),
            ("student", f"{_number(first.post)} -> {_number(last.post)}"),
            ("curve", result.run_dir / "curve.png"),
        ]
    return table([*rows, ("agent", result.checkpoint)])


def describe_evaluation(result: Evaluation) -> str:
    rows = {
        "episodes": f"{result.episodes} ({result.faults} faults left out)",
        "stopped": result.stopped,
        "not scored": ", ".join(result.unscored_tasks) or None,
        "reward": _with_interval(result.reward, result.reward_ci),
        "idle reward": _number(result.idle_reward, 3),
        f"{result.split} score": _with_interval(result.post, result.post_ci),
        "best untrained": _number(result.best_pre, 3),
        "valid": _number(result.valid),
        "changed code": _number(result.changed_code),
        "cost": _dollars(result.cost_usd),
        "suite": result.suite and f"{result.suite}, fingerprint {result.fingerprint}",
        "folder": result.run_dir,
    }
    return table(rows.items())


def describe_comparison(result: Comparison) -> str:
    def lead(one: Lead | None) -> str:
        return f"{one.mean:+.3f} ({one.ci[0]:+.3f} to {one.ci[1]:+.3f})" if one else ""

    rows: list[Row] = [("run", "score", "lead in score (95%)", "in reward", "pairs", "")]
    rows.append((result.reference, _number(result.post, 3), "", "", "", ""))
    for one in result.differences:
        verdict = ("better" if one.post.mean > 0 else "worse") if one.post.is_clear else "not clear"
        leads = lead(one.post), lead(one.reward)
        rows.append((one.run, _number(one.score, 3), *leads, one.pairs, verdict))
    notes = [("note", note) for note in result.notes]
    return f"{table(rows)}\n\n{table([*notes, ('picture', result.picture)])}"


def describe_tune(result: TuneResult) -> str:
    parts = [_tune_facts(result)]
    if result.post is not None:
        parts += [_tune_scores(result), result.verdict or "", *_tune_errors(result)]
    return printable("\n\n".join(filter(None, parts)))


def _tune_facts(result: TuneResult) -> str:
    splits = ", ".join(f"{count} {name}" for name, count in result.splits.items())
    labels = result.labels
    lines = [
        ("rows", f"{result.rows} ({splits})"),
        ("input", ", ".join(result.inputs)),
        ("answer", f"{result.label}, scorer {result.scorer}"),
        ("labels", labels and f"{len(labels)}: {one_line(', '.join(labels), 200)}"),
        *(("note", note) for note in result.notes),
        ("student", result.student),
        ("time", not result.outcome and f"up to {result.planned_minutes} minutes on idle cores"),
        ("outcome", result.outcome),
        ("cause", result.cause),
        ("cost", result.cost_usd and _dollars(result.cost_usd)),
        ("folder", result.run_dir),
    ]
    return table([(name, str(value)) for name, value in lines if value])


def _tune_scores(result: TuneResult) -> str:
    lines = [
        (f"on {result.splits['sealed']} sealed rows", "score"),
        ("the tuned student", _with_interval(result.post, result.post_ci)),
    ]
    if result.whole is not None and (result.whole != result.post or result.scorer in _PARTIAL):
        lines.append(("  rows wholly right", _with_interval(result.whole, result.whole_ci)))
    if result.f1 is not None:
        lines.append(("  F1", f"{result.f1:.3f}, against TF-IDF's {result.tfidf_f1:.3f}"))
    return table(lines + [(name, f"{score:.3f}") for name, score in result.rivals().items()])


def _tune_errors(result: TuneResult) -> list[str]:
    """The tables of the labels or fields with most errors, and of the worst rows."""
    labels: list[Row] = [("label", "errors", "most often taken for")]
    for one in result.errors_by_label[:_SHOWN_LABELS]:
        if one.errors:
            taken_for = one_line(next(iter(one.taken_for)), _CELL_WIDTH)
            label = one_line(one.label, _CELL_WIDTH)
            labels.append((label, f"{one.errors} of {one.rows}", taken_for))
    worst: list[Row] = [("expected", "given", "the worst errors; all are in errors.csv")]
    for row in result.worst[:_SHOWN_ERRORS]:
        sure = f" ({row.confidence:.2f})" if row.confidence else ""
        given = one_line(row.answer or "no answer", _CELL_WIDTH) + sure
        worst.append((one_line(row.expected, _CELL_WIDTH), given, one_line(row.prompt, 70)))
    fields = [
        _field_errors("tag" if result.scorer == "tags" else "field", result.errors_by_field),
        _field_errors("function", result.errors_by_function),
        _field_errors("argument", result.errors_by_argument),
    ]
    return [table(lines) for lines in (labels, *fields, worst) if len(lines) > 1]


def _field_errors(kind: str, fields: Sequence[FieldErrors]) -> list[Row]:
    rows: list[Row] = [(kind, "errors", "missing", "extra")]
    return rows + [
        (one_line(one.name, 2 * _CELL_WIDTH), f"{one.errors} of {one.rows}", one.missing, one.extra)
        for one in fields[:_SHOWN_LABELS]
        if one.errors
    ]


def describe_tasks(tasks: Sequence[Task], hold_out: set[str]) -> str:
    rows: list[Row] = [("task", "level", "students", "steps", "allowance", "")]
    for task in tasks:
        limits = task.constraints
        about = task.description if task.name == task.family else ""
        about += " Held out." if about and task.family in hold_out else ""
        students, allowance = " ".join(limits.students), f"{limits.allowance:.2g}"
        rows.append((task.name, task.level, students, limits.max_steps, allowance, about))
    return table(rows)


def describe_spends(found: Sequence[Spend]) -> str:
    def row(run: str, kind: str, parts: Sequence[Spend]) -> tuple[str, ...]:
        unpriced = sum(part.unpriced for part in parts)
        more = f"lines of unknown cost: {unpriced}" if unpriced else ""
        return run, kind, f"${sum(part.usd for part in parts):.4f}", more

    rows = [row(spend.run, spend.kind, [spend]) for spend in found]
    return table([("run", "kind", "cost", ""), *rows, row("total", "", found)])


def table(rows: Iterable[Row]) -> str:
    """Aligned columns, without rows that hold None. No line wraps, so a path can be copied."""
    grid = Table.grid(padding=(0, 2))
    for row in rows:
        if None not in row:
            grid.add_row(*(Text(printable(str(cell))) for cell in row))
    lines = Console(width=sys.maxsize).render_lines(grid, pad=False)
    return "\n".join("".join(part.text for part in line).rstrip() for line in lines)


def _number(value: float | None, digits: int = 2) -> str:
    return "none" if value is None else f"{value:.{digits}f}"


def _with_interval(value: float | None, interval: Interval | None) -> str:
    span = f" (95%: {interval[0]:.3f} to {interval[1]:.3f})" if interval else ""
    return _number(value, 3) + span


def _dollars(usd: float | None) -> str:
    return "unknown" if usd is None else f"${usd:.4f}"


def _sparkline(values: list[float]) -> str:
    """The bars span at least a tenth of the values' size, and of 1, so that a ripple stays flat."""
    low, high = min(values), max(values)
    span = max(high - low, 0.1 * max(1.0, abs(low), abs(high)))
    return "".join(_BARS[round((value - low) / span * (len(_BARS) - 1))] for value in values)
