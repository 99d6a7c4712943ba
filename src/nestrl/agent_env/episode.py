"""The episode: the agent's one try at a task, from the first message to the reward."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nestrl.agent_env import scaffolds
from nestrl.agent_env.context import Agent, RunContext, endpoint_of
from nestrl.agent_env.experiments import Experiment
from nestrl.agent_env.instructions import NUDGE, instructions, opening
from nestrl.agent_env.reward import with_reward
from nestrl.agent_env.saved import FIRST_FILES, SCORES, TRAJECTORY
from nestrl.agent_env.tools import Toolbox, tools_for
from nestrl.agent_env.workspace import Workspace
from nestrl.inner.job_folder import write_environment
from nestrl.jobs.probe import ValidatedWorkspace
from nestrl.rollouts.students import unseen_notice
from nestrl.store.files import append_line, copy_folder, write_json, write_text
from nestrl.store.home import write_manifest
from nestrl.tasks.splits import are_among, split_problems
from nestrl.types.errors import EpisodeOverBudget, Fault, RunOverBudget
from nestrl.types.job import CurvePoint, Job, JobResult, Trained
from nestrl.types.records import Message, Policy, ToolCall
from nestrl.types.results import EpisodeResult, Scores
from nestrl.types.task import Split, Task


class Episode:
    """One episode. The agent edits and submits in `converse`, and `settle` trains and rewards."""

    def __init__(
        self,
        ctx: RunContext,
        agent: Agent,
        task: Task,
        folder: Path,
        seed: int,
        *,
        files: Mapping[str, str] | None = None,
        sealed: bool = False,
        watched: bool = False,
        untrained_on: Task | None = None,
    ) -> None:
        """Lay out the scaffold, or `files`. A `watched` episode reports its own progress.

        The untrained students are scored on `untrained_on`, which may have smaller splits.
        """
        ctx.jobs.check(task)
        if notice := unseen_notice(task, ctx.settings.students):
            ctx.say_once(notice)
        self.folder = folder
        self.meter = ctx.ledger.meter(
            folder.relative_to(ctx.home.root).as_posix(), ctx.settings.episode.budget_usd
        )
        self._ctx = ctx
        self._agent = agent
        self._task = task
        self._untrained_on = untrained_on or task
        self._seed = seed
        self._splits: list[Split] = ["hidden", "sealed"] if sealed else ["hidden"]
        self._watched = watched
        self._scaffold = None if files else ctx.settings.episode.scaffold or agent.scaffold
        files = files or scaffolds.first_files(self._scaffold or "", task, ctx.home.salt)
        guide = {"INSTRUCTIONS.md": instructions(task, ctx.settings, ctx.home.salt)}
        self._tools = Toolbox(ctx, Workspace({**files, **guide}), task, seed)
        self._facts: dict[str, Any] = {}
        # Set when something that is not the agent's doing ends the episode. It then has no reward.
        self._is_left_out = False
        # What a server did wrong in some turn. An agent that then submits nothing is not blamed.
        self._hindrance: str | None = None

    async def play(self) -> EpisodeResult:
        await self.converse()
        return await self.settle()

    async def converse(self) -> None:
        write_manifest(
            self.folder,
            "episode",
            agent=self._agent.name,
            endpoint=endpoint_of(self._agent),
            scaffold=self._scaffold,
            seeds={"run": self._ctx.settings.seed, "job": self._seed},
            task=self._task.model_dump(mode="json"),
            settings=self._ctx.settings.model_dump(mode="json"),
        )
        tools = self._tools
        try:
            with self._agent.join(self._task, tools_for(self._task), self.meter) as policy:
                ending = await self._talk(policy)
            if tools.submitted:
                # All that they spend is charged, whether or not the agent looked.
                await tools.experiments.wait_for_all()
            elif self._hindrance:
                raise Fault(self._hindrance)
            else:
                outcome = "never_valid" if tools.attempts else "no_submission"
                self._facts = {"outcome": outcome, "cause": tools.last_failure or ending}
        except EpisodeOverBudget as error:
            self._facts = {"outcome": "over_budget", "cause": str(error)}
        except (RunOverBudget, Fault) as error:
            self._leave_out(error)
        finally:
            await tools.experiments.cancel()
            write_json(self.folder / FIRST_FILES, {"format": 1, "files": tools.workspace.changed})
            tools.workspace.save(self.folder / "workspace")
            for name, experiment in tools.experiments.by_name.items():
                Workspace(experiment.files).save(self.folder / "experiments" / name)

    async def settle(self) -> EpisodeResult:
        if not self._is_left_out:
            try:
                await self._measure()
            except (RunOverBudget, Fault) as error:
                self._leave_out(error)
        chosen = self._tools.submitted
        result = EpisodeResult(
            run_dir=self.folder,
            task=self._task.name,
            attempts=self._tools.attempts,
            experiments=self._tools.experiments.records(
                chosen if isinstance(chosen, Experiment) else None
            ),
            changed_files=tuple(self._tools.workspace.changed),
            prompt_tokens=self.meter.total.prompt_tokens,
            completion_tokens=self.meter.total.completion_tokens,
            cost_usd=self.meter.total.usd,
            **self._facts,
        )
        if not self._is_left_out:
            notes = (*result.notes, *filter(None, [_fall(result), self._hindrance]))
            result = result.model_copy(update={"notes": notes})
            result = with_reward(result, self._ctx.settings.reward)
        write_json(self.folder / "result.json", {"format": 1, **result.model_dump(mode="json")})
        return result

    async def _talk(self, policy: Policy) -> str:
        """Play the agent's turns, and say why they ended."""
        limits = self._ctx.settings.episode
        new, nudges = [self._logged(message) for message in opening(self._task)], 0
        for _ in range(limits.max_turns):
            turn = await policy.act(new)
            self._log({"role": "assistant", **asdict(turn)})
            self._hindrance = self._hindrance or turn.fault
            self.meter.check()
            new = []
            for call in turn.calls:
                result = await self._tools.run(call)
                new.append(self._logged(Message("tool", result, call.id)))
                self._say(call, result)
                if self._tools.finished:
                    return "the agent finished"
            if turn.last:
                return "the agent stopped, or filled its context (agent.max_context_tokens)"
            if (nudges := nudges + (not turn.calls)) > limits.max_nudges:
                return f"the agent called no tool in {nudges} turns (episode.max_nudges)"
            new = new or [self._logged(NUDGE)]
        return f"the agent used its {limits.max_turns} turns (episode.max_turns)"

    async def _measure(self) -> None:
        """Run the job, if there is one, beside any baseline that is not yet frozen."""
        work = None if self._facts else self._tools.submitted
        jobs = self._ctx.jobs
        post, baselines = await asyncio.gather(
            self._finish(work),
            asyncio.gather(*(jobs.baselines(self._untrained_on, split) for split in self._splits)),
        )
        student = work.config.student if work else None
        scores = {
            split: Scores(
                pre=pre[student] if student else None,
                post=post.get(split),
                best_pre=max(pre.values()),
            )
            for split, pre in zip(self._splits, baselines, strict=True)
        }
        self._facts |= dict(scores["hidden"], student=student, sealed=scores.get("sealed"))

    async def _finish(self, work: ValidatedWorkspace | Experiment | None) -> dict[Split, float]:
        if isinstance(work, Experiment):
            return await self._score(work)
        return await self._train(work) if work else {}

    async def _score(self, experiment: Experiment) -> dict[Split, float]:
        ctx, task, trained = self._ctx, self._task, experiment.trained
        assert trained
        if self._took_no_step(experiment.job, trained.work, experiment.curve):
            return {}
        write_environment(self.folder, experiment.job)
        job = ctx.jobs.scoring(task, experiment.config.student, trained.adapter, self._splits)
        result = await ctx.jobs.run(job)
        if not self._has_ended_well(result):
            return {}
        scores, notes = {}, []
        for split, made in result.predictions.items():
            seen = are_among(split_problems(task, split, ctx.home.salt), experiment.seen)
            kept = [one.score for one, is_seen in zip(made, seen, strict=True) if not is_seen]
            scores[split] = decontaminated_score(kept, result.scores[split], len(made))
            if count := sum(seen):
                notes.append(f"{count} {split} problems are left out, as it trained on their like")
        self._keep(trained.model_copy(update={"curve": experiment.curve, "notes": notes}), 0.0)
        return scores

    async def _train(self, passed: ValidatedWorkspace) -> dict[Split, float]:
        ctx, steps, tools = self._ctx, passed.config.steps, self._tools
        job = ctx.jobs.job(
            self._task,
            tools.workspace.files,
            passed,
            self._splits,
            self._seed,
            tools.experiments.left,
        )
        write_environment(self.folder, job)

        def on_step(step: int) -> None:
            if self._watched:
                ctx.progress.update(f"training the {passed.config.student} student", step, steps)
                if step == steps:
                    ctx.progress.update("scoring it", 0, 1)

        result = await ctx.jobs.run(job, on_step)
        if self._watched:
            ctx.progress.update("scoring it", 1, 1)
        trained = result.trained if self._has_ended_well(result) else None
        if trained is None or self._took_no_step(job, trained.work, trained.curve):
            return {}
        self._keep(trained, trained.work / self._task.constraints.allowance)
        return result.scores

    def _took_no_step(self, job: Job, work: float, curve: Sequence[CurvePoint]) -> bool:
        allowance = job.task.constraints.allowance
        if curve or work < allowance:
            return False
        cause = (
            f"an allowance of {allowance:.3g} is too small for one step; lower batch_size, "
            "choose a smaller student, or raise constraints.allowance"
        )
        self._facts = {"outcome": "job_failed", "cause": cause}
        return True

    def _has_ended_well(self, result: JobResult) -> bool:
        if result.status == "fault":
            raise Fault(result.cause)
        self._facts = {"outcome": "job_failed", "cause": result.cause}
        if result.by_problem:
            write_text(self.folder / SCORES, json.dumps({"format": 1, **result.by_problem}) + "\n")
        return result.status == "done"

    def _keep(self, trained: Trained, share: float) -> None:
        """Record a trained student. `share` is the work that no experiment was charged."""
        copy_folder(self._ctx.home.root / trained.adapter, self.folder / "adapter")
        self._facts = {
            "outcome": "trained",
            "curve": trained.curve,
            "notes": trained.notes,
            "allowance_used": min(1.0, 1 - self._tools.experiments.left + share),
        }

    def _leave_out(self, error: RunOverBudget | Fault) -> None:
        outcome = "fault" if isinstance(error, Fault) else "over_budget"
        self._facts, self._is_left_out = {"outcome": outcome, "cause": str(error)}, True

    def _logged(self, message: Message) -> Message:
        self._log(asdict(message))
        return message

    def _log(self, line: dict[str, Any]) -> None:
        append_line(self.folder / TRAJECTORY, {"format": 1, **line})

    def _say(self, call: ToolCall, result: str) -> None:
        if self._watched:
            shown = ", ".join(value for value in call.args.values() if "\n" not in value)
            action = f"{call.name}({shown:.100})"
            self._ctx.progress.say(action if "\n" in result else f"{action}: {result:.300}")


def _fall(episode: EpisodeResult) -> str | None:
    """A note, if training made the student worse."""
    pre, post = episode.pre, episode.post
    if pre is None or post is None or round(post, 2) >= round(pre, 2):
        return None
    note = f"training lowered the student's hidden score from {pre:.2f} to {post:.2f}"
    rubric = [point.reward for point in episode.curve if point.reward is not None]
    if rubric and rubric[-1] > rubric[0]:
        note += (
            f" while its rubric rose from {rubric[0]:.2f} to {rubric[-1]:.2f}; "
            "see that the rubric, the data and the tools are like the eval's"
        )
    return note


def decontaminated_score(kept: Sequence[float], whole: float, size: int) -> float:
    """The mean of the scores that are kept, unless the whole split's is lower.

    The agent chooses what is left out, and could choose what its student fails. Past half, what is
    left out counts as wrong, since a few problems say too little.
    """
    return min(whole, sum(kept) / max(len(kept), size / 2))
