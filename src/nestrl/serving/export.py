"""`nestrl export`: a student or an agent as a folder that needs neither its home nor nestrl."""

from pathlib import Path
from typing import Any, Literal

from nestrl.agents.role import as_trained, save_role
from nestrl.console.progress import Silent
from nestrl.outer.checkpoints import stored_settings
from nestrl.outer.curriculum import training_tasks
from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.serving import folder as files
from nestrl.serving.card import model_card
from nestrl.serving.source import RESTORE, Source, downloaded, find_source
from nestrl.store.exports import RECORD, Weights, has_tinkers_layout
from nestrl.store.files import mark_as_ours, new_folder, write_json, write_text
from nestrl.store.formats import as_record
from nestrl.store.home import read_manifest
from nestrl.store.models import SHIPPED
from nestrl.store.profiles import load_settings
from nestrl.store.runs import TINKER_STATE
from nestrl.tasks.catalog import built_in_tasks
from nestrl.tasks.families import CORE, built_in_family
from nestrl.types.errors import UserError
from nestrl.types.records import Progress
from nestrl.types.results import Interval
from nestrl.types.strict import Strict
from nestrl.types.task import Task

_OTHER_DECODING = (
    "llama.cpp gave some other answers: it computes in 16 bits, and is not kept to the labels or "
    "tags unless a request gives it a grammar"
)


class Exported(Strict):
    out: Path
    kind: Literal["student", "agent"]
    merged: bool
    base_model: str
    rows: int = 0
    """How many sealed rows, or an agent's tasks, the two scores are on."""
    score: float | None = None
    """The score of the run's own weights."""
    reloaded_score: float | None = None
    """The score of the export, in plain transformers."""
    reloaded_ci: Interval | None = None
    same_answers: int | None = None
    gguf: bool = False
    llama_cpp_same_answers: int | None = None
    """How many of the rows' answers llama.cpp gave too, if it is installed."""
    notes: tuple[str, ...] = ()


def export(
    run: str | Path,
    out: str | Path | None = None,
    *,
    merged: bool = False,
    gguf: bool = False,
    rows: int | None = None,
    force: bool = False,
    trust: bool = False,
    device: str = "cpu",
    home: str | Path = "runs",
    progress: Progress | None = None,
) -> Exported:
    """Write a PEFT adapter or a merged model, if it gives the run's answers on `rows` rows.

    With `gguf`, the folder also gets the model as one file for llama.cpp and Ollama.
    """
    progress = progress or Silent()
    with downloaded(run, home, trust, progress) as name:
        source = find_source(name, home, trust)
        _require_exportable(source, run)
        return _export(source, out, merged, gguf, rows, force, device, progress)


def _export(
    source: Source,
    out: str | Path | None,
    merged: bool,
    gguf: bool,
    rows: int | None,
    force: bool,
    device: str,
    progress: Progress,
) -> Exported:
    weights, is_student = source.weights, source.weights.is_student
    is_tinkers = has_tinkers_layout(weights.folder)
    default = Path("exports", source.name.replace("/", "-") + "-merged" * merged + "-gguf" * gguf)
    out = Path(out or default).expanduser().resolve()
    files.require_out(out, weights, force)
    settings = None if is_student or not source.run else stored_settings(source.run)
    settings, tasks = as_trained(settings or load_settings(), weights.folder), _tasks(source)
    is_checked = bool(tasks) and rows != 0 and not is_tinkers
    if is_student and is_checked:
        source.require_trust(tasks[0])
    weights.require_same_base()
    form = (
        PromptFormat.from_json(weights.saved_format(), weights.model)
        if is_student
        else files.agent_format(weights.model, settings, tasks[0])
    )
    if gguf:
        from nestrl.serving.gguf_file import require_gguf

        require_gguf(form)
    notes = [] if is_checked else ["it was not scored again"]
    if form.rows and form.rows.tools:
        notes.append("the tools file is not copied, as it may hold a secret; give it with --tools")
    with new_folder(out) as folder:
        if is_tinkers:
            from nestrl.serving import tinker

            (tinker.write_merged_shards if merged else tinker.write_fused)(weights, folder)
        else:
            (files.write_merged if merged else files.write_adapter)(weights, folder)
        files.write_format(form, is_student, folder)
        save_role(folder, settings.agent)
        if gguf:
            files.write_for_llama_cpp(weights, form, folder)
        scores: dict[str, Any] = {}
        if is_checked:
            from nestrl.serving.check import check_export

            scores = check_export(source, tasks, form, Weights.at(folder), rows, device, progress)
            if gguf and "llama_cpp_same_answers" not in scores:
                notes.append("llama-server is not on PATH, so the GGUF file was not checked")
            if scores.get("llama_cpp_same_answers", scores["rows"]) < scores["rows"]:
                notes.append(_OTHER_DECODING)
        result = Exported(
            out=out,
            kind="student" if is_student else "agent",
            merged=merged,
            gguf=gguf,
            base_model=files.hub_name(weights.model) or Path(weights.model).name,
            notes=tuple(notes),
            **scores,
        )
        record = result.model_dump(mode="json", exclude={"out"})
        if is_student and tasks and built_in_family(tasks[0].family):
            record["family"] = tasks[0].family
        write_text(folder / "README.md", model_card(record, source, tasks, form, settings, folder))
        names = sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())
        write_json(folder / RECORD, {"format": 1, **record, "files": names})
        mark_as_ours(folder)
        # Scoring takes minutes, in which the folder may have been filled.
        files.require_out(out, weights, force)
    return result


def _require_exportable(source: Source, name: str | Path) -> None:
    weights = source.weights
    if source.export_record() or weights.adapter is None:
        raise UserError(f"{name} is already an export or a whole model; give the run that made it")
    is_agent = any(weights.folder.glob("learner.*")) or weights.folder.is_relative_to(SHIPPED)
    is_tinkers = (weights.folder / TINKER_STATE).is_file() or has_tinkers_layout(weights.folder)
    if not (source.run or weights.is_student or is_agent or is_tinkers):
        raise UserError(f"{name} is an adapter of no run; give the folder of the run that made it")


def _tasks(source: Source) -> list[Task]:
    """The tasks that it was trained on. With no run, an agent gets some like them."""
    if source.weights.is_student:
        return [task] if (task := source.task()) else []
    if source.run and (stored := read_manifest(source.run).get("tasks")):
        return [as_record(task, source.run / "manifest.json", Task, RESTORE) for task in stored]
    if as_trained(load_settings(), source.weights.folder).agent.role == "writer":
        return training_tasks(load_settings("writer"))
    return [task for task in built_in_tasks(load_settings().tasks).values() if task.family in CORE]
