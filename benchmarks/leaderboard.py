"""Evaluate every shipped and scripted agent on a suite, and write the leaderboard into the docs.

Each agent's run is kept in the home, so the same command resumes.
"""

import argparse
from pathlib import Path

from workloads import processor

import nestrl
from nestrl.agents.catalog import AGENTS
from nestrl.console.progress import ConsoleProgress
from nestrl.outer.checkpoints import SHIPPED_AGENTS
from nestrl.scoring.intervals import mean
from nestrl.store.formats import read_record
from nestrl.store.scratch import discard

PAGE = Path(__file__).parents[1] / "docs/reference/leaderboard.md"


def result_of(agent, args):
    run = Path(args.home, f"{args.suite}-{agent}")
    if not (run / "result.json").is_file():
        discard(run)
        with ConsoleProgress() as progress:
            how = {"home": args.home, "progress": progress}
            nestrl.evaluate(agent=agent, suite=args.suite, name=run.name, **how)
    return read_record(run / "result.json", nestrl.Evaluation, "delete its folder")


def row(agent, result, lead):
    generated, written = (
        mean(task.post for task in result.by_task if task.family.startswith("generated") == kind)
        for kind in (True, False)
    )
    score = f"{result.post:.2f} ({result.post_ci[0]:.2f} to {result.post_ci[1]:.2f})"
    ahead = f"{lead.mean:+.2f} ({lead.ci[0]:.2f} to {lead.ci[1]:.2f})" if lead else ""
    figures = (f"{figure:.2f}" for figure in (generated, written, result.valid, result.reward))
    return f"| {' | '.join([f'`{agent}`', f'`{result.scaffold}`', score, ahead, *figures])} |"


def main():
    agents = [*(name for name in AGENTS if name.isidentifier()), *SHIPPED_AGENTS, "local"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", default="v1")
    parser.add_argument("--home", default="runs/leaderboard")
    parser.add_argument("--agents", nargs="+", choices=agents[1:], default=agents[1:])
    args = parser.parse_args()
    results = {agent: result_of(agent, args) for agent in (agents[0], *args.agents)}
    compared = nestrl.compare(*(f"{args.suite}-{agent}" for agent in results), home=args.home)
    leads = dict(zip(args.agents, (one.post for one in compared.differences), strict=True))
    first, ranked = results[agents[0]], sorted(results, key=lambda agent: -results[agent].post)
    lines = [
        f"| Agent | Scaffold | Sealed `post` | Lead over `{agents[0]}` "
        "| Generated | Written | Valid | Reward |",
        "|---" * 8 + "|",
        *(row(agent, results[agent], leads.get(agent)) for agent in ranked),
        "",
        f"The best untrained student scores {first.best_pre:.2f}. The suite is `{args.suite}`, "
        f"with the fingerprint `{first.fingerprint}`.",
        f"nestrl was `{first.version}`, in {first.precision} on {processor()}.",
    ]
    intro = PAGE.read_text().partition("\n| Agent |")[0]
    PAGE.write_text("\n".join([intro, *lines, ""]))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
