"""Solutions from a larger model, which is given the same tools. Only right ones are kept."""

import asyncio
import itertools
from collections.abc import Sequence

from nestrl.agent.lab import Lab
from nestrl.agent.policies.api import Endpoint
from nestrl.rollouts.loop import final_answer
from nestrl.rollouts.prompt_format import ANSWER
from nestrl.rollouts.syntax import checked
from nestrl.tasks.rows import RowsFamily
from nestrl.types.errors import RunOverBudget
from nestrl.types.protocols import Policy
from nestrl.types.records import Message, Problem

MAX_CALLS = 8
_AT_ONCE = 8


async def ask_teacher(
    lab: Lab, model: str, base_url: str | None, family: RowsFamily, problems: Sequence[Problem]
) -> dict[str, list[list[str]]]:
    """Solutions by prompt. The teacher is never told a row's answer."""
    endpoint = Endpoint(model, base_url, lab.settings.api)
    meter = lab.ledger.meter(f"{lab.run.name}/teacher", None)
    solutions: dict[str, list[list[str]]] = {}
    waiting, ended = iter(problems), itertools.count(1)

    async def work() -> None:
        for problem in waiting:
            calls = await _solve(endpoint.policy((*family.specs, ANSWER), meter), family, problem)
            if calls is not None:
                solutions[problem.prompt] = calls
            lab.progress.update("asking the teacher", next(ended), len(problems))

    workers = [asyncio.create_task(work()) for _ in range(_AT_ONCE)]
    try:
        await asyncio.gather(*workers)
    except RunOverBudget as error:
        lab.progress.say(f"the teacher stops here: {error}")
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
        await endpoint.close()
    return solutions


async def _solve(policy: Policy, family: RowsFamily, problem: Problem) -> list[list[str]] | None:
    rows = family.rows
    brief = f"Use the tools, then call answer with the {rows.label} alone."
    brief += f" It is one of: {', '.join(rows.labels)}." if rows.labels else ""
    new = [Message("system", brief), Message("user", problem.prompt)]
    solution: list[list[str]] = []
    for _ in range(MAX_CALLS + 1):
        calls = [checked(call, (*family.specs, ANSWER)) for call in (await policy.act(new)).calls]
        if (answer := final_answer(calls)) is not None:
            is_right = family.score_answer(answer, problem.answer, problem.prompt) == 1
            return solution if is_right and len(solution) <= MAX_CALLS else None
        if not calls:
            break
        new = []
        for call in calls:
            if call.error:
                result = f"error: {call.error}"
            else:
                result = await asyncio.to_thread(family.run, None, call)
            new.append(Message("tool", result, call.id))
            # The student need not learn the teacher's slips.
            if not result.startswith("error: "):
                solution.append([call.name, *call.args.values()])
    return None
