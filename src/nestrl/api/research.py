"""The functions that play episodes, and train and measure agents."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from nestrl.agent_env.context import RunContext, open_run
from nestrl.agent_env.episode import Episode
from nestrl.agent_env.saved import SavedEpisode, episode_in
from nestrl.agent_env.workspace import read_folder
from nestrl.agents.role import as_trained
from nestrl.agents.scripted import AS_IT_IS, recipe_files
from nestrl.api.blocking import finish
from nestrl.console.curve import draw_student_curve
from nestrl.console.progress import Silent
from nestrl.evaluation.evaluate import evaluate_agent, measure_noise
from nestrl.evaluation.replay import replay_episode
from nestrl.outer import checkpoints
from nestrl.outer.agents import AgentChoice, open_agent
from nestrl.outer.curriculum import job_seed, training_tasks
from nestrl.outer.plan import checked_plan, require_budget
from nestrl.outer.tinker import SCHEME
from nestrl.outer.trainer import find_agent_trainer
from nestrl.store.home import Home, exclusive, read_manifest
from nestrl.store.profiles import load_settings
from nestrl.store.runs import find_run
from nestrl.store.scratch import discard
from nestrl.store.trust import require_trust
from nestrl.tasks.catalog import built_in_tasks, find_task, find_tasks
from nestrl.tasks.families import CORE
from nestrl.tasks.suites import suite_tasks
from nestrl.types.errors import UserError
from nestrl.types.records import Progress
from nestrl.types.results import EpisodeResult, Evaluation, Noise, Replay, TrainResult
from nestrl.types.settings import Settings
from nestrl.types.training import StudentSize

Folder = str | Path


def episode(
    task: str | Path,
    *,
    agent: AgentChoice | None = None,
    model: str | None = None,
    base_url: str | None = None,
    settings: Settings | None = None,
    home: Folder = "runs",
    progress: Progress | None = None,
) -> EpisodeResult:
    """One try at a task, by `agent` (recipe, a run, a function and so on) or by an API `model`."""
    settings = settings or load_settings()
    found = find_task(task, settings.tasks)

    async def play(ctx: RunContext) -> EpisodeResult:
        async with open_agent(ctx, agent, model, base_url) as player:
            seed = job_seed(ctx.settings.seed, 0)
            return await Episode(ctx, player, found, ctx.run, seed, watched=True).play()

    with open_run(Home(home), settings, "episode", progress or Silent(), most_jobs=3) as ctx:
        return _with_picture(finish(play(ctx)))


def job(
    workspace: Folder,
    task: str | Path,
    *,
    settings: Settings | None = None,
    home: Folder = "runs",
    progress: Progress | None = None,
) -> EpisodeResult:
    """Probe, train and score a folder as it is."""
    settings = settings or load_settings()
    found, files = find_task(task, settings.tasks), read_folder(Path(workspace))
    with open_run(Home(home), settings, "job", progress or Silent(), most_jobs=3) as ctx:
        seed = job_seed(settings.seed, 0)
        one = Episode(ctx, AS_IT_IS, found, ctx.run, seed, files=files, watched=True)
        return _with_picture(finish(one.play()))


def train(
    name: str,
    *,
    start_from: str | None = None,
    trust: bool = False,
    settings: Settings | None = None,
    home: Folder = "runs",
    progress: Progress | None = None,
) -> TrainResult:
    """Train the agent, or resume the run of that name. `start_from` is a run or an adapter."""
    home_ = Home(home)
    run = home_.run(name)
    stored = checkpoints.stored_settings(run)
    settings = settings or stored or load_settings()
    if stored and settings.precision == "auto":
        settings = settings.model_copy(update={"precision": stored.precision})
    if start_from and settings.warm_start.imitate:
        raise UserError("--imitate makes the first weights, and so does --from; give one")
    home_.require_writable()
    require_trust(home_.root, run, None, trust, stored, settings)
    if start_from and not start_from.startswith(SCHEME):
        weights = checkpoints.newest_checkpoint(run) or checkpoints.find_checkpoint(
            home_, start_from
        )
        settings = as_trained(settings, weights)
    tasks = checked_plan(home_, name, settings, start_from)
    origin = start_from or checkpoints.stored_origin(run)
    with exclusive(run), open_run(home_, settings, run, progress or Silent()) as ctx:
        return finish(find_agent_trainer(settings).train(ctx, tasks, origin))


def evaluate(
    tasks: Sequence[str | Path] | str | Path = (),
    *,
    agent: AgentChoice | None = None,
    model: str | None = None,
    base_url: str | None = None,
    suite: str | None = None,
    name: str | None = None,
    episodes: int = 16,
    split: Literal["hidden", "sealed"] | None = None,
    settings: Settings | None = None,
    home: Folder = "runs",
    progress: Progress | None = None,
) -> Evaluation:
    """An agent's mean reward and student score over `episodes`, with 95% intervals.

    Every task is played at least once, and weighs the same. The split is hidden unless given, and
    a `suite` brings its own tasks, which are scored on their sealed splits.
    """
    settings, home_ = settings or load_settings(), Home(home)
    names = [tasks] if isinstance(tasks, str | Path) else tasks
    if suite and (names or split == "hidden"):
        raise UserError("--suite fixes the tasks and the split; leave out --task and --split")
    found = list(suite_tasks(suite)) if suite else find_tasks(names, settings.tasks)
    found, scored = found or training_tasks(settings), split or ("sealed" if suite else "hidden")
    if episodes < 1 or scored not in ("hidden", "sealed"):
        raise UserError("--episodes must be 1 or more, and --split hidden or sealed")
    require_budget(home_, settings, max(episodes, len(found)))
    run = home_.run(name) if name else home_.new_run("evaluate")
    _require_free(run)

    async def play(ctx: RunContext) -> Evaluation:
        async with open_agent(ctx, agent, model, base_url) as player:
            return await evaluate_agent(ctx, player, found, episodes, scored, suite)

    with open_run(home_, settings, run, progress or Silent()) as ctx, exclusive(run):
        return finish(play(ctx))


def _require_free(run: Path) -> None:
    """Refuse a name that is taken. An evaluation that never ended gives its name up."""
    is_ours = read_manifest(run).get("kind") == "evaluation"
    if (run / "result.json").exists() or (not is_ours and any(run.glob("[!.]*"))):
        raise UserError(f"--name: {run} exists; give another name, or delete it")
    if is_ours:
        with exclusive(run):
            discard(run / "episodes")


def replay(
    run: Folder,
    *,
    trust: bool = False,
    settings: Settings | None = None,
    home: Folder = "runs",
    progress: Progress | None = None,
) -> Replay:
    """Make a saved episode's calls again, with its settings unless others are given.

    An episode from another home chooses no code, address or compute without `trust`.
    """
    saved = SavedEpisode.at(find_run(home, run))
    settings = settings or saved.settings
    saved.require_trust(Home(home), settings, trust)
    with open_run(Home(home), settings, "replay", progress or Silent(), most_jobs=3) as ctx:
        return finish(replay_episode(ctx, saved))


def noise(
    job: Folder | None = None,
    task: str | Path | None = None,
    *,
    seeds: int = 8,
    trust: bool = False,
    settings: Settings | None = None,
    home: Folder = "runs",
    progress: Progress | None = None,
) -> Noise:
    """Run a job over `seeds`: an episode's, a workspace, or else the recipe's."""
    folder = find_run(home, job) if job else None
    saved = episode_in(folder) if folder else None
    settings = settings or (saved.settings if saved else load_settings())
    found = find_task(task, settings.tasks) if task else None
    if saved:
        saved.require_trust(Home(home), settings, trust, found)
        found = found or saved.manifest.task
    if not found or seeds < 2:
        raise UserError("give an episode or a --task, and --seeds of 2 or more")
    require_budget(Home(home), settings, seeds)
    if folder:
        files = read_folder(folder / "workspace" if saved else folder)
    else:
        files = recipe_files(found, settings.recipe)
    with open_run(Home(home), settings, "noise", progress or Silent()) as ctx:
        return finish(measure_noise(ctx, found, files, seeds))


def baselines(
    tasks: Sequence[str | Path] | str = (),
    *,
    settings: Settings | None = None,
    home: Folder = "runs",
    progress: Progress | None = None,
) -> dict[str, dict[StudentSize, float]]:
    """Freeze the untrained students' hidden scores, by default on one task of each core family."""
    settings = settings or load_settings()
    names = [tasks] if isinstance(tasks, str) else tasks
    found = find_tasks(names, settings.tasks) or [
        task for task in built_in_tasks(settings.tasks).values() if task.name in CORE
    ]

    async def measure(ctx: RunContext) -> dict[str, dict[StudentSize, float]]:
        pending = {t.name: asyncio.create_task(ctx.jobs.baselines(t, "hidden")) for t in found}
        scores: dict[str, dict[StudentSize, float]] = {}
        for name, running in pending.items():
            ctx.progress.update("baselines", len(scores), len(pending))
            scores[name] = await running
        return scores

    with open_run(Home(home), settings, "baselines", progress or Silent()) as ctx:
        return finish(measure(ctx))


def _with_picture(result: EpisodeResult) -> EpisodeResult:
    if result.curve:
        draw_student_curve(result, result.run_dir / "curve.png")
    return result
