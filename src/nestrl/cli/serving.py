"""Commands that use what was trained."""

import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import nestrl
from nestrl.cli.options import Common, Force

Run = Annotated[
    str, Argument(help="A run's name or folder, latest for the newest tune, or an export.")
]
Tools = Annotated[
    Path | None, Option(help="The student's tools file. A run knows its own; an export does not.")
]


def predict(
    options: Common,
    run: Run,
    given: Annotated[
        str | None, Argument(metavar="[TEXT|FILE]", help="A text, or a data file of rows.")
    ] = None,
    text: Annotated[str | None, Option(help="A text, even if it looks like a file name.")] = None,
    out: Annotated[Path | None, Option(help="NAME.predictions.SUFFIX unless given.")] = None,
    inputs: Annotated[
        list[str] | None, Option("--input", help="A column in place of each of the student's.")
    ] = None,
    tools: Tools = None,
    force: Force = False,
) -> None:
    """Answer a text, or add a prediction and a confidence to each row of a file."""
    from nestrl.console.progress import ConsoleProgress
    from nestrl.console.text import table
    from nestrl.serving import predict as use
    from nestrl.serving.predictor import Predictor
    from nestrl.types.strict import printable

    if (given is None) == (text is None):
        raise nestrl.UserError("give one text in quotes, or one file")
    if given is not None and (file := use.as_file(given)):
        out = use.choose_out(file, out, force)
        with Predictor(run, tools, **_shared(options)) as student, ConsoleProgress() as bars:
            made = use.predict_file(student, file, out, inputs or (), force, bars)
        notes = [("note", note) for note in made.notes]
        options.show(made, table([("rows", made.rows), *notes, ("file", made.out)]))
        return
    if out or inputs:
        raise nestrl.UserError("--out and --input go with a file, and none exists; check its path")
    (one,) = use.predict(run, given or text or "", tools=tools, **_shared(options))
    sure = "" if one.confidence is None else f"  (confidence {one.confidence:.2f})"
    options.show(one, printable("(no answer)" if one.prediction is None else one.prediction) + sure)


def serve(
    options: Common,
    run: Run,
    host: Annotated[str, Option(help="Any but loopback needs NESTRL_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    tools: Tools = None,
) -> None:
    """Serve a student behind OpenAI's chat API, until Ctrl-C."""
    from nestrl.console.progress import ConsoleProgress
    from nestrl.serving.predictor import Predictor
    from nestrl.serving.serve import chat_app, key_for
    from nestrl.serving.server import run_app
    from nestrl.types.strict import printable

    key = key_for(host)
    with Predictor(run, tools, **_shared(options)) as student:
        app = chat_app(student, key, ConsoleProgress().say)
        with run_app(app, host, port, "--host or --port") as origin:
            facts = {"url": f"{origin}/v1", "model": student.name, "needs_key": key is not None}
            behind = ", behind NESTRL_API_KEY" if key else ""
            options.show(facts, printable(f"Serving {student.name} at {origin}/v1{behind}"))
            while True:
                time.sleep(1)


def export(
    options: Common,
    run: Annotated[str, Argument(help="A run, latest, RUN@STEP, or an adapter from Tinker.")],
    out: Annotated[Path | None, Option(help="exports/RUN unless given.")] = None,
    merged: Annotated[bool, Option("--merged", help="A whole model, not an adapter.")] = False,
    gguf: Annotated[bool, Option("--gguf", help="Add a file for llama.cpp and Ollama.")] = False,
    rows: Annotated[int | None, Option(min=0, help="Check it on only this many rows.")] = None,
    force: Force = False,
) -> None:
    """Write a student or an agent with its model card, and score it in plain transformers."""
    from transformers.utils.logging import disable_progress_bar

    from nestrl.console.progress import ConsoleProgress
    from nestrl.console.text import table

    disable_progress_bar()
    with ConsoleProgress() as bars:
        asked: dict[str, Any] = {"merged": merged, "gguf": gguf, "rows": rows, "force": force}
        made = nestrl.export(run, out, **asked, progress=bars, **_shared(options))
    form = "merged with" if merged else "an adapter for"
    lines: list[tuple[str, str]] = [(made.kind, f"{form} {made.base_model}")]
    if made.rows and made.score is None:
        lines.append(("reloaded", f"{made.same_answers} of {made.rows} answers the same"))
    elif made.rows:
        what = "sealed rows" if made.kind == "student" else "tasks' first turns, as a probability"
        lines += [
            ("in the run", f"{made.score:.3f} on {made.rows} {what}"),
            ("reloaded", f"{made.reloaded_score:.3f}, with {made.same_answers} answers the same"),
        ]
    if made.llama_cpp_same_answers is not None:
        lines.append(("in llama.cpp", f"{made.llama_cpp_same_answers} answers the same"))
    notes = [("note", note) for note in made.notes]
    options.show(made, table([*lines, *notes, ("folder", made.out)]))


def _shared(options: Common) -> dict[str, Any]:
    return {"device": options.settings().device, "home": options.home, "trust": options.trust}


COMMANDS = (predict, serve, export)
