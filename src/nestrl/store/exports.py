"""Weights that need no home: an export, any adapter or model folder, or a Hub name for one."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from nestrl.store.documents import read_document
from nestrl.store.models import fingerprint, model_folder
from nestrl.types.errors import UserError

RECORD = "export.json"
PROMPT_FORMAT = "prompt_format.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
GGUF = "model.gguf"
BASE_FINGERPRINT = "base_fingerprint"
OWN_BASE = "./base"
"""What an exported adapter calls a base model that is not on the Hub, and so travels inside it."""
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_TINKERS_LAYERS = re.compile(r"\.(in_proj_(q|k|v|qkv)|experts|(un)?embed_tokens|lm_head)\.")


@dataclass(frozen=True)
class Weights:
    folder: Path
    model: str
    """The base model, or the folder itself if it is a whole model."""
    adapter: Path | None

    @classmethod
    def at(cls, folder: Path) -> "Weights":
        folder = folder.resolve()
        if not (folder / ADAPTER_CONFIG).is_file():
            return cls(folder, str(folder), None)
        base = read_document(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
        if not base or not isinstance(base, str):
            raise UserError(f"{folder / ADAPTER_CONFIG}: base_model_name_or_path: missing; add it")
        if base == OWN_BASE and not (folder / base / "config.json").is_file():
            raise UserError(f"{folder}: its base folder is missing; copy the whole export")
        return cls(folder, str(folder / base) if base == OWN_BASE else base, folder)

    def saved_format(self) -> dict[str, Any]:
        """The prompt format. It is empty for an agent's checkpoint, and for others' weights."""
        path = self.folder / PROMPT_FORMAT
        return read_document(path) if path.is_file() else {}

    @property
    def is_student(self) -> bool:
        return "answer_rule" in self.saved_format()

    def require_same_base(self) -> None:
        """Refuse a base model that has changed, if the adapter recorded its fingerprint."""
        cure = "restore the model that it was trained on, or train it again"
        if Path(self.model).is_absolute() and not Path(self.model).is_dir():
            raise UserError(f"{self.folder}: its base model {self.model} is gone; {cure}")
        recorded = self.saved_format().get(BASE_FINGERPRINT)
        if recorded and recorded != fingerprint(self.model):
            raise UserError(f"{self.folder}: its base model {self.model} has changed; {cure}")


def has_tinkers_layout(adapter: Path) -> bool:
    """Whether an adapter is on layers that the engine cannot adapt as Tinker does."""
    targets = read_document(adapter / ADAPTER_CONFIG).get("target_modules")
    # The engine lists whole names, and can load whatever it wrote.
    if isinstance(targets, list) and all("." in str(target) for target in targets):
        return False
    with suppress(OSError, SafetensorError), safe_open(adapter / ADAPTER_WEIGHTS, "np") as file:
        return any(map(_TINKERS_LAYERS.search, file.keys()))
    return False


def vllm_rank(rank: int) -> int | None:
    """The least `--max-lora-rank` with which vLLM takes an adapter, if there is one."""
    return next((allowed for allowed in _VLLM_RANKS if allowed >= rank), None)


def find_weights(name: str) -> Weights | None:
    """The weights in a folder or on the Hub. None if `name` does not look like either."""
    path = Path(name).expanduser()
    if any((path / config).is_file() for config in (ADAPTER_CONFIG, "config.json")):
        return Weights.at(path)
    # A mistyped path such as runs/x is not sent to the Hub.
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or path.parent.exists():
        return None
    # A whole model is downloaded when it is loaded, so that a refusal comes before that.
    if ((folder := model_folder(name, weights=False)) / ADAPTER_CONFIG).is_file():
        return Weights.at(model_folder(name))
    return Weights(folder, name, None)
