"""The flags that commands share, and how results are printed."""

import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO, TypedDict

from typer import Exit, Option

if TYPE_CHECKING:
    from nestrl.types.records import Progress
    from nestrl.types.settings import Settings

_PANEL = "Shared options"
_STOPPED = "Stopped. Repeat the command: a training run resumes, and no finished job runs again."


def _shared(*names: str, text: str, **more: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=_PANEL, show_default=False, **more)


TaskName = Annotated[str, Option("--task", help="A built-in task's name, or a task file.")]
TaskNames = Annotated[
    list[str] | None, Option("--task", help="A name, a task file or a folder of them. Repeatable.")
]
AgentName = Annotated[
    str | None,
    Option(
        "--agent",
        help="writer, trained, local, recipe, inferrer, explorer, FILE.py:FUNC, RUN[@STEP], "
        "a folder or a Hub name.",
    ),
]
ModelName = Annotated[str | None, Option("--model", help="A model on OpenRouter or --base-url.")]
BaseUrl = Annotated[str | None, Option("--base-url", help="Any OpenAI-compatible endpoint.")]
Budget = Annotated[float | None, Option(min=0, help="A hard cap on what pods cost. They need one.")]
Force = Annotated[
    bool, Option("--force", help="Replace the output, even if you made or edited it.")
]


class RunArguments(TypedDict):
    """The arguments that every function of the API takes."""

    settings: "Settings"
    home: Path
    progress: "Progress"


@dataclass(frozen=True)
class Common:
    """The flags of every command."""

    profile: Annotated[
        str | None,
        _shared(text="nano (the default), writer, cpu, gpu, cloud, or a file that extends one."),
    ] = None
    assignments: Annotated[
        list[str] | None, _shared("--set", text="Change any setting.", metavar="KEY=VALUE")
    ] = None
    home: Annotated[Path, _shared(text="The folder of runs, ./runs unless given.")] = Path("runs")
    seed: Annotated[int | None, _shared(text="Seeds the agent and the jobs.")] = None
    no_sandbox: Annotated[
        bool, _shared("--no-sandbox", text="Run workspace code unconfined. Only if you trust it.")
    ] = False
    trust: Annotated[
        bool, _shared("--trust", text="Let a folder from another home choose code and compute.")
    ] = False
    as_json: Annotated[bool, _shared("--json", text="Print one JSON object.")] = False
    out: TextIO = field(init=False, default_factory=lambda: sys.stdout)

    def settings(
        self, flags: Mapping[str, Any] | None = None, base: "Settings | None" = None
    ) -> "Settings":
        """Resolve the settings. `flags` are those with a flag of their own, or None."""
        from nestrl.store.profiles import load_settings, parse_assignments, with_profile
        from nestrl.types.settings import Settings

        given = {**self._flags(), **(flags or {})}
        overrides = {key: value for key, value in given.items() if value is not None}
        start = base or load_settings()
        if self.profile:
            start = with_profile(base or Settings(), self.profile)
        return load_settings(start, overrides | parse_assignments(self.assignments or []))

    @contextmanager
    def running(self, settings: "Settings") -> Iterator[RunArguments]:
        """Show progress on the terminal while a function of the API runs."""
        from nestrl.console.progress import ConsoleProgress

        with ConsoleProgress() as progress:
            yield {"settings": settings, "home": self.home, "progress": progress}

    def show(self, result: Any, text: str, failed: bool = False) -> None:
        """Print the result, or the text. If the work `failed`, the command then exits with 1."""
        if self.as_json:
            from pydantic_core import to_jsonable_python

            text = json.dumps(to_jsonable_python(result))
        print(text, file=self.out, flush=True)
        if failed:
            raise Exit(1)

    def _flags(self) -> dict[str, Any]:
        return {"seed": self.seed, "sandbox.enabled": False if self.no_sandbox else None}


@dataclass(frozen=True)
class Playing(Common):
    """The flags of the commands that play episodes."""

    scaffold: Annotated[
        str | None,
        _shared(text="The first files: blank, starter or a folder. Else the agent's own."),
    ] = None
    instructions: Annotated[
        str | None, _shared(text="Your own INSTRUCTIONS.md for the agent.", metavar="FILE")
    ] = None
    reward: Annotated[
        str | None, _shared(text="Your own reward for an episode.", metavar="FILE.py:FUNC")
    ] = None
    budget_usd: Annotated[
        float | None,
        _shared(text="Cap the run's spend. Pods and Tinker need it; $20 for API calls."),
    ] = None
    episode_budget_usd: Annotated[
        float | None, _shared(text="End an episode past this spend, $1 unless given.")
    ] = None

    def _flags(self) -> dict[str, Any]:
        return super()._flags() | {
            "episode.scaffold": self.scaffold,
            "episode.instructions": self.instructions,
            "reward.function": self.reward,
            "budget_usd": self.budget_usd,
            "episode.budget_usd": self.episode_budget_usd,
        }


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Turn the fields of a command's first parameter, a dataclass, into flags."""
    first, *own = inspect.signature(command).parameters.values()
    shared = inspect.signature(first.annotation).parameters

    @functools.wraps(command)
    def run(**values: Any) -> None:
        options = first.annotation(**{name: values.pop(name) for name in shared})
        try:
            # The user's own code may print.
            with redirect_stdout(sys.stderr if options.as_json else sys.stdout):
                command(options, **values)
        except KeyboardInterrupt:
            if issubclass(first.annotation, Playing):
                print(_STOPPED, file=sys.stderr)
            raise

    parameters = [*own, *shared.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
