"""A provider of compute: what it can run, what it costs, and its workers.

The provider NAME is the `PROVIDER` of `nestrl.compute.NAME`, or of a user's `nestrl_compute_NAME`.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol, Self

from nestrl.engine.processor import resolve_precision
from nestrl.inner.checks import Checks
from nestrl.jobs.client import JobClient
from nestrl.jobs.queue import Wanted
from nestrl.jobs.worker import OnDone
from nestrl.store.home import Home
from nestrl.store.kinds import find_kind
from nestrl.store.ledger import Ledger
from nestrl.types.errors import UserError
from nestrl.types.settings import Settings


@dataclass(frozen=True)
class Demand:
    """What one command wants of its workers."""

    home: Home
    settings: Settings
    ledger: Ledger
    say: Callable[[str], None]
    wanted: Wanted
    """The jobs that its workers take, so that a run neither pays for another's nor drops it."""
    on_done: OnDone = lambda job_id, result: None
    most_jobs: int | None = None
    """How many jobs the command can have at once, if that is few."""


class Workers(Protocol):
    """A command's workers. On exit they leave nothing running, and put their jobs back."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...

    def tend(self) -> None:
        """Raise if no job will ever run. It is called often while one waits, so it is quick."""


class Provider(Protocol):
    """A place where jobs run. A subclass needs only `workers`."""

    is_remote: bool = True
    """Whether its jobs run on other machines, which lack the user's families, tools and scorers."""
    rented: str | None = None
    """What it rents, if it costs money. It then needs a budget, and consent to send rows there."""
    takes_any_trainer: bool = False
    """Whether `nestrl worker` gives it the jobs of every trainer, and not only the settings'."""

    def workers(self, demand: Demand) -> Workers: ...

    def check(self, home: Home, settings: Settings) -> None:
        """Raise `UserError` for settings whose jobs it cannot run. It reaches no network."""
        return

    def usd_per_job(self, home: Home) -> tuple[float, str]:
        """An estimate, and what it goes by."""
        return 0.0, "nothing rented"

    def checks(self, settings: Settings) -> Checks:
        """What it needs of the machine that runs the command."""
        return {}

    def check_account(self, home: Home, settings: Settings) -> str:
        """For `doctor`, ask the service that it rents from whatever is free to ask."""
        return "not asked"


def find_provider(name: str) -> Provider:
    known = ["local", "ray", "runpod"]
    found: Provider = find_kind("compute", name, "nestrl.compute", "PROVIDER", known)
    return found


def is_paid(settings: Settings) -> bool:
    """Whether a command rents machines. With no workers it leaves that to `nestrl worker`."""
    return bool(find_provider(settings.compute).rented) and settings.workers != 0


def require_job_budget(home: Home, settings: Settings, jobs: int | None = None) -> None:
    """Refuse to rent with no budget. A command that knows its number of `jobs` asks early."""
    provider = find_provider(settings.compute)
    if provider.rented and settings.budget_usd is None:
        usd, basis = provider.usd_per_job(home)
        total = f" and ${usd * jobs:,.2f} for {jobs}" if jobs else ""
        raise UserError(
            f"pods cost money: about ${usd:.2f} a job{total}, going by {basis}; "
            "give --budget-usd (budget_usd in the settings) to cap it"
        )


def with_precision(settings: Settings) -> Settings:
    """The settings with their precision resolved. Jobs carry it, so no worker chooses its own."""
    precision = settings.precision
    if find_provider(settings.compute).is_remote and precision in ("auto", None):
        # Other machines' processors are not known here.
        precision = "fp32" if settings.device == "cpu" else "bf16"
    return settings.model_copy(update={"precision": resolve_precision(precision, settings.device)})


def new_workers(demand: Demand) -> Workers:
    require_job_budget(demand.home, demand.settings)
    return find_provider(demand.settings.compute).workers(demand)


@contextmanager
def open_jobs(
    home: Home,
    settings: Settings,
    ledger: Ledger,
    say: Callable[[str], None],
    most_jobs: int | None = None,
) -> Iterator[JobClient]:
    """Yield a client whose jobs the command's own workers run, or else `nestrl worker`."""
    provider = find_provider(settings.compute)
    provider.check(home, settings)
    settings = with_precision(settings)
    jobs = JobClient(home, settings, lambda: None, provider.is_remote)
    with ExitStack() as stack:
        stack.callback(jobs.withdraw_abandoned)
        if settings.workers != 0:
            demand = Demand(home, settings, ledger, say, jobs.awaits, most_jobs=most_jobs)
            jobs.owner = ledger.run
            jobs.tend_workers = stack.enter_context(new_workers(demand)).tend
        elif provider.rented and settings.budget_usd is not None:
            raise UserError(
                "--budget-usd cannot cap the pods of another command; leave workers unset, "
                "or cap `nestrl worker` itself and use --set compute=local here"
            )
        else:
            say(f"jobs will wait for `nestrl worker --home {home.root}`")
        yield jobs
