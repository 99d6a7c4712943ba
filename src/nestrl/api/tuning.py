"""The function behind `nestrl tune`."""

from collections.abc import Sequence
from pathlib import Path

from nestrl.agent_env.context import open_run
from nestrl.api.blocking import finish
from nestrl.console.progress import Silent
from nestrl.store.home import Home
from nestrl.store.profiles import load_settings
from nestrl.types.errors import UserError
from nestrl.types.records import Progress
from nestrl.types.settings import Settings
from nestrl.types.tuning import TuneResult


def tune(
    file: str | Path,
    *,
    inputs: Sequence[str] | str = (),
    label: str | None = None,
    test: str | Path | None = None,
    schema: str | Path | None = None,
    rubric: str | None = None,
    judge: str | None = None,
    minutes: float | None = None,
    tools: str | Path | None = None,
    student: str | None = None,
    scorer: str | None = None,
    teacher: str | None = None,
    examples: str | Path | None = None,
    agent: str | None = None,
    model: str | None = None,
    base_url: str | None = None,
    agree: bool = False,
    dry_run: bool = False,
    settings: Settings | None = None,
    home: str | Path = "runs",
    progress: Progress | None = None,
) -> TuneResult:
    """Tune a student on the rows of `file`, and score it on rows that it has not seen.

    Rows go to a remote `model`, `teacher` or `judge` only with `agree`.
    The profile is `cpu` unless `settings` are given.
    """
    from nestrl.tuning import run
    from nestrl.tuning.preparation import prepare
    from nestrl.tuning.request import Request

    settings = settings or load_settings("cpu")
    if student:
        settings = load_settings(settings, {"students.small": student})
    if minutes is not None:
        settings = load_settings(settings, {"tune.minutes": minutes})
    request = Request(
        Path(file).expanduser(),
        inputs=[inputs] if isinstance(inputs, str) else inputs,
        label=label,
        test=_path(test),
        scorer=scorer,
        schema=_path(schema),
        rubric=rubric,
        judge=judge,
        tools=_path(tools),
        examples=_path(examples),
        teacher=teacher,
        agent=agent,
        model=model,
        base_url=base_url,
    )
    data = prepare(request, settings)
    if dry_run:
        return run.read_only(data, settings)
    if (notice := request.notice(settings, home)) and not agree:
        raise UserError(f"{notice}, which you have not agreed to; give --yes to agree")
    with open_run(Home(home), settings, "tune", progress or Silent(), most_jobs=3) as ctx:
        return finish(run.tune(ctx, request, data))


def _path(name: str | Path | None) -> Path | None:
    return None if name is None else Path(name).expanduser()
