"""The model that both loops train, and the choice between its two implementations."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from nestrl.engine.allocator import reuse_freed_memory
from nestrl.engine.checkpoint import is_narrow, is_supported
from nestrl.engine.example import EngineSampler, Example
from nestrl.engine.kv_cache import PrefixCache
from nestrl.engine.lora import Adapter, Shapes
from nestrl.engine.memory import explaining_memory
from nestrl.engine.processor import resolve_precision, uses_gpu
from nestrl.store.models import Stamp, model_config, model_folder, stamp
from nestrl.types.records import Trace
from nestrl.types.settings import Precision


class Model(Protocol):
    parameter_count: int
    device: torch.device
    shapes: Shapes
    is_compute_bound: bool
    """Whether arithmetic on a CPU costs more than calls do, so that a second core can help."""

    def sampler(
        self, adapter: Adapter | None, seed: int, prefix_cache: PrefixCache | None = None
    ) -> EngineSampler:
        """A sampler of the adapter as it is now."""

    def student_cache(self, adapter: Adapter, temperature: float, tokens: int) -> PrefixCache:
        """The caches that pay for a student, whose prompts all start with the same `tokens`."""

    def logprobs(self, adapter: Adapter, examples: Sequence[Example], temperature: float) -> Tensor:
        """The log-probability of every sampled token, end to end, with gradients."""

    def examples(self, adapter: Adapter, traces: Sequence[Trace]) -> list[Example]:
        """The traces with the output of their frozen layers, to train on more than once."""

    def rows(self, trace: Trace, previous: Trace | None) -> int:
        """The number of tokens that `trace` adds to a batch that ends with `previous`."""


def load_model(name: str, device: str = "auto", precision: Precision = None) -> Model:
    """The tree engine where it fits the architecture, and plain transformers elsewhere."""
    folder = model_folder(name)
    return _load(folder, stamp(folder), uses_gpu(device), resolve_precision(precision, device))


def forget_models() -> None:
    _load.cache_clear()


@functools.lru_cache(maxsize=2)
@explaining_memory()
def _load(folder: Path, _: Stamp, on_gpu: bool, precision: Precision) -> Model:
    reuse_freed_memory()
    # cuDNN's attention makes a new plan for each length of keys, and decoding never repeats one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    config = model_config(folder)
    # bf16 would only slow a narrow model on a CPU.
    is_bf16 = precision == "bf16" and (on_gpu or not is_narrow(config))
    dtype = torch.bfloat16 if is_bf16 else torch.float32
    like = torch.empty(0, dtype=dtype, device="cuda" if on_gpu else "cpu")
    if is_supported(config):
        from nestrl.engine.tree_model import TreeModel

        return TreeModel(folder, like)
    from nestrl.engine.plain import PlainModel

    return PlainModel(folder, like)
