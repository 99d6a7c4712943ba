"""What RUN names: a tune, an episode or job, a step of a training run, or an export."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nestrl.engine.checkpoint import is_narrow
from nestrl.outer.checkpoints import (
    has_adapter,
    require_local,
    stored_settings,
    tinker_checkpoint,
    tinker_state,
)
from nestrl.outer.tinker import SCHEME, fetch_adapter
from nestrl.rollouts.chat import ChatSyntax
from nestrl.store.exports import RECORD, Weights, find_weights
from nestrl.store.files import write_json
from nestrl.store.formats import as_record, read_stored
from nestrl.store.home import read_manifest
from nestrl.store.models import model_config, model_folder
from nestrl.store.runs import TINKER_STATE, NoSuchRun, checkpoints, find_run, newest_weights
from nestrl.store.scratch import temporary_folder
from nestrl.store.trust import require_trust
from nestrl.types.errors import UserError
from nestrl.types.records import Progress, Sampler
from nestrl.types.settings import Precision
from nestrl.types.task import Task

RESTORE = "restore it from a copy"


@dataclass(frozen=True)
class Source:
    name: str
    weights: Weights
    home: Path
    trust: bool
    """Whether a run of another home may run the files, and download the model, that it names."""
    run: Path | None = None
    """The folder that the weights were trained in. An export has none."""

    def export_record(self) -> dict[str, Any]:
        path = self.weights.folder / RECORD
        return read_stored(path, "export it again") if path.is_file() else {}

    def require_trust(self, task: Task | None = None) -> None:
        """Refuse what a run of another home names: its base model, and the files of `task`."""
        if self.run:
            require_trust(self.home, self.run, task, self.trust, model=self.weights.model)

    @property
    def was_bf16(self) -> bool:
        settings = read_manifest(self.run).get("settings") if self.run else None
        if not isinstance(settings, dict) or settings.get("precision") != "bf16":
            return False
        # On a CPU, a narrow model and plain replies are scored in fp32 whatever the run says.
        config = model_config(model_folder(self.weights.model, weights=False))
        is_plain = self.weights.saved_format().get("syntax") == ChatSyntax.name
        return not (settings.get("device") == "cpu" and (is_plain or is_narrow(config)))

    def task(self) -> Task | None:
        """The task that a student was trained on. An export has none."""
        if self.run is None:
            return None
        stored = read_manifest(self.run).get("task")
        task = as_record(stored, self.run / "manifest.json", Task, RESTORE)
        # A tune holds its own rows, wherever it has been moved to.
        if task.rows and (self.run / "task/task.json").is_file():
            rows = task.rows.model_copy(update={"folder": self.run / "task"})
            return task.model_copy(update={"rows": rows})
        return task


def load_weights(
    weights: Weights, device: str, precision: Precision = None
) -> Callable[[], Sampler]:
    """Load the weights into nestrl's engine. Each call of the result makes a sampler of them."""
    from nestrl.engine.lora import Adapter
    from nestrl.engine.model import load_model

    model = load_model(weights.model, device, precision)
    adapter = Adapter.load(weights.adapter, model.shapes, model.device) if weights.adapter else None
    return lambda: model.sampler(adapter, 0)


def home_of(run: Path) -> Path | None:
    """The home that a run lies in, if any. An episode lies up to four folders deep."""
    return next((parent for parent in run.parents[:4] if (parent / "salt").is_file()), None)


def salt_of(run: Path) -> str:
    """The salt that a run's splits were drawn from. It is empty away from the run's home."""
    return (home / "salt").read_text("utf-8", "replace").strip() if (home := home_of(run)) else ""


def find_source(
    name: str | Path, home: str | Path, trust: bool = False, hub: bool = True
) -> Source:
    """The weights that `name` stands for. With `hub`, it may be an export on the Hub."""
    root = Path(home).expanduser()
    try:
        folder = require_local(newest_weights(find_run(root, name, "run or export", _has_weights)))
    except NoSuchRun:
        if any((parent / Path(name).expanduser()).exists() for parent in (Path(), root)):
            raise UserError(
                f"{name} is neither an export nor a run that trained something; "
                "give the folder of one tune, episode, job, training run or export"
            ) from None
        if hub and (weights := find_weights(str(name))):
            return Source(str(name), weights, root, trust)
        raise
    if _is_episode(folder):
        if not has_adapter(folder / "adapter"):
            raise UserError(f"{folder}: no student was trained there; its result.json says why")
        folder /= "adapter"
    title, run = _origin(folder.resolve())
    source = Source(title, Weights.at(folder), root, trust, run)
    source.require_trust()
    return source


@contextmanager
def downloaded(
    name: str | Path, home: str | Path, trust: bool, progress: Progress
) -> Iterator[str | Path]:
    """A name for the same weights on this machine, once any that only Tinker has are fetched."""
    if (path := str(name)).startswith(SCHEME):
        with temporary_folder() as scratch:
            (folder := scratch / f"tinker-{path.rpartition('/')[2]}").mkdir()
            progress.say(f"downloading {path}")
            fetch_adapter(path, folder)
            write_json(folder / TINKER_STATE, {"format": 1, "state": path})
            yield folder
        return
    if (checkpoint := tinker_checkpoint(home, path)) and not has_adapter(checkpoint):
        stored = stored_settings(run := checkpoint.parent.parent)
        require_trust(Path(home), run, None, trust, stored, stored)
        progress.say(f"downloading the adapter to {checkpoint}")
        fetch_adapter(tinker_state(checkpoint), checkpoint)
    yield name


def _is_episode(folder: Path) -> bool:
    return (folder / "manifest.json").is_file() and (folder / "workspace").is_dir()


def _has_weights(folder: Path) -> bool:
    is_model = has_adapter(folder) or (folder / "config.json").is_file()
    return is_model or _is_episode(folder) or bool(checkpoints(folder))


def _origin(weights: Path) -> tuple[str, Path | None]:
    """The name of a folder of weights, and the run that it lies in."""
    if not (weights / RECORD).is_file():
        if weights.name == "adapter" and (weights.parent / "manifest.json").is_file():
            return weights.parent.name, weights.parent
        run = weights.parent.parent
        for step, checkpoint in checkpoints(run).items():
            if checkpoint == weights:
                return f"{run.name}@{step}", run
    return weights.name, None
