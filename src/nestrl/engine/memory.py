"""The engine's memory cap, and the errors for when memory runs out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nestrl.types.errors import Fault, UserError

CAP_VARIABLE = "NESTRL_MEMORY_MB"
"""The cap describes a machine, not a run, so each node of a cluster may have its own."""
_CPU_CAP = 4096 << 20
_granted_bytes = 0


class OutOfMemory(Fault):
    def __init__(self, message: str, is_crowded_out: bool = False) -> None:
        super().__init__(message)
        self.is_crowded_out = is_crowded_out
        """Whether this process held only a modest part of a card that others had filled."""


def positive_variable(name: str, kind: str, cure: str) -> int | None:
    """The whole number in an environment variable, if it is set."""
    given = os.environ.get(name, "").strip()
    if given and not (given.isdecimal() and len(given) < 10 and int(given)):
        raise UserError(f"{name}: {given!r:.40} is no {kind}; give {cure}")
    return int(given) if given else None


def memory_cap(device: torch.device, weight_bytes: int) -> int:
    """Bytes for sampling or training, beside the weights.

    It never depends on what is free just now, since it decides the order of random draws.
    """
    if megabytes := positive_variable(CAP_VARIABLE, "size", "megabytes, as in 2048"):
        return megabytes << 20
    if device.type == "cuda":
        return max(usual_cap(torch.cuda.mem_get_info(device)[1], weight_bytes), _granted_bytes)
    return _CPU_CAP


def usual_cap(card_bytes: int, weight_bytes: int) -> int:
    """The cap of a process that does not know who else is on its card."""
    return max(card_bytes // 16, weight_bytes // 2)


def grant_memory(size: int) -> None:
    """Raise the cap of the models that this process loads on a GPU from now on."""
    global _granted_bytes
    _granted_bytes = size


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise _on_the_gpu() from error
    except (MemoryError, RuntimeError) as error:
        # From its CPU allocator, and from CUDA's own libraries, torch raises a RuntimeError.
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            raise OutOfMemory(f"out of memory; lower workers, or {CAP_VARIABLE}") from error
        if "CUDA error: out of memory" in str(error) or "STATUS_ALLOC_FAILED" in str(error):
            raise _on_the_gpu() from error
        raise


def _on_the_gpu() -> OutOfMemory:
    cure = f"lower workers or {CAP_VARIABLE}, raise ray.gpus on Ray, or choose a smaller model"
    try:
        free, total = torch.cuda.mem_get_info()
    except RuntimeError:
        return OutOfMemory(f"the GPU is too full to start on; {cure}", is_crowded_out=True)
    own = torch.cuda.memory_reserved()
    others = total - free - own
    return OutOfMemory(
        f"the GPU is out of memory: of {total / 2**30:.1f} GiB this process holds "
        f"{own / 2**30:.1f} and others {others / 2**30:.1f}; {cure}",
        is_crowded_out=own < total / 3 < others,
    )


def release_gpu() -> None:
    """Return the memory that torch has cached, so that others on the card can use it."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
