"""The agents that `--agent` can name. Any other name is taken for a local model's weights."""

from collections.abc import Callable

from nestrl.agent_env.context import Agent
from nestrl.agents.explorer import explorer
from nestrl.agents.function import function_agent
from nestrl.agents.scripted import recipe
from nestrl.agents.writing import inferrer
from nestrl.types.settings import Settings

AGENTS: dict[str, Callable[[str, Settings], Agent]] = {
    "recipe": lambda name, settings: recipe(settings.recipe),
    "explorer": lambda name, settings: explorer(settings.recipe),
    "inferrer": lambda name, settings: inferrer(settings.recipe),
    "*.py:*": function_agent,
}
"""How to make each agent, which brings its own scaffold and limits. A key may be a glob pattern."""
