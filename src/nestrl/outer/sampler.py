"""The outer loop's sampler, which plays groups of episodes ahead of the learner.

A group is sampled at one version of the weights and must be trained on within `max_staleness`
steps. Nothing is dropped: sampling is held back instead, and the learner passes over a slow group
for as long as that group can still be used in time.
"""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext

from nestrl.agent_env.context import RunContext
from nestrl.agent_env.experiments import cancel_all
from nestrl.agents.local import LocalAgent
from nestrl.engine.lora import Adapter
from nestrl.outer.curriculum import job_seed
from nestrl.outer.flight import Group, forget_flight, resume_flight, save_flight
from nestrl.outer.journal import Journal
from nestrl.types.errors import Fault
from nestrl.types.settings import OuterSettings

_POLL_SECONDS = 0.01


def may_sample(config: OuterSettings, step: int, in_flight: int) -> bool:
    """Whether another step's groups would be used in time, and before the run ends."""
    return in_flight // config.groups < min(config.max_staleness + 1, config.steps - step)


def ready_groups(config: OuterSettings, step: int, flight: Sequence[Group]) -> list[Group]:
    """The groups to train on now. There are none if that would leave a slow one too stale."""
    ready = [group for group in flight if group.results.done()][: config.groups]
    in_time = all(
        step + 1 + place // config.groups - group.version <= config.max_staleness
        for place, group in enumerate(group for group in flight if group not in ready)
    )
    return ready if len(ready) == config.groups and in_time else []


class GroupSampler:
    """A background task that samples groups, which then stay in flight until they are used."""

    def __init__(self, ctx: RunContext, journal: Journal, adapter: Adapter, on_gpu: bool) -> None:
        self.gpu_turn = asyncio.Lock() if on_gpu else nullcontext()
        """On a GPU, sampling and training take turns, since each may fill the memory cap."""
        self._ctx = ctx
        self._config = ctx.settings.outer
        self._journal = journal
        self._flight = resume_flight(ctx, journal)
        self._agent: LocalAgent | None = None
        self.advance(adapter)
        self._sampling = asyncio.create_task(self._sample_ahead())

    async def ended_groups(self) -> list[Group]:
        """Wait for the next step's groups. Those that are paid for are used, whatever is left."""
        while not (groups := ready_groups(self._config, self._journal.step, self._flight)):
            # Once the budget is spent, no pod may be left to run the jobs.
            self._ctx.ledger.check()
            if self._sampling.done():
                await self._sampling  # It ends only by an error.
            await asyncio.sleep(_POLL_SECONDS)
        try:
            self._journal.require_usable([group.results.result() for group in groups])
        except Fault:
            # Otherwise a resumed run could end on these same groups for ever.
            forget_flight(self._ctx.run)
            raise
        return groups

    def advance(self, adapter: Adapter) -> None:
        """Take the weights of the journal's step, and let go of the groups that it used."""
        used = self._journal.trained_groups
        self._flight = [group for group in self._flight if group.name not in used]
        self._weights = adapter.snapshot()

    async def close(self) -> None:
        await cancel_all([self._sampling, *(group.results for group in self._flight)])
        if self._journal.step >= self._config.steps and not self._flight:
            forget_flight(self._ctx.run)

    async def _sample_ahead(self) -> None:
        while True:
            self._ctx.ledger.check()
            if may_sample(self._config, self._journal.step, len(self._flight)):
                async with self.gpu_turn:
                    await self._sample()
            # This also lets the jobs reach the queue before the process is busy again.
            await asyncio.sleep(_POLL_SECONDS)

    async def _sample(self) -> None:
        """Play one step's conversations as a batch, and start their jobs."""
        journal, settings, version = self._journal, self._ctx.settings, self._journal.step
        seed = job_seed(settings.seed, journal.next_group)
        kept = self._agent.prefix_cache if self._agent else None
        self._agent = agent = LocalAgent(journal.agent_name, settings, self._weights, seed, kept)
        groups = dict(journal.new_group(agent) for _ in range(self._config.groups))
        await asyncio.gather(*(e.converse() for episodes in groups.values() for e in episodes))
        for name, episodes in groups.items():
            examples = [agent.examples.get(episode.meter.episode) for episode in episodes]
            results = asyncio.gather(*(episode.settle() for episode in episodes))
            self._flight.append(Group(name, version, examples, results))
        # Conversations that the budget cut short are of no use to a resumed run.
        self._ctx.ledger.check()
        save_flight(self._ctx.run, version, self._flight)
