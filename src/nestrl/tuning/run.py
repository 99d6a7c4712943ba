"""`nestrl tune`: a task from the user's rows, one ordinary episode on it, and an honest result."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import attrgetter
from pathlib import Path
from statistics import mode
from typing import Any

from nestrl.agent_env.context import RunContext
from nestrl.agent_env.episode import Episode
from nestrl.outer.agents import open_agent
from nestrl.outer.curriculum import job_seed
from nestrl.scoring.evaluator import mean_score
from nestrl.scoring.intervals import score_interval
from nestrl.store.files import write_json, write_text
from nestrl.store.ledger import spends
from nestrl.tasks.rows import RowsFamily, rows_family
from nestrl.tasks.user.tools import UserTools
from nestrl.tuning import comparison
from nestrl.tuning.assignment import forecast, problems_of, prompt_tokens, rows_of, write_task
from nestrl.tuning.data.cutting import TokenLimit, is_over
from nestrl.tuning.data.files import write_table
from nestrl.tuning.data.names import folded, listed
from nestrl.tuning.dataset import Dataset, read_dataset
from nestrl.tuning.request import Request
from nestrl.tuning.solutions.search import search
from nestrl.tuning.solutions.written import read_written
from nestrl.types.errors import Fault, UserError
from nestrl.types.job import Job, JobResult, Prediction
from nestrl.types.records import Problem
from nestrl.types.settings import Settings
from nestrl.types.task import Task
from nestrl.types.tuning import ScoredRow, TuneResult

_WORST = 10
_NONSENSE = "no idea"


def prepare(
    request: Request,
    inputs: Sequence[str],
    label: str | None,
    test: Path | None,
    scorer: str | None,
    settings: Settings,
) -> Dataset:
    """The user's rows, fitted to the student. What it cannot do or hold is refused before a job."""
    read = partial(
        read_dataset, request.file, inputs, label, test, scorer, settings, request.is_recipe
    )
    data, student = read(), settings.students.small
    if request.tools:
        with closing(UserTools(request.tools.resolve(), settings.tune.calls)) as tools:
            data = replace(data, tools=tools.describe())
    tokens = TokenLimit.of(prompt_tokens(data, settings), student)
    if _too_long(data, tokens):
        # From the start, since a cut can make duplicates, which must stay in one split.
        data = replace(read(tokens), tools=data.tools)
        if place := _too_long(data, tokens):
            raise UserError(
                f"{place}: too many inputs for {tokens.most:,} tokens of {student} and "
                f"{RowsFamily.max_prompt_characters:,} characters; name fewer with --input"
            )
    return replace(data, max_tokens=tokens.most)


def _too_long(data: Dataset, tokens: TokenLimit) -> str | None:
    """The place of the first row that the student cannot hold."""
    for row in chain(*data.splits.values()):
        if len(row.prompt) > RowsFamily.max_prompt_characters or is_over(row.prompt, *tokens):
            return row.place
    return None


def read_only(data: Dataset, settings: Settings) -> TuneResult:
    """The result of a dry run."""
    return _unscored(data, settings, (*data.notes, *forecast(data, settings)))


def _unscored(data: Dataset, settings: Settings, notes: tuple[str, ...]) -> TuneResult:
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
    )


async def tune(ctx: RunContext, request: Request, data: Dataset) -> TuneResult:
    """Play one episode on data from `prepare`, and score its student on the sealed rows."""
    rows = rows_of(data, ctx.run / "task", ctx.settings, request.tools and request.tools.resolve())
    family = rows_family(rows)
    ctx.jobs.check_family(family)
    ctx.jobs.fetch_student("small")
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
            task, more = write_task(request.file.stem, data, rows, train, ctx.settings)
            seed = job_seed(ctx.settings.seed, 0)
            episode = Episode(ctx, player, task, ctx.run, seed, sealed=True, watched=True)
            facts = await _play(ctx, episode, task, data, family)
    said = (*data.notes, *notes, *more, *facts.pop("notes"))
    result = _unscored(data, ctx.settings, said).model_copy(update=facts)
    result = result.model_copy(update={"verdict": comparison.verdict(result)})
    write_json(ctx.run / "tune.json", {"format": 1, **result.model_dump(mode="json")})
    return result


def _try_scorer(family: RowsFamily, data: Dataset) -> None:
    """Try the scorer now, since one that fails on an odd answer would end the run at its end."""
    row = data.splits["train"][0]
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
    train, limits = problems_of(data, "train"), ctx.settings.tune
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
        try:
            shown = comparison.few_shot_task(task, ctx.settings.students.small)
            return (await ctx.jobs.baselines(shown, "sealed"))["small"]
        except Fault as fault:
            ctx.progress.say(f"no few-shot score: {fault}")
            return None

    ctx.jobs.on_result = keep
    await episode.converse()
    played, few = await asyncio.gather(episode.settle(), few_shot())
    unpriced = any(s.unpriced for s in spends(ctx.home.ledger) if s.run == ctx.run.name)
    return {
        "run_dir": ctx.run,
        "outcome": played.outcome,
        "cause": played.cause,
        "notes": played.notes,
        "pre": played.sealed and played.sealed.best_pre,
        "few_shot": few,
        "cost_usd": None if unpriced else ctx.ledger.spent_usd,
        **(_scores(ctx.run, data, family, predictions) if played.outcome == "trained" else {}),
    }


def _scores(
    run: Path, data: Dataset, family: RowsFamily, predictions: Sequence[Prediction]
) -> dict[str, Any]:
    """Store the sealed predictions, and score them and the baselines that need no student."""
    train, sealed = data.splits["train"], data.splits["sealed"]
    rows = [
        ScoredRow(place=row.place, prompt=row.prompt, expected=row.answer, **dict(prediction))
        for row, prediction in zip(sealed, predictions, strict=True)
    ]
    write_text(run / "predictions.jsonl", "".join(f"{row.model_dump_json()}\n" for row in rows))
    errors = sorted((r for r in rows if r.score < 1), key=lambda r: (r.score, -(r.confidence or 0)))
    columns = ("place", "prompt", "expected", "answer", "score", "confidence")
    write_table(run / "errors.csv", columns, list(map(attrgetter(*columns), errors)))

    def score(answers: Sequence[str]) -> float:
        pairs = zip(answers, sealed, strict=True)
        return sum(family.score_answer(a, row.answer, row.prompt) for a, row in pairs) / len(sealed)

    has_labels = bool(data.examples.labels)
    return {
        "post": mean_score(predictions),
        "post_ci": score_interval([row.score for row in rows]),
        "majority": score([mode(row.answer for row in train)] * len(sealed)),
        "tfidf": score(comparison.tfidf(train, [r.prompt for r in sealed])) if has_labels else None,
        "errors_by_label": comparison.errors_by_label(rows) if has_labels else (),
        "worst": tuple(errors[:_WORST]),
    }
