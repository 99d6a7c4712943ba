"""`nestrl tune`: a task from the user's rows, one ordinary episode on it, and an honest result."""

import asyncio
import math
import sys
from collections.abc import Coroutine
from contextlib import closing
from pathlib import Path
from typing import Any

from nestrl.agent_env.context import RunContext
from nestrl.agent_env.episode import Episode
from nestrl.outer.agents import open_agent
from nestrl.outer.curriculum import job_seed
from nestrl.store.files import write_json
from nestrl.store.ledger import spends
from nestrl.tasks.families import rows_family
from nestrl.tasks.rewarded_rows import JUDGE
from nestrl.tasks.rows import RowsFamily
from nestrl.tuning import comparison
from nestrl.tuning.assignment import forecast, problems_of, rows_of, write_task
from nestrl.tuning.data.cutting import TokenLimit
from nestrl.tuning.data.names import counted, folded, listed
from nestrl.tuning.dataset import Dataset
from nestrl.tuning.recipe import Recipe
from nestrl.tuning.request import Request
from nestrl.tuning.scores import sealed_scores
from nestrl.tuning.solutions.search import search
from nestrl.tuning.solutions.written import read_written
from nestrl.types.errors import Fault, UserError
from nestrl.types.job import Job, JobResult, Prediction
from nestrl.types.records import Problem, Transcript
from nestrl.types.settings import Settings
from nestrl.types.task import Rows, Task
from nestrl.types.tuning import TuneResult

_NONSENSE = "no idea"


def read_only(data: Dataset, settings: Settings) -> TuneResult:
    """The result of a dry run."""
    if data.reward == "rubric":
        with closing(rows_family(rows_of(data, Path(), settings))) as family:
            _try_scorer(family, data)
    recipe, notes = forecast(data, settings)
    return _unscored(data, settings, recipe, (*data.notes, *notes))


def _unscored(
    data: Dataset, settings: Settings, recipe: Recipe, notes: tuple[str, ...]
) -> TuneResult:
    return TuneResult(
        rows=len(data.examples.rows),
        inputs=data.examples.inputs,
        label=data.examples.label,
        labels=data.examples.labels,
        scorer=data.scorer,
        splits={name: len(data.splits[name]) for name in ("train", "dev", "hidden", "sealed")},
        counts=dict(data.examples.counts),
        notes=notes,
        student=settings.students.small,
        planned_minutes=round(recipe.seconds / 60, 1),
    )


async def tune(ctx: RunContext, request: Request, data: Dataset) -> TuneResult:
    """Play one episode on data from `prepare`, and score its student on the sealed rows."""
    rows = rows_of(data, ctx.run / "task", ctx.settings, request.tools and request.tools.resolve())
    family = rows_family(rows)
    ctx.jobs.check_family(family)
    ctx.jobs.fetch_student(ctx.settings.students.small)
    # A wrong guess at the columns should not cost the whole run.
    ctx.progress.say(
        f"learning {rows.label!r} from {listed(rows.inputs)}, with {len(data.splits['train'])} "
        f"rows to train on and {len(data.splits['sealed'])} sealed"
    )
    agent = None if request.model else request.agent or "recipe"
    base_url = request.base_url if request.model else None
    async with open_agent(ctx, agent, request.model, base_url) as player:
        with closing(family):
            _try_scorer(family, data)
            ctx.jobs.warm_up()
            train, notes = await _training_rows(ctx, request, data, family)
            task, recipe, more = write_task(request.file.stem, data, rows, train, ctx.settings)
            if request.is_recipe:
                minutes = counted(math.ceil(round(recipe.seconds / 60, 1)), "minute")
                ctx.progress.say(f"this should take up to {minutes} on idle cores (--minutes)")
            seed = job_seed(ctx.settings.seed, 0)
            sizes = task.splits.model_copy(update={"sealed": recipe.rival_rows})
            rivals = task.model_copy(update={"splits": sizes})
            episode = Episode(
                ctx, player, task, ctx.run, seed, sealed=True, watched=True, untrained_on=rivals
            )
            playing = _play(ctx, episode, rivals, data, family)
            facts = await (_judged(ctx, request, rows, playing) if request.judge else playing)
    unpriced = any(s.unpriced for s in spends(ctx.home.ledger) if s.run == ctx.run.name)
    facts["cost_usd"] = None if unpriced else ctx.ledger.spent_usd
    said = (*data.notes, *notes, *more, *facts.pop("notes"))
    result = _unscored(data, ctx.settings, recipe, said).model_copy(update=facts)
    result = result.model_copy(update={"verdict": comparison.verdict(result)})
    write_json(ctx.run / "tune.json", {"format": 1, **result.model_dump(mode="json")})
    return result


async def _judged(
    ctx: RunContext, request: Request, rows: Rows, playing: Coroutine[Any, Any, dict[str, Any]]
) -> dict[str, Any]:
    from nestrl.agents.api import Endpoint
    from nestrl.tuning.judge import Judge
    from nestrl.tuning.solutions.teacher import DEFAULT_BUDGET_USD

    with closing(playing), ctx.ledger.part(DEFAULT_BUDGET_USD) as ledger:
        endpoint = Endpoint(request.judge or "", request.base_url, ctx.settings.api)
        judge = Judge(ctx, endpoint, ledger, ledger.budget_usd or DEFAULT_BUDGET_USD)
        try:
            facts = await judge.serving(rows.folder / JUDGE, playing)
        finally:
            await endpoint.close()
    return facts | {"notes": (*facts["notes"], *judge.notes)}


def _try_scorer(family: RowsFamily, data: Dataset) -> None:
    """Try the scorer now, since one that fails on an odd answer would end the run at its end."""
    (row,) = problems_of(data, family.rows, "train", 1)
    if data.reward == "rubric":
        family.score_all([(row, Transcript((), reply)) for reply in (_NONSENSE, "")])
    if data.reward:
        return
    family.score_answer(row.answer, row.answer, row.prompt)
    if not family.rows.labels:
        try:
            family.score_answer(_NONSENSE, row.answer, row.prompt)
        except UserError as error:
            raise UserError(f"{error}; a student may answer {_NONSENSE!r}, so give it 0") from None


async def _training_rows(
    ctx: RunContext, request: Request, data: Dataset, family: RowsFamily
) -> tuple[list[Problem], list[str]]:
    """The training rows and notes. With tools, solved rows come first, and GRPO gets the rest."""
    train, limits = problems_of(data, family.rows, "train"), ctx.settings.tune
    if not family.specs:
        return train, []
    written, specs = [], family.specs
    if request.examples:
        held = {r.key for split in ("hidden", "sealed") for r in data.splits[split]}
        tokens = TokenLimit.of(data.max_tokens or sys.maxsize, ctx.settings.students.small)
        written = read_written(
            request.examples, data.examples, specs, limits.max_characters, tokens
        )
        used = {call[0] for problem in written for call in problem.solution}
        specs = tuple(spec for spec in specs if spec.name in used)
        written = [problem for problem in written if folded(problem.prompt) not in held]
        given = {folded(problem.prompt) for problem in written}
        train = [problem for problem in train if folded(problem.prompt) not in given]
    if request.teacher:
        from nestrl.tuning.solutions.teacher import ask_teacher

        asked, source = train[: limits.teacher_rows], "the teacher"
        found = await ask_teacher(ctx, request.teacher, request.base_url, family, asked)
    else:
        ctx.progress.say("trying the tools on pieces of the training rows")
        has_labels, source = bool(family.rows.labels), "a search"
        found = search(train, specs, family.user_tools, limits.calls.max_calls, has_labels)
    solved = [
        p.model_copy(update={"solution": found[p.prompt]}) for p in train if p.prompt in found
    ]
    if not solved and not written:
        cure = f"give --examples or {'another ' if request.teacher else ''}--teacher"
        return train, [f"{source} found no use for the tools, so the student saw none; {cure}"]
    names = ", ".join(dict.fromkeys(call[0] for p in written + solved for call in p.solution))
    note = f"{source} solved {len(solved)} of {len(train)} training rows"
    note += f", and {len(written)} were written" if request.examples else ""
    rest = [p.model_copy(update={"imitate": False}) for p in train if p.prompt not in found]
    return [*written, *solved, *rest], [f"{note}, with {names or 'no tool'}"]


async def _play(
    ctx: RunContext, episode: Episode, task: Task, data: Dataset, family: RowsFamily
) -> dict[str, Any]:
    """The fields of the result that the episode and the comparisons give."""
    predictions: list[Prediction] = []

    def keep(job: Job, result: JobResult) -> None:
        predictions.extend(result.predictions.get("sealed", ()) if job.stages else ())

    async def few_shot() -> float | None:
        if data.reward:
            return None
        try:
            shown = comparison.few_shot_task(task, ctx.settings.students.small)
            return (await ctx.jobs.baselines(shown, "sealed"))["small"]
        except Fault as fault:
            ctx.progress.say(f"no few-shot score: {fault}")
            return None

    ctx.jobs.on_result = keep
    await episode.converse()
    played, few = await asyncio.gather(episode.settle(), few_shot())
    return {
        "run_dir": ctx.run,
        "outcome": played.outcome,
        "cause": played.cause,
        "notes": played.notes,
        "pre": played.sealed and played.sealed.best_pre,
        "few_shot": few,
        **(sealed_scores(ctx, data, family, predictions) if played.outcome == "trained" else {}),
    }
