"""Find a model's folder: shipped with nestrl, on disk, or on the Hugging Face Hub."""

import functools
import hashlib
from pathlib import Path

from nestrl.types.errors import Fault, UserError

SHIPPED = Path(__file__).parents[1] / "weights"
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]


@functools.cache
def model_folder(name: str, *, weights: bool = True) -> Path:
    """Without `weights`, a download stops at the configuration and the tokenizer."""
    for folder in (Path(name).expanduser(), SHIPPED / name):
        if (folder / "config.json").is_file():
            return folder.resolve()
    return _from_hub(name, _SMALL_FILES + ["*.safetensors"] * weights)


def portable_name(name: str) -> str:
    """A name that a worker in another folder resolves to the same model."""
    return str(model_folder(name)) if Path(name).expanduser().is_dir() else name


def _from_hub(name: str, files: list[str]) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError

    try:
        # A cached model needs no network, and its revision does not move under a run.
        weights = try_to_load_from_cache(name, "model.safetensors")
        if isinstance(weights, str) and Path(weights).with_name("tokenizer.json").is_file():
            return Path(weights).parent
        # The commit is the config's, as in transformers: a mirror may list one that it lacks.
        commit = Path(hf_hub_download(name, "config.json")).parent.name
        folder = snapshot_download(
            name, revision=commit, allow_patterns=files, ignore_patterns="*/*"
        )
        return Path(folder)
    except (HFValidationError, RepositoryNotFoundError):
        raise UserError(f"no model {name!r}; give a Hugging Face name or a model folder") from None
    except OSError as error:
        cause = str(error).splitlines()[0]
        raise Fault(f"cannot download {name}; check the name and the network ({cause})") from error


@functools.cache
def fingerprint(name: str) -> str:
    """Changes when the model does. Reads both ends of each file, as weights can be gigabytes."""
    state = hashlib.sha256()
    for path in sorted(model_folder(name).iterdir()):
        if path.suffix == ".safetensors" or path.name in ("config.json", "tokenizer.json"):
            with path.open("rb") as file:
                state.update(file.read(1 << 22))
                file.seek(max(0, path.stat().st_size - (1 << 22)))
                state.update(file.read())
    return state.hexdigest()[:20]
