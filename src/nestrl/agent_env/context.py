"""What the episodes of one run share."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from nestrl.agent_env.reward import load_function
from nestrl.compute.provider import open_jobs
from nestrl.engine.allocator import reuse_freed_memory
from nestrl.engine.processor import uses_gpu
from nestrl.jobs.client import JobClient
from nestrl.sandbox.selftest import require_sandbox
from nestrl.store.home import Home
from nestrl.store.ledger import Ledger, Meter
from nestrl.types.records import Policy, Progress, ToolSpec
from nestrl.types.settings import Scaffold, Settings
from nestrl.types.task import Task


class Agent(Protocol):
    """Whoever plays episodes. `agents.scripted.PolicyAgent` makes one from a plain policy."""

    @property
    def name(self) -> str: ...

    @property
    def scaffold(self) -> Scaffold:
        """The scaffold that it starts from, unless the settings say otherwise."""

    def join(
        self, task: Task, tools: Sequence[ToolSpec], meter: Meter
    ) -> AbstractContextManager[Policy]:
        """A policy for one conversation. An agent that calls a model charges it to `meter`."""


def endpoint_of(agent: Agent) -> str | None:
    """Where the agent is sampled, for a manifest. One that is not sampled here has a `url`."""
    return getattr(agent, "url", None)


@dataclass(frozen=True)
class RunContext:
    settings: Settings
    home: Home
    run: Path
    jobs: JobClient
    ledger: Ledger
    progress: Progress
    _said: set[str] = field(default_factory=set)

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.progress.say(text)


@contextmanager
def open_run(
    home: Home,
    settings: Settings,
    run: Path | str,
    progress: Progress,
    most_jobs: int | None = None,
) -> Iterator[RunContext]:
    """`run` is the run's folder, or the kind of run to name a new one after."""
    reuse_freed_memory()
    run = home.new_run(run) if isinstance(run, str) else run
    home.require_writable()
    if settings.sandbox.enabled:
        require_sandbox()
    if settings.device == "cuda":
        uses_gpu(settings.device)
    if settings.reward.function:
        load_function(settings.reward.function)
    ledger = Ledger(home.ledger, run.name, settings.budget_usd)
    with home.in_use(run), open_jobs(home, settings, ledger, progress.say, most_jobs) as jobs:
        if most_jobs and not jobs.is_remote:
            jobs.warm_up()  # Its few workers load while the task is checked.
        yield RunContext(jobs.settings, home, run, jobs, ledger, progress)
