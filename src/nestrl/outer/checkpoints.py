"""A training run's folder: its settings, `steps.jsonl` and checkpoints."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from nestrl.outer.methods import method_versions
from nestrl.rollouts.students import pretraining_of
from nestrl.store.exports import ADAPTER_CONFIG
from nestrl.store.files import append_line
from nestrl.store.formats import Damaged, as_record, read_stored, read_stored_lines
from nestrl.store.home import Home, read_manifest
from nestrl.store.models import SHIPPED
from nestrl.store.profiles import flattened, load_settings
from nestrl.store.runs import TINKER_STATE, checkpoints, find_run, newest_weights
from nestrl.types.errors import UserError
from nestrl.types.results import Step
from nestrl.types.settings import Settings
from nestrl.types.strict import Strict
from nestrl.types.task import Task

_MAY_CHANGE = (
    "outer.steps",
    "outer.checkpoint_every",
    "workers",
    "method_seconds",
    "budget_usd",
    "device",
    "precision",
    "sandbox.enabled",
    "compute",
    "ray.",
    "runpod.",
    "prime_rl.",
    "tinker.",
)
_RESTORE = "restore it from a copy, or start a new run with --from"
SHIPPED_AGENTS = {name: SHIPPED / f"agent-{name}" for name in ("trained", "writer")}
_FINISHED_WRITER = SHIPPED / "agent-writer-finished"


def stored_settings(run: Path) -> Settings | None:
    """A run's settings. One that once went without the sandbox does not do so again unasked."""
    manifest = _manifest(run)
    if not manifest:
        return None
    stored = as_record(manifest.get("settings"), run / "manifest.json", Settings, _RESTORE)
    return load_settings(stored, {"sandbox.enabled": True})


def stored_origin(run: Path) -> str | None:
    """What `--from` was. A run that was killed before its first checkpoint still starts there."""
    return _manifest(run).get("started_from")


def _manifest(run: Path) -> dict[str, Any]:
    manifest = read_manifest(run)
    if manifest and manifest.get("kind") != "train":
        raise UserError(f"{run} is not a training run; choose another --name")
    return manifest


def require_same_run(run: Path, settings: Settings, tasks: list[Task], origin: str | None) -> None:
    """Refuse to resume a run with other settings, tasks or first weights than it had."""
    stored, manifest = stored_settings(run), _manifest(run)
    if stored is None:
        return
    changes = [one for one in _changes(stored, settings) if not one.startswith(_MAY_CHANGE)]
    if not changes:
        path = run / "manifest.json"
        earlier = [as_record(task, path, Task, _RESTORE) for task in manifest.get("tasks", ())]
        changes = _task_changes(earlier, tasks)
    # Before its first step a run has learnt nothing from them, so they may still be mended.
    for key, version in method_versions(settings).items() if read_steps(run) else ():
        if manifest.get("methods", {}).get(key, version) != version:
            changes.append(f"the file of {key} has changed")
    if origin not in (None, manifest.get("started_from")):
        changes.append(f"it did not start from {origin}")
    if changes:
        raise UserError(
            f"cannot resume {run.name}: {'; '.join(changes)}; "
            f"keep the settings, or start a new run with --from {run.name}"
        )


def _changes(earlier: Strict, later: Strict) -> list[str]:
    before, now = dict(flattened(earlier.model_dump())), dict(flattened(later.model_dump()))
    return [
        f"{key} was {before.get(key)!r:.80} and is now {now.get(key)!r:.80}"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key)
    ]


def _task_changes(earlier: list[Task], later: list[Task]) -> list[str]:
    """How the tasks differ. Only the first is described, as one edit often changes many."""
    before, now = ([task.name for task in tasks] for tasks in (earlier, later))
    if gone := [name for name in before if name not in now]:
        return [f"it also trained on {', '.join(gone)}"]
    if added := [name for name in now if name not in before]:
        return [f"it did not train on {', '.join(added)}"]
    for old, new in zip(earlier, later, strict=False):
        if changes := _changes(old, new):
            return [f"in the task {old.name}, {change}" for change in changes]
    return []


def newest_checkpoint(run: Path) -> Path | None:
    return next(reversed(checkpoints(run).values()), None)


def log_step(run: Path, step: Step) -> None:
    append_line(run / "steps.jsonl", step.model_dump(mode="json"))


def read_steps(run: Path) -> list[Step]:
    path, cure = run / "steps.jsonl", "mend or delete that line"
    return [as_record(line, path, Step, cure) for line in read_stored_lines(path, cure)]


def tinker_state(checkpoint: Path) -> str:
    path, cure = checkpoint / TINKER_STATE, "delete its folder, to go on from the one before"
    if not isinstance(state := read_stored(path, cure).get("state"), str):
        raise Damaged(path, "it names no state", cure)
    return state


def tinker_checkpoint(home: str | Path, name: str) -> Path | None:
    """The checkpoint of a run on Tinker, if that is what a name stands for. No home is made."""
    with suppress(UserError):
        folder = newest_weights(find_run(home, name, fits=_has_weights))
        return folder if (folder / TINKER_STATE).is_file() else None
    return None


def has_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def find_adapter(home: Home, name: str) -> Path:
    """The adapter that a name stands for, which must be on this machine."""
    return require_local(find_checkpoint(home, name))


def for_students(adapter: Path, settings: Settings) -> Path:
    """The shipped writer as its last stage left it, unless the students are nano ones.

    Real students need a tenth of the nano ones' learning rate, and one adapter did not learn both.
    """
    is_real = adapter == SHIPPED_AGENTS["writer"] and not pretraining_of(settings.students.small)
    return _FINISHED_WRITER if is_real else adapter


def require_local(checkpoint: Path) -> Path:
    if (checkpoint / TINKER_STATE).is_file() and not has_adapter(checkpoint):
        raise UserError(f"{checkpoint}: that step is only on Tinker; `nestrl export` downloads it")
    return checkpoint


def find_checkpoint(home: Home, name: str) -> Path:
    """The folder of `RUN`, `RUN@STEP` or an adapter, or a shipped agent if no run has its name."""
    if name in SHIPPED_AGENTS and not any(map(_has_weights, (Path(name), home.root / name))):
        return SHIPPED_AGENTS[name]
    return newest_weights(find_run(home.root, name, "run or adapter", _has_weights))


def _has_weights(folder: Path) -> bool:
    return has_adapter(folder) or bool(checkpoints(folder))
