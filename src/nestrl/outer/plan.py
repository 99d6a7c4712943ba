"""The checks that a training run passes before any model loads, and what it should cost."""

import logging
import math

from nestrl.agent_env.reward import load_function
from nestrl.compute.provider import find_provider, is_paid, require_job_budget
from nestrl.outer.checkpoints import newest_checkpoint, require_same_run
from nestrl.outer.curriculum import training_tasks
from nestrl.outer.methods import method_versions
from nestrl.outer.trainer import find_agent_trainer
from nestrl.rollouts.students import check_task
from nestrl.store.files import read_lines
from nestrl.store.home import Home
from nestrl.store.ledger import spends
from nestrl.types.errors import Fault, UserError
from nestrl.types.settings import Settings, own_methods
from nestrl.types.strict import Strict
from nestrl.types.task import Task


def checked_plan(
    home: Home, name: str, settings: Settings, origin: str | None, is_dry: bool = False
) -> list[Task]:
    """Check a run, and return the tasks that it will train on."""
    if settings.agent.temperature == 0:
        raise UserError("agent.temperature: training needs varied episodes; set it above 0")
    if settings.reward.function:
        load_function(settings.reward.function)
    own = sorted(own_methods(settings).keys() & {"outer.algo.type", "outer.loss.type"})
    if own and settings.outer.trainer != "embedded":
        raise UserError(f"{own[0]}: your own function needs outer.trainer=embedded")
    method_versions(settings)
    trainer = find_agent_trainer(settings)
    trainer.check(settings)
    find_provider(settings.compute).check(home, settings)
    if not is_dry:
        require_training_budget(home, name, settings)
    run, tasks = home.run(name), training_tasks(settings)
    require_same_run(run, settings, tasks, origin)
    if origin and not newest_checkpoint(run):
        trainer.find_origin(home, origin)
    try:
        for task in tasks:
            check_task(task, settings.students)
    except Fault as fault:
        if not is_dry:
            raise
        # The estimate needs no network.
        logging.getLogger(__name__).warning("the students are unchecked: %s", fault)
    return tasks


class Estimate(Strict):
    usd_per_step: float
    basis: str
    spent_usd: float
    steps_done: int
    steps_in_budget: int | None
    """The steps that the rest of the budget buys, or null with no budget or no cost."""
    unknown_prices: tuple[str, ...]
    """The settings that the run needs before it starts."""


def require_budget(home: Home, settings: Settings, episodes: int) -> None:
    """Refuse a command that would pay for so many episodes with no budget."""
    if is_paid(settings):
        require_job_budget(home, settings, episodes)


def require_training_budget(home: Home, name: str, settings: Settings) -> None:
    """Refuse a paid run that has no budget, or lacks a price that it needs to keep one."""
    if not (is_paid(settings) or find_agent_trainer(settings).price(settings)):
        return
    found = estimate(home, name, settings)
    prices = " ".join(f"--set {key}=X" for key in found.unknown_prices)
    if settings.budget_usd is None:
        raise UserError(
            f"this run costs money: about {_cost_to_come(found, settings)}; give --budget-usd "
            "(budget_usd in the settings) to cap it" + (prices and f", and the prices: {prices}")
        )
    if prices:
        raise UserError(
            f"--budget-usd cannot be kept without the prices for {settings.agent.model}; "
            f"give {prices}"
        )


def estimate(home: Home, name: str, settings: Settings) -> Estimate:
    own = [spend for spend in spends(home.ledger) if spend.run == name]
    spent, done = sum(spend.usd for spend in own), len(read_lines(home.run(name) / "steps.jsonl"))
    price = find_agent_trainer(settings).price(settings)
    if done and spent and not any(spend.unpriced for spend in own):
        usd, basis = spent / done, f"this run's {done} steps so far"
    else:
        provider = find_provider(settings.compute)
        costs = [provider.usd_per_job(home)] if provider.rented else []
        costs += [(price.usd, price.basis)] if price else []
        usd = sum(usd for usd, _ in costs) * settings.outer.groups * settings.outer.group_size
        basis = " and ".join(basis for _, basis in costs) or "nothing rented"
    left = None if settings.budget_usd is None else max(0.0, settings.budget_usd - spent)
    return Estimate(
        usd_per_step=usd,
        basis=basis,
        spent_usd=spent,
        steps_done=done,
        steps_in_budget=math.floor(left / usd) if left is not None and usd else None,
        unknown_prices=price.unknown if price else (),
    )


def describe_estimate(found: Estimate, settings: Settings) -> str:
    if not found.usd_per_step:
        return "It costs nothing."
    lines = [f"About {_cost_to_come(found, settings)}."]
    if found.steps_in_budget is not None:
        spent = f", less the ${found.spent_usd:.2f} spent," if found.spent_usd else ""
        lines.append(f"${settings.budget_usd:g}{spent} buys about {found.steps_in_budget} steps.")
    if settings.budget_usd is None:
        lines.append("It needs --budget-usd to start.")
    if found.unknown_prices:
        lines.append(f"Unknown, and needed to start: {', '.join(found.unknown_prices)}.")
    return "\n".join(lines)


def _cost_to_come(found: Estimate, settings: Settings) -> str:
    usd, rest = found.usd_per_step, max(0, settings.outer.steps - found.steps_done)
    return f"${usd:.2f} a step, going by {found.basis}: ${rest * usd:,.2f} for the {rest} to come"
