"""What a training step should cost, and so how many steps a budget buys."""

import math

from nestrl.compute.runpod.ladder import measured_rungs
from nestrl.report.costs import spends
from nestrl.store.files import read_lines
from nestrl.store.home import Home
from nestrl.types.errors import UserError
from nestrl.types.settings import Settings
from nestrl.types.strict import Strict

# An ai-trains-ai run cost about $24 for a step of 40 episodes, and $0.13 to $0.37 for a job.
_PUBLISHED_USD_PER_EPISODE = 0.60
_PUBLISHED_USD_PER_JOB = 0.25
# A guess at an episode of eight turns. Each turn reads the whole conversation again.
_TOKENS_PER_EPISODE = {"prefill": 60_000, "sample": 5_000, "train": 12_000}


class Estimate(Strict):
    usd_per_step: float
    basis: str
    spent_usd: float
    steps_done: int
    steps_in_budget: int | None
    """Further steps that the rest of the budget buys. Null with no budget, or if steps are free."""
    unknown_prices: tuple[str, ...]
    """Settings that a run with a budget needs."""


def unknown_prices(settings: Settings) -> tuple[str, ...]:
    prices = _tinker_prices(settings).items()
    return tuple(f"tinker.usd_per_million_{use}" for use, usd in prices if usd is None)


def require_prices(settings: Settings) -> None:
    if settings.budget_usd is not None and (unknown := unknown_prices(settings)):
        raise UserError(
            f"--budget-usd cannot be kept without Tinker's prices for {settings.agent.model}; "
            f"give {' '.join(f'--set {key}=X' for key in unknown)}"
        )


def estimate(home: Home, name: str, settings: Settings) -> Estimate:
    own = [spend for spend in spends(home.ledger) if spend.run == name]
    spent, done = sum(spend.usd for spend in own), len(read_lines(home.run(name) / "steps.jsonl"))
    if done and spent and not any(spend.unpriced for spend in own):
        usd, basis = spent / done, f"this run's {done} steps so far"
    else:
        usd, basis = _per_episode(home, settings)
        usd *= settings.outer.groups * settings.outer.group_size
    left = None if settings.budget_usd is None else max(0.0, settings.budget_usd - spent)
    return Estimate(
        usd_per_step=usd,
        basis=basis,
        spent_usd=spent,
        steps_done=done,
        steps_in_budget=math.floor(left / usd) if left is not None and usd else None,
        unknown_prices=unknown_prices(settings),
    )


def describe_estimate(found: Estimate, settings: Settings) -> str:
    if not found.usd_per_step:
        return "It costs nothing."
    rest = max(0, settings.outer.steps - found.steps_done)
    lines = [
        f"About ${found.usd_per_step:.2f} a step, going by {found.basis}: "
        f"${rest * found.usd_per_step:,.2f} for the {rest} to come."
    ]
    if found.steps_in_budget is not None:
        spent = f", less the ${found.spent_usd:.2f} spent," if found.spent_usd else ""
        lines.append(f"${settings.budget_usd:g}{spent} buys about {found.steps_in_budget} steps.")
    if found.unknown_prices:
        lines.append(f"Unknown, and needed with a budget: {', '.join(found.unknown_prices)}.")
    return "\n".join(lines)


def _per_episode(home: Home, settings: Settings) -> tuple[float, str]:
    usd, bases = 0.0, []
    if settings.compute == "runpod":
        measured = [rung.usd_per_job for rung in measured_rungs(home) if rung.usd_per_job]
        usd += measured[0] if measured else _PUBLISHED_USD_PER_JOB
        bases.append("ladder.json's best rung" if measured else "the published cost of a job")
    if unknown_prices(settings):
        usd += _PUBLISHED_USD_PER_EPISODE - _PUBLISHED_USD_PER_JOB
        bases.append("ai-trains-ai's bill in place of Tinker's prices")
    elif prices := _tinker_prices(settings):
        usd += sum((price or 0) * _TOKENS_PER_EPISODE[use] / 1e6 for use, price in prices.items())
        bases.append(f"Tinker's prices at {sum(_TOKENS_PER_EPISODE.values()):,} tokens an episode")
    return usd, " and ".join(bases) or "nothing rented"


def _tinker_prices(settings: Settings) -> dict[str, float | None]:
    if settings.outer.trainer != "tinker":
        return {}
    return {use: getattr(settings.tinker, f"usd_per_million_{use}") for use in _TOKENS_PER_EPISODE}
