"""The experiment's tables, in Markdown. They come from the home's files alone.

Scores are on the sealed splits. An episode that trained no student counts at its `best_pre`.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import nestrl
from nestrl.agent_env.saved import SavedEpisode
from nestrl.outer.checkpoints import read_steps
from nestrl.scoring.intervals import interval, mean
from nestrl.store.documents import read_document
from nestrl.store.files import checksum, write_text
from nestrl.store.profiles import flattened
from nestrl.types.records import Progress
from nestrl.types.results import Step
from reproduce.curve import draw
from reproduce.plan import ABLATION, EXPLORED, FINISHED, Plan, run_name

CLEAR_DIFFERENCE = 0.15
"""The least gap between the students' hidden baselines that counts as a clear one."""
_END_STEPS = 3
_LEAD_RANGE = (-1.0, 1.0)
Rows = Iterator[list[str]]
Posts = list[float | None]


def figures(plan: Plan, progress: Progress) -> None:
    config = ", ".join(
        f"{key} = {value}" for key, value in flattened(read_document(plan.search_file))
    )
    sections = [
        _table(f"Training: the first {_END_STEPS} steps → the last", _training(plan)),
        _table(f"On {plan.unseen}", _unseen(plan)),
        f"The searched config: {config}",
        _table("Leads in post, with 95% intervals over the families", _leads(plan)),
        _table(f"On the held-out construct, {plan.with_retry}", _retry(plan)),
        _table("On real students", _real(plan)),
    ]
    root, text = plan.home.root, "\n\n".join(sections)
    write_text(root / "figures.md", f"{text}\n")
    draw(plan, root / "curve.png")
    _report(plan, progress)
    print(f"{text}\n\nSee figures.md, curve.png and report.html in {root}")


def _report(plan: Plan, progress: Progress) -> None:
    """Write the report again. One that was edited, or is an earlier release's, is set aside."""
    runs, out = [run_name(plan.seeds[0]), ABLATION], plan.home.root / "report.html"
    write = partial(nestrl.write_report, runs, out, home=plan.home.root, progress=progress)
    try:
        write()
    except nestrl.UserError:
        if not out.is_file():
            raise
        kept = out.rename(out.with_stem(f"report-{checksum(out)[:8]}"))
        progress.say(f"the earlier report is now {kept}")
        write()


def _training(plan: Plan) -> Rows:
    def chose_higher(run: Path, steps: Sequence[Step]) -> float | None:
        played = _episodes(run / "episodes" / group for step in steps for group in step.groups)
        free = (e.result for e in played if len(e.manifest.task.constraints.students) > 1)
        return mean(result.pre == result.best_pre for result in free if result.student)

    yield ["run", "minutes", "reward", "valid", "post", "chose the higher baseline"]
    for name in (*map(run_name, plan.seeds), ABLATION, EXPLORED):
        steps = read_steps(run := plan.home.run(name))
        minutes = sum(step.seconds for step in steps) / 60
        shifts = [_shift(steps, field) for field in ("reward", "valid", "post")]
        shares = " → ".join(_number(chose_higher(run, part)) for part in _ends(steps))
        yield [name, f"{minutes:.0f}", *shifts, shares]


def posts_on_unseen(plan: Plan) -> dict[str, Posts]:
    """Each agent's score on each family. `judged` is `searched`, on the higher baseline."""
    posts = {name: _posts(plan, f"{name}-on-unseen") for name in _writers(plan)}
    posts |= {name: _posts(plan, f"{name}-on-unseen") for name in ("recipe", "inferrer")}
    small, large = (_posts(plan, f"{size}-on-unseen") for size in ("small", "large"))
    posts["searched"] = small if read_document(plan.search_file)["student"] == "small" else large
    leads = _large_leads(plan)
    posts["judged"] = [
        b if lead >= 0 else a for a, b, lead in zip(small, large, leads, strict=True)
    ]
    return posts


def better_students(plan: Plan) -> dict[int, str]:
    """The student that trained better, on each family where the baselines differ clearly."""
    small, large = (_posts(plan, f"{size}-on-unseen") for size in ("small", "large"))
    return {
        at: "large" if b > a else "small"
        for at, (a, b, lead) in enumerate(zip(small, large, _large_leads(plan), strict=True))
        if abs(lead) >= CLEAR_DIFFERENCE and a is not None and b is not None and a != b
    }


def _large_leads(plan: Plan) -> list[float]:
    """By how much the large student's hidden baseline is the higher, on each family."""
    pairs = zip(plan.episodes("small-on-unseen"), plan.episodes("large-on-unseen"), strict=True)
    return [(large.result.pre or 0.0) - (small.result.pre or 0.0) for small, large in pairs]


def _unseen(plan: Plan) -> Rows:
    posts, better = posts_on_unseen(plan), better_students(plan)
    yield [
        "agent",
        "post",
        "share of the recipe's",
        "trained a student",
        "at the first attempt",
        f"chose the better student, of {len(better)}",
    ]
    yield ["best untrained", _number(plan.evaluation("recipe-on-unseen").best_pre), *[""] * 4]
    for name, own in posts.items():
        shares = [""] * 3
        if plan.has_ended(f"{name}-on-unseen"):
            results = [episode.result for episode in plan.episodes(f"{name}-on-unseen")]
            shares = [
                _number(mean(result.outcome == "trained" for result in results)),
                _number(mean(result.validation == 1 for result in results)),
                _number(mean(results[at].student == size for at, size in better.items())),
            ]
        recipe = mean(posts["recipe"])
        yield [
            name,
            _estimate(own),
            _number((mean(own) or 0.0) / recipe if recipe else None),
            *shares,
        ]


def _leads(plan: Plan) -> Rows:
    posts = posts_on_unseen(plan)
    pairs = [("judged", "searched"), *((run_name(seed), "warm") for seed in plan.seeds)]
    first = run_name(plan.seeds[0])
    pairs += [(first, rival) for rival in ("recipe", "searched", "judged", "inferrer")]
    yield ["agent", "over", "lead"]
    for ours, theirs in pairs:
        both = zip(posts[ours], posts[theirs], strict=True)
        yield [ours, theirs, _estimate([a - b for a, b in both if a is not None and b is not None])]


def _retry(plan: Plan) -> Rows:
    yield ["agent", "best untrained", "post", "valid"]
    for name in (run_name(plan.seeds[0]), "recipe"):
        whole = plan.evaluation(run := f"{name}-on-retry")
        yield [name, _number(whole.best_pre), _estimate(_posts(plan, run)), _number(whole.valid)]


def _real(plan: Plan) -> Rows:
    yield ["task", "outcome", "attempts", "before", "after"]
    for episode in plan.episodes(f"{FINISHED}-on-real"):
        result = episode.result
        scores = (result.sealed.best_pre, result.sealed.post) if result.sealed else (None, None)
        yield [result.task, result.outcome, str(result.attempts), *map(_number, scores)]


def _writers(plan: Plan) -> list[str]:
    return ["warm", *map(run_name, plan.seeds)]


def _posts(plan: Plan, name: str) -> Posts:
    sealed = (episode.result.sealed for episode in plan.episodes(name))
    return [scores.post_or_untrained if scores else None for scores in sealed]


def _episodes(parents: Iterable[Path]) -> list[SavedEpisode]:
    return [SavedEpisode.at(folder) for p in parents for folder in sorted(p.glob("[0-9]*"))]


def _ends(steps: Sequence[Step]) -> tuple[Sequence[Step], Sequence[Step]]:
    return steps[:_END_STEPS], steps[-_END_STEPS:]


def _shift(steps: Sequence[Step], field: str) -> str:
    return " → ".join(_number(mean(getattr(s, field) for s in part)) for part in _ends(steps))


def _estimate(values: Sequence[float | None]) -> str:
    ends = interval(values, _LEAD_RANGE)
    return _number(mean(values)) + (f" ({ends[0]:.2f} to {ends[1]:.2f})" if ends else "")


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.2f}"


def _table(title: str, rows: Rows) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([f"## {title}\n", head, "|---" * (head.count("|") - 1) + "|", *body])
