"""Means with intervals: of an agent over tasks, and of one job over seeds."""

import asyncio
import itertools
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, Literal

from nestrl.agent_env.context import Agent, RunContext, endpoint_of
from nestrl.agent_env.episode import Episode
from nestrl.agent_env.reward import reward_range, summarise
from nestrl.agents.scripted import AS_IT_IS
from nestrl.outer.curriculum import job_seed
from nestrl.scoring.intervals import SCORE_RANGE, chance_gap, interval, mean
from nestrl.store.files import write_json
from nestrl.store.home import write_manifest
from nestrl.store.models import fingerprint, needs_download
from nestrl.store.user_module import find_function
from nestrl.tasks.families import family_of
from nestrl.tasks.splits import split_problems
from nestrl.types.errors import Fault, RunOverBudget, UserError
from nestrl.types.job import code_digest
from nestrl.types.results import EpisodeResult, Evaluation, Noise, TaskScores
from nestrl.types.settings import RewardSettings, Settings
from nestrl.types.strict import digest
from nestrl.types.task import Task

EvaluatedSplit = Literal["hidden", "sealed"]
_CONVERSATIONS_AT_ONCE = 24


async def play_episodes(
    ctx: RunContext, agent: Agent, tasks: Sequence[Task], count: int, **options: Any
) -> tuple[list[EpisodeResult], str | None]:
    """Play the tasks in turn, with a seed for each episode, and say why if the budget cut in."""
    ended = itertools.count(1)

    def episode(index: int) -> Episode:
        folder, seed = ctx.run / "episodes" / f"{index:05d}", job_seed(ctx.settings.seed, index)
        return Episode(ctx, agent, tasks[index % len(tasks)], folder, seed, **options)

    async def settle(episode: Episode) -> EpisodeResult:
        result = await episode.settle()
        ctx.progress.update("episodes", next(ended), count)
        return result

    ctx.progress.update("episodes", 0, count)
    settling, stopped = [], None
    try:
        for start in range(0, count, _CONVERSATIONS_AT_ONCE):
            ctx.ledger.check()
            episodes = [episode(index) for index in range(count)[start:][:_CONVERSATIONS_AT_ONCE]]
            await asyncio.gather(*(episode.converse() for episode in episodes))
            settling += [asyncio.create_task(settle(episode)) for episode in episodes]
    except RunOverBudget as error:
        stopped = str(error)
    return await asyncio.gather(*settling), stopped


async def evaluate_agent(
    ctx: RunContext,
    agent: Agent,
    tasks: Sequence[Task],
    count: int,
    split: EvaluatedSplit,
    suite: str | None = None,
) -> Evaluation:
    """Play `count` episodes, or one a task if that is more, and sum them up."""
    settings = ctx.settings.model_dump(mode="json")
    about = {"agent": agent.name, "endpoint": endpoint_of(agent), "split": split}
    write_manifest(ctx.run, "evaluation", **about, settings=settings)
    count = max(count, len(tasks))
    results, stopped = await play_episodes(ctx, agent, tasks, count, sealed=split == "sealed")
    cut_short = (r.cause for r in results if r.outcome == "over_budget" and r.validation is None)
    turns = [index % len(tasks) for index in range(len(results))]
    scores = [result.sealed or result for result in results]
    posts = [score.post_or_untrained for score in scores]
    scored = {turn for turn, post in zip(turns, posts, strict=True) if post is not None}
    weights = ctx.settings.reward
    own_reward = find_function("--reward", weights.function) if weights.function else None
    evaluation = Evaluation(
        **summarise(results, weights, turns).model_dump(exclude={"post", "best_pre"}),
        run_dir=ctx.run,
        split=split,
        stopped=stopped or next(cut_short, None),
        unscored_tasks=tuple(task.name for turn, task in enumerate(tasks) if turn not in scored),
        reward_ci=interval((result.reward for result in results), reward_range(weights), turns),
        best_pre=mean((score.best_pre for score in scores), turns),
        post=mean(posts, turns),
        post_ci=interval(posts, SCORE_RANGE, turns),
        agent=agent.name,
        scaffold=ctx.settings.episode.scaffold or agent.scaffold,
        suite=suite,
        fingerprint=fingerprint_of(tasks, split, ctx.settings, ctx.home.salt),
        reward_formula=digest([weights.model_dump(), own_reward and own_reward.version]),
        version=f"{version('nestrl')}+{code_digest()[:8]}",
        precision=ctx.settings.precision,
        seed=ctx.settings.seed,
        by_task=tuple(
            _task_scores(t, results[at :: len(tasks)], weights) for at, t in enumerate(tasks)
        ),
    )
    write_json(ctx.run / "result.json", {"format": 1, **evaluation.model_dump(mode="json")})
    return evaluation


def fingerprint_of(
    tasks: Sequence[Task], split: EvaluatedSplit, settings: Settings, salt: str
) -> str:
    """A hash of what an agent is measured on. It holds nothing of the agent, or of the machine."""

    def about(task: Task) -> str:
        students, family = task.students_under(settings.students), family_of(task)
        problems = (split_problems(task, one, salt) for one in ("dev", "hidden", split))
        return digest(
            [
                task.model_dump(
                    mode="json", include={"name", "level", "description", "constraints"}
                ),
                family.version,
                [_student(getattr(students, size)) for size in task.constraints.students],
                [[problem.model_dump(mode="json") for problem in some] for some in problems],
            ]
        )

    return digest([list(map(about, tasks)), split, settings.episode.max_attempts])


def _student(name: str) -> str:
    return name if needs_download(name) else fingerprint(name)


def _task_scores(
    task: Task, results: Sequence[EpisodeResult], weights: RewardSettings
) -> TaskScores:
    scores, summary = [result.sealed or result for result in results], summarise(results, weights)
    posts = tuple(score.post_or_untrained for score in scores)
    return TaskScores(
        task=task.name,
        family=family_of(task).name,
        **summary.model_dump(include={"episodes", "valid", "reward"}),
        best_pre=mean(score.best_pre for score in scores),
        post=mean(posts),
        rewards=tuple(result.reward for result in results),
        posts=posts,
    )


async def measure_noise(ctx: RunContext, task: Task, files: Mapping[str, str], seeds: int) -> Noise:
    """Measure how far one job's reward moves with its seed alone."""
    write_manifest(ctx.run, "noise", settings=ctx.settings.model_dump(mode="json"))
    results, _ = await play_episodes(ctx, AS_IT_IS, [task], seeds, files=files)
    if all(result.outcome == "never_valid" for result in results):
        raise UserError(f"the workspace does not pass the probe: {results[0].cause}")
    rewards, posts = tuple(r.reward for r in results), tuple(r.post_or_untrained for r in results)
    earnable = reward_range(ctx.settings.reward)
    if (gap := chance_gap(rewards, earnable)) is None:
        cause = next(result.cause for result in results if result.reward is None)
        raise Fault(f"fewer than two seeds have a reward: {cause}")
    noise = Noise(
        run_dir=ctx.run,
        task=task.name,
        rewards=rewards,
        posts=posts,
        reward=mean(rewards),
        reward_ci=interval(rewards, earnable),
        reward_gap=gap,
        post=mean(posts),
        post_ci=interval(posts, SCORE_RANGE),
        post_gap=chance_gap(posts, SCORE_RANGE),
        failures=tuple(result.cause for result in results if result.cause),
    )
    write_json(ctx.run / "result.json", {"format": 1, **noise.model_dump(mode="json")})
    return noise
