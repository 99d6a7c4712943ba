"""The agent that `--agent` or `--model` names, which may be a training run's checkpoint."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from nestrl.agent_env.context import Agent, RunContext
from nestrl.agents.catalog import AGENTS
from nestrl.agents.function import function_agent
from nestrl.agents.role import as_trained
from nestrl.outer.checkpoints import (
    SHIPPED_AGENTS,
    find_adapter,
    find_checkpoint,
    for_students,
    has_adapter,
    tinker_checkpoint,
    tinker_state,
)
from nestrl.outer.gpu_budget import claim_gpu
from nestrl.outer.tinker import SCHEME, open_tinker_agent
from nestrl.store.exports import RECORD, Weights, find_weights, has_tinkers_layout
from nestrl.store.models import needs_download
from nestrl.store.profiles import load_settings
from nestrl.store.user_module import reference_to
from nestrl.types.errors import UserError

AgentChoice = str | Callable[..., object]
"""What `--agent` takes, or a function from `messages` and `tools` to the next message."""


@asynccontextmanager
async def open_agent(
    ctx: RunContext, agent: AgentChoice | None, model: str | None, base_url: str | None
) -> AsyncIterator[Agent]:
    """Open an agent. Each kind imports its own heavy library, so that the others start quickly."""
    if model is not None and agent is None:
        from nestrl.agents.api import Endpoint

        endpoint = Endpoint(model, base_url, ctx.settings.api)
        try:
            yield endpoint
        finally:
            await endpoint.close()
    elif model is not None or agent is None:
        raise UserError("give either --agent (writer, recipe, a run and so on) or --model")
    elif base_url is not None:
        raise UserError("--base-url goes with --model, not with --agent")
    elif not isinstance(agent, str):
        yield function_agent(reference_to(agent), ctx.settings)
    elif key := next((key for key in AGENTS if fnmatchcase(agent, key)), None):
        yield AGENTS[key](agent, ctx.settings)
    elif agent.endswith(".py") and Path(agent).expanduser().is_file():
        raise UserError(f"--agent {agent}: name its function too, as in {agent}:act")
    elif path := tinker_path(ctx.home.root, agent):
        if not agent.startswith(SCHEME):
            ctx = replace(ctx, settings=as_trained(ctx.settings, find_checkpoint(ctx.home, agent)))
        async with open_tinker_agent(ctx, agent, path) as sampled_there:
            yield sampled_there
    else:
        # `local` is the warm start. A mistyped name is refused before torch loads.
        weights = None if agent == "local" else _agent_weights(ctx, agent)
        from nestrl.agents.local import LocalAgent
        from nestrl.outer.warm_start import warm_started

        claim_gpu(load_settings(ctx.settings, {"agent.model": weights.model} if weights else {}))
        if weights:
            yield LocalAgent.load(agent, weights, ctx.settings)
        else:
            yield LocalAgent(agent, ctx.settings, await warm_started(ctx), ctx.settings.seed)


def tinker_path(home: str | Path, name: str) -> str | None:
    """Where Tinker has an agent's weights, unless they can run here with no download."""
    if name.startswith(SCHEME):
        return name
    if (folder := tinker_checkpoint(home, name)) is None:
        return None
    fits = has_adapter(folder) and not has_tinkers_layout(folder)
    return None if fits and not needs_download(Weights.at(folder).model) else tinker_state(folder)


def _agent_weights(ctx: RunContext, name: str) -> Weights:
    """Find the weights. A checkpoint runs on `agent.model`, and any others name their own base."""
    weights = None if has_adapter(Path(name).expanduser()) else find_weights(name)
    if weights is None:
        folder = find_adapter(ctx.home, name)
        weights = Weights(folder, ctx.settings.agent.model, folder)
        if (folder / RECORD).is_file() or folder in SHIPPED_AGENTS.values():
            weights = Weights.at(for_students(folder, ctx.settings))
    if weights.is_student:
        raise UserError(f"--agent {name}: this is a student; use it with `nestrl predict`")
    if weights.adapter and has_tinkers_layout(weights.adapter):
        raise UserError(
            f"--agent {name}: the engine cannot run an adapter on these layers; give its "
            f"{SCHEME} path, serve its export with vLLM, or give its `nestrl export --merged`"
        )
    return weights
