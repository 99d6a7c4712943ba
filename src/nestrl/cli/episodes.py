"""Commands that play episodes, or play them again."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import nestrl
from nestrl.cli.options import AgentName, BaseUrl, Common, ModelName, Playing, TaskName, TaskNames

_SMOKE = {"outer.steps": 2, "outer.groups": 1, "outer.group_size": 4}


def _own(text: str) -> Any:
    return Option(help=text, metavar="FILE.py:FUNC")


def episode(
    options: Playing,
    task: TaskName,
    agent: AgentName = None,
    model: ModelName = None,
    base_url: BaseUrl = None,
) -> None:
    """Let an agent write a job for a task, then train and score the student."""
    settings = options.settings()
    with options.running(settings) as run:
        result = nestrl.episode(task, agent=agent, model=model, base_url=base_url, **run)
    _show_episode(options, result, settings)


def job(
    options: Playing,
    workspace: Annotated[Path, Argument(help="A folder with config.toml and the code.")],
    task: TaskName,
) -> None:
    """Probe, train and score a workspace as it is."""
    settings = options.settings()
    with options.running(settings) as run:
        result = nestrl.job(workspace, task, **run)
    _show_episode(options, result, settings)


def train(
    options: Playing,
    name: Annotated[str, Option(help="The run's name. The same name resumes it.")],
    steps: Annotated[int | None, Option(help="Steps in all, 20 unless given.")] = None,
    groups: Annotated[int | None, Option(help="Groups a step, 3 unless given.")] = None,
    group_size: Annotated[int | None, Option(help="Episodes a group, 8 unless given.")] = None,
    start_from: Annotated[
        str | None, Option("--from", help="Start from RUN, RUN@STEP or an adapter.")
    ] = None,
    imitate: Annotated[
        list[str] | None, Option(help="Warm-start on a run's or a folder's episodes. Repeatable.")
    ] = None,
    min_reward: Annotated[
        float | None, Option(help="The least that such an episode earned, 0.7 unless given.")
    ] = None,
    tasks: TaskNames = None,
    hold_out: Annotated[
        list[str] | None, Option(help="A family never to train on, beside triage.")
    ] = None,
    advantage: Annotated[str | None, _own("Your own advantages for a group's episodes.")] = None,
    loss: Annotated[str | None, _own("Your own loss for the agent.")] = None,
    sampler: Annotated[str | None, _own("Your own choice of each group's task.")] = None,
    smoke: Annotated[bool, Option("--smoke", help="Two tiny steps, to check a set-up.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan and its cost.")] = False,
) -> None:
    """Train the agent by GRPO on the rewards of its episodes."""
    from nestrl.console.text import describe_training
    from nestrl.outer.checkpoints import stored_settings
    from nestrl.outer.plan import checked_plan, describe_estimate, estimate
    from nestrl.store.home import Home
    from nestrl.store.trust import require_trust

    given = {"steps": steps, "groups": groups, "group_size": group_size}
    methods = {"algo.type": advantage, "loss.type": loss, "sampler": sampler}
    given_lists = {"tasks": tasks or None, "hold_out": hold_out or None}
    of_loop = {
        f"outer.{k}": v for k, v in {**given, **given_lists, **methods}.items() if v is not None
    }
    flags = {**of_loop, "warm_start.imitate": imitate or None, "warm_start.min_reward": min_reward}
    home = Home(options.home)
    stored = stored_settings(home.run(name))
    settings = options.settings((_SMOKE if smoke else {}) | flags, stored)
    if dry_run:
        require_trust(home.root, home.run(name), None, options.trust, stored, settings)
        outer = settings.outer
        names = [task.name for task in checked_plan(home, name, settings, start_from, dry_run)]
        count = outer.steps * outer.groups * outer.group_size
        plan = f"{outer.steps} steps, {count} episodes, on {', '.join(names)}"
        cost = estimate(home, name, settings)
        shown = {"episodes": count, "tasks": names, **dict(cost), "settings": settings}
        options.show(shown, f"{plan}\n{describe_estimate(cost, settings)}")
        return
    with options.running(settings) as run:
        result = nestrl.train(name, start_from=start_from, trust=options.trust, **run)
    options.show(result, describe_training(result))


def evaluate(
    options: Playing,
    tasks: TaskNames = None,
    agent: AgentName = None,
    model: ModelName = None,
    base_url: BaseUrl = None,
    suite: Annotated[str | None, Option(help="A public set of tasks, such as v1.")] = None,
    name: Annotated[str | None, Option(help="The run's name, to give to compare.")] = None,
    episodes: Annotated[int, Option(min=1, help="In all, and at least one a task.")] = 16,
    split: Annotated[
        Literal["hidden", "sealed"] | None, Option(help="The scores' split; hidden unless given.")
    ] = None,
) -> None:
    """Measure an agent over many episodes, with 95% intervals."""
    from nestrl.console.text import describe_evaluation

    with options.running(options.settings()) as run:
        result = nestrl.evaluate(
            tasks or (),
            agent=agent,
            model=model,
            base_url=base_url,
            suite=suite,
            name=name,
            episodes=episodes,
            split=split,
            **run,
        )
    options.show(result, describe_evaluation(result), failed=result.faults == result.episodes)


def compare(
    options: Common,
    runs: Annotated[list[str], Argument(help="Evaluations, with the one to beat first.")],
    out: Annotated[Path | None, Option(help="The picture; in the home unless given.")] = None,
) -> None:
    """Pair evaluations by task and seed, and give each one's lead over the first."""
    from nestrl.console.text import describe_comparison

    result = nestrl.compare(*runs, out=out, home=options.home)
    options.show(result, describe_comparison(result))


def replay(
    options: Playing,
    run: Annotated[str, Argument(help="An episode's folder, or its name in the home.")],
) -> None:
    """Make an episode's calls again with no agent, train its jobs afresh, and compare."""
    from nestrl.agent_env.saved import SavedEpisode
    from nestrl.console.text import describe_replay
    from nestrl.store.runs import find_run

    saved = SavedEpisode.at(find_run(options.home, run))
    settings = options.settings(base=saved.settings)
    with options.running(settings) as again:
        result = nestrl.replay(run, trust=options.trust, **again)
    options.show(result, describe_replay(result, settings.reward), failed=result.outcome == "fault")


def noise(
    options: Playing,
    job: Annotated[
        str | None, Argument(help="An episode or a workspace. The recipe's job unless given.")
    ] = None,
    task: Annotated[
        str | None, Option(help="A built-in name or a task file. An episode brings its own.")
    ] = None,
    seeds: Annotated[int, Option(min=2, max=1000, help="How often to run it.")] = 8,
) -> None:
    """Repeat one job over seeds, and say how large a difference in reward is real."""
    from nestrl.agent_env.saved import episode_in
    from nestrl.console.text import describe_noise
    from nestrl.store.runs import find_run

    saved = episode_in(find_run(options.home, job)) if job else None
    with options.running(options.settings(base=saved.settings if saved else None)) as run:
        result = nestrl.noise(job, task, seeds=seeds, trust=options.trust, **run)
    options.show(result, describe_noise(result))


def _show_episode(
    options: Playing, result: "nestrl.EpisodeResult", settings: "nestrl.Settings"
) -> None:
    from nestrl.console.text import describe_episode

    options.show(
        result, describe_episode(result, settings.reward), failed=result.outcome == "fault"
    )


COMMANDS = (episode, job, train, evaluate, compare, replay, noise)
