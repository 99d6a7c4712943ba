"""What RUN names: a tune, an episode or job, a step of a training run, or an export."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nestrl.outer.checkpoints import checkpoints, find_adapter, has_adapter
from nestrl.store.exports import RECORD, Weights, find_weights
from nestrl.store.formats import Record, as_record, read_stored
from nestrl.store.home import Home
from nestrl.types.errors import UserError
from nestrl.types.task import Task

LATEST = "latest"
_RESTORE = "restore it from a copy"


@dataclass(frozen=True)
class Source:
    name: str
    weights: Weights
    run: Path | None = None
    """The folder that the weights were trained in. An export has none."""

    def document(self, name: str) -> dict[str, Any]:
        """A JSON file of the run, or nothing."""
        path = self.run and self.run / name
        return read_stored(path, _RESTORE) if path and path.is_file() else {}

    def record(self, name: str, fields: Any, model: type[Record]) -> Record:
        """From a part of the run's file `name`."""
        assert self.run is not None
        return as_record(fields, self.run / name, model, _RESTORE)

    def export_record(self) -> dict[str, Any]:
        path = self.weights.folder / RECORD
        return read_stored(path, "export it again") if path.is_file() else {}

    def task(self) -> Task | None:
        """A student's."""
        if self.run is None:
            return None
        stored = self.document("manifest.json").get("task")
        task = self.record("manifest.json", stored, Task)
        # A tune holds its own rows, wherever it has been moved to.
        if task.rows and (self.run / "task/task.json").is_file():
            rows = task.rows.model_copy(update={"folder": self.run / "task"})
            return task.model_copy(update={"rows": rows})
        return task


def find_source(name: str | Path, home: str | Path) -> Source:
    """It only reads, so no home is made."""
    name, root = str(name), Path(home).expanduser()
    run, _, _ = name.partition("@")
    for parent in (Path(), root):
        if source := _in_folder((parent / Path(name).expanduser()).resolve()):
            return source
        if checkpoints(parent / Path(run).expanduser()):
            return _of_weights(Weights.at(find_adapter(Home(parent), name)))
    if name == LATEST:
        if tunes := sorted(root.glob("*/tune.json"), key=lambda path: path.stat().st_mtime):
            return find_source(tunes[-1].parent.resolve(), root)
        raise UserError(f"{LATEST}: no tune in {root}; run `nestrl tune`, or check --home")
    if weights := find_weights(name):
        return Source(name, weights)
    raise UserError(f"no run or export {name!r} here or in {root}; check it and --home")


def _in_folder(folder: Path) -> Source | None:
    if has_adapter(folder) or (folder / "config.json").is_file():
        return _of_weights(Weights.at(folder))
    if not ((folder / "manifest.json").is_file() and (folder / "workspace").is_dir()):
        return None
    if not has_adapter(folder / "adapter"):
        raise UserError(f"{folder}: no student was trained there; its result.json says why")
    return _of_weights(Weights.at(folder / "adapter"))


def _of_weights(weights: Weights) -> Source:
    folder = weights.folder
    if not (folder / RECORD).is_file():
        if folder.name == "adapter" and (folder.parent / "manifest.json").is_file():
            return Source(folder.parent.name, weights, folder.parent)
        run = folder.parent.parent
        for step, checkpoint in checkpoints(run).items():
            if checkpoint == folder:
                return Source(f"{run.name}@{step}", weights, run)
    return Source(folder.name, weights)
