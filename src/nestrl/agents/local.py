"""The local agent: a language model that writes its tool calls token by token."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

import torch

from nestrl.agents.dialogue import Dialogue, TokenPolicy, cached_usage
from nestrl.agents.role import as_trained
from nestrl.agents.scripted import writes
from nestrl.agents.writing import usual_files
from nestrl.compute.local import core_count
from nestrl.engine.drafter import NgramDrafter
from nestrl.engine.example import EngineSampler, Example
from nestrl.engine.kv_cache import PrefixCache
from nestrl.engine.lora import Adapter
from nestrl.engine.model import load_model
from nestrl.store.exports import Weights
from nestrl.store.ledger import Meter
from nestrl.store.profiles import load_settings
from nestrl.types.records import Completion, Policy, Sampling, Tokens, ToolSpec, Trace, Usage
from nestrl.types.settings import Settings
from nestrl.types.task import Task

_KEPT_TOKENS = 8192
"""The size of the prefix cache, which holds the opening turns on each built-in task."""


def leave_cores_to_workers() -> None:
    """Limit torch's threads. On busy cores they wait for each other, and are slower than one."""
    torch.set_num_threads(max(1, core_count() // 4))


class LocalAgent:
    """One version of the weights. Its open conversations take each turn as one batch."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        adapter: Adapter | None,
        seed: int,
        prefix_cache: PrefixCache | None = None,
    ) -> None:
        leave_cores_to_workers()
        self.prefix_cache = prefix_cache or PrefixCache(_KEPT_TOKENS, drafter := NgramDrafter())
        """A later version of the weights may take this over, once these conversations end."""
        self.name = name
        self.examples: dict[str, Example] = {}
        """The finished conversations by episode, ready to train on."""
        self._settings = config = settings.agent
        self.scaffold = config.scaffold
        self._model = load_model(config.model, settings.device, settings.precision)
        self._adapter = adapter.snapshot() if adapter else None
        self._seed = seed
        syntax = Dialogue(config.model, role=config.role).syntax
        stop = syntax.stop
        self._how = Sampling(config.temperature, config.max_turn_tokens, stop, min_p=config.min_p)
        if config.role == "writer" and prefix_cache is None:
            # Conversations in one batch come to these files together, too late to draft each other.
            drafter.observe((syntax.write(call), 1) for call in writes(usual_files()))
        self._sampler: EngineSampler | None = None
        self._open = 0
        self._waiting: list[tuple[Tokens, Sampling, asyncio.Future[Completion]]] = []

    @classmethod
    def load(cls, name: str, weights: Weights, settings: Settings) -> Self:
        """An agent with saved weights, and with the role that they were trained for."""
        settings = load_settings(
            as_trained(settings, weights.folder), {"agent.model": weights.model}
        )
        model = load_model(weights.model, settings.device, settings.precision)
        folder = weights.adapter
        adapter = Adapter.load(folder, model.shapes, model.device) if folder else None
        return cls(name, settings, adapter, settings.seed)

    @contextmanager
    def join(self, task: Task, tools: Sequence[ToolSpec], meter: Meter) -> Iterator[Policy]:
        if self._sampler is None:
            self._sampler = self._model.sampler(self._adapter, self._seed, self.prefix_cache)
            self._seed += 1
        sampler = self._sampler

        async def complete(trace: Trace) -> tuple[Completion, Usage]:
            # Code is written greedily. It has fewer slips so, and a group shares all its tokens.
            how = replace(self._how, temperature=0) if policy.is_coding else self._how
            return await self._complete(meter, trace, how)

        policy = TokenPolicy(self._settings, task, tools, complete)
        self._open += 1
        try:
            yield policy
            if policy.dialogue.trace.sampled:
                self.examples[meter.episode] = Example.sampled_by(sampler, policy.dialogue.trace)
        finally:
            self._open -= 1
            if self._open:
                asyncio.get_running_loop().call_soon(self._sample_if_all_wait)
            else:
                self._sampler = None
                self.prefix_cache.trim()

    async def _complete(
        self, meter: Meter, trace: Trace, how: Sampling
    ) -> tuple[Completion, Usage]:
        loop = asyncio.get_running_loop()
        self._waiting.append((trace.tokens, how, future := loop.create_future()))
        # Not at once, so that episodes which start together have all joined.
        loop.call_soon(self._sample_if_all_wait)
        said = await future
        usage = cached_usage(trace, said)
        meter.charge(self._settings.model, usage)
        return said, usage

    def _sample_if_all_wait(self) -> None:
        self._waiting = [waiting for waiting in self._waiting if not waiting[-1].done()]
        if self._sampler is None or len(self._waiting) < self._open:
            return
        # Sorted, so that the order in which probes ended cannot change what is sampled.
        waiting, self._waiting = sorted(self._waiting, key=lambda one: tuple(one[0])), []
        for how in dict.fromkeys(how for _, how, _ in waiting):
            batch = [(prefix, future) for prefix, own, future in waiting if own == how]
            try:
                completions = self._sampler.sample([prefix for prefix, _ in batch], how)
            except Exception as error:
                for _, future in batch:
                    future.set_exception(error)
            else:
                for (_, future), completion in zip(batch, completions, strict=True):
                    future.set_result(completion)
