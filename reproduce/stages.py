"""The experiment's stages, in order. Each skips what the home already has, so all resume.

An evaluation is named `AGENT-on-FAMILIES`. Every agent meets the same tasks with the same job
seeds, so that their episodes pair up.
"""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

import nestrl
from nestrl.agent_env.context import open_run
from nestrl.evaluation.evaluate import evaluate_agent
from nestrl.outer.agents import open_agent
from nestrl.outer.curriculum import training_tasks
from nestrl.outer.sft_traces import sft_batches
from nestrl.store.documents import read_document
from nestrl.store.files import write_json
from nestrl.store.runs import newest_weights
from nestrl.store.scratch import discard
from nestrl.tasks.catalog import find_tasks
from nestrl.types.records import Progress
from nestrl.types.settings import Settings
from reproduce.distil import distil
from reproduce.plan import ABLATION, EXPLORED, FINISHED, REPLAYED, Plan, run_name
from reproduce.replay import replay
from reproduce.search import best_config

# No evaluation repeats the job seeds of training.
_EVALUATION = {"seed": 2000}
_WITHOUT_BASELINES = {"tasks.constraints.shows_baselines": False, "reward.uplift_share": 0}


def search(plan: Plan, progress: Progress) -> None:
    """Find the best single config, with as many jobs as one seed's writer has episodes."""
    if plan.search_file.is_file():
        return
    outer = plan.settings.outer
    jobs = outer.steps * outer.groups * outer.group_size
    with open_run(plan.home, plan.settings, "search", progress) as ctx:
        config = asyncio.run(best_config(ctx, training_tasks(plan.settings), jobs))
    write_json(plan.search_file, config)


def scripts(plan: Plan, progress: Progress) -> None:
    """Score the rivals. The searched config is run on each student, to see which trains better."""
    searched = plan.settings.model_copy(update={"recipe": read_document(plan.search_file)})
    for name, agent, settings in (
        ("recipe", "recipe", plan.settings),
        ("small", "recipe", nestrl.load_settings(searched, {"recipe.student": "small"})),
        ("large", "recipe", nestrl.load_settings(searched, {"recipe.student": "large"})),
        ("inferrer", "inferrer", searched),
    ):
        _evaluate(plan, progress, f"{name}-on-unseen", agent, [plan.unseen], settings)
    _evaluate(plan, progress, "recipe-on-retry", "recipe", [plan.with_retry], plan.settings)


def train(plan: Plan, progress: Progress) -> None:
    for seed in plan.seeds:
        settings = plan.settings_of(seed)
        nestrl.train(run_name(seed), settings=settings, home=plan.home.root, progress=progress)


def sealed(plan: Plan, progress: Progress) -> None:
    """Score the warm start, which the seeds share, and each seed's last step."""
    names = list(map(run_name, plan.seeds))
    for name, agent in {"warm": f"{names[0]}@0", **{name: name for name in names}}.items():
        _evaluate(plan, progress, f"{name}-on-unseen", agent, [plan.unseen], plan.settings)
    _evaluate(plan, progress, f"{names[0]}-on-retry", names[0], [plan.with_retry], plan.settings)


def finish(plan: Plan, progress: Progress) -> None:
    """Go on training the first seed's writer, on real students as well as nano ones."""
    home, start, real = plan.home.root, run_name(plan.seeds[0]), _real_settings(plan)
    settings, files = _settings(plan, plan.last_stage), []
    for task in find_tasks([plan.real_training], real.tasks):
        files.append(path := home / "tasks" / f"{task.name}.json")
        write_json(path, task.model_dump(mode="json") | {"students": dict(real.students)})
    tasks = [*settings.outer.tasks, *(str(path.resolve()) for path in files)]
    settings = nestrl.load_settings(settings, {"outer.tasks": tasks})
    if not (replayed := home / REPLAYED).is_dir():
        nestrl.train(EXPLORED, start_from=start, settings=settings, home=home, progress=progress)
        replay(home / EXPLORED, replayed, settings, progress)
    if not (out := home / FINISHED).is_dir():
        with open_run(plan.home, _settings(plan, plan.last_stage), "distil", progress) as ctx:
            batches = asyncio.run(sft_batches(ctx, forks=True))
        distil(batches, newest_weights(home / start), replayed, out, settings, progress)


def real(plan: Plan, progress: Progress) -> None:
    """The finished writer trains the smaller real student."""
    name = f"{FINISHED}-on-real"
    _evaluate(plan, progress, name, FINISHED, plan.real_tasks, _real_settings(plan))


def ablate(plan: Plan, progress: Progress) -> None:
    """Train with no baselines and no uplift, from the first seed's warm start, tasks and seeds."""
    seed = plan.seeds[0]
    settings = nestrl.load_settings(plan.settings_of(seed), _WITHOUT_BASELINES)
    start, home = f"{run_name(seed)}@0", plan.home.root
    nestrl.train(ABLATION, start_from=start, settings=settings, home=home, progress=progress)


def _real_settings(plan: Plan) -> Settings:
    return _settings(plan, plan.real_profile, {"tasks.constraints.students": ["small"]})


def _settings(plan: Plan, profile: str, changes: Mapping[str, Any] = {}) -> Settings:
    kept = {"workers": plan.settings.workers, "agent.model": plan.settings.agent.model}
    return nestrl.load_settings(profile, {**kept, **changes})


def _evaluate(
    plan: Plan, progress: Progress, name: str, agent: str, names: Sequence[str], settings: Settings
) -> None:
    """Play each task once, and score its student on the sealed split."""
    if plan.has_ended(name):
        return
    progress.say(f"evaluating {name}")
    discard(run := plan.home.run(name))
    tasks = find_tasks(names, settings.tasks)

    async def play() -> None:
        async with open_agent(ctx, agent, None, None) as player:
            await evaluate_agent(ctx, player, tasks, len(tasks), "sealed")

    with open_run(plan.home, nestrl.load_settings(settings, _EVALUATION), run, progress) as ctx:
        asyncio.run(play())
