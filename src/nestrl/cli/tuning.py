"""The command that tunes a student on the user's data."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, confirm, echo

import nestrl
from nestrl.cli.options import AgentName, BaseUrl, ModelName, Playing


def tune(
    options: Playing,
    file: Annotated[Path, Argument(help="Your rows: CSV, TSV, JSON Lines, JSON, Parquet or xlsx.")],
    inputs: Annotated[
        list[str] | None, Option("--input", help="A column to read. Repeat for more.")
    ] = None,
    label: Annotated[str | None, Option(help="The column of labels or answers.")] = None,
    test: Annotated[Path | None, Option(help="Rows to score on, and never to train on.")] = None,
    tools: Annotated[Path | None, Option(help="A Python file of functions to call.")] = None,
    student: Annotated[str | None, Option(help="A Hugging Face name or a folder.")] = None,
    scorer: Annotated[
        str | None, Option(help="label, exact, numeric, json, tags, calls or FILE.py:FUNC.")
    ] = None,
    schema: Annotated[Path | None, Option(help="A JSON schema that answers keep to.")] = None,
    rubric: Annotated[
        str | None,
        Option(help="A reward in TRL's form, for rows with no label.", metavar="FILE.py:FUNC"),
    ] = None,
    judge: Annotated[
        str | None,
        Option(help="An API model that ranks replies, to the same end.", metavar="MODEL"),
    ] = None,
    minutes: Annotated[
        float | None, Option(help="The most time to plan for; 9 unless given.")
    ] = None,
    teacher: Annotated[
        str | None, Option(help="A model that shows how to use the tools.", metavar="MODEL")
    ] = None,
    examples: Annotated[
        Path | None, Option(help="A few rows whose `calls` column shows that too.")
    ] = None,
    agent: AgentName = None,
    model: ModelName = None,
    base_url: BaseUrl = None,
    yes: Annotated[bool, Option("--yes", help="Agree to send rows to a remote model.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the file and student, and stop.")
    ] = False,
) -> None:
    """Tune a small model on your rows, and say how good it is. The profile is cpu unless given."""
    from nestrl.console.text import describe_tune
    from nestrl.tuning.request import Request

    settings = options.settings(base=None if options.profile else nestrl.load_settings("cpu"))
    given: dict[str, Any] = {"inputs": inputs or (), "label": label, "test": test, "scorer": scorer}
    given |= {"schema": schema, "rubric": rubric, "tools": tools, "examples": examples}
    given |= {"judge": judge, "teacher": teacher, "agent": agent, "model": model}
    given |= {"base_url": base_url}
    notice = Request(file, **given).notice(settings, options.home)
    agree = notice is not None and not dry_run and _agrees(f"{notice}.", yes)
    with options.running(settings) as run:
        result = nestrl.tune(
            file, **given, student=student, minutes=minutes, agree=agree, dry_run=dry_run, **run
        )
    options.show(result, describe_tune(result), failed=result.outcome == "fault")


def _agrees(notice: str, yes: bool) -> bool:
    if not yes and not (sys.stdin and sys.stdin.isatty()):
        return False
    echo(notice, err=True)
    return yes or confirm("Send them?", err=True)


COMMANDS = (tune,)
