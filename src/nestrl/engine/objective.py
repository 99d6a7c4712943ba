"""Advantages and per-token losses, as prime-rl defines them."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nestrl.types.training import Algo, Loss

TokenLoss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Each token's loss, from its log-probability now and when it was sampled, and its advantage."""


def advantages(rewards: Sequence[float | None], algo: Algo) -> list[float | None] | None:
    """A group's advantages, or None if it has no signal. A missing reward gets None."""
    known = [r if r is not None and math.isfinite(r) else None for r in rewards]
    present = [reward for reward in known if reward is not None]
    if len(set(present)) < 2:
        return None
    least = algo.least_counted(present)
    mean = sum(max(reward, least) for reward in present) / len(present)
    if algo.type == "max_rl" and mean <= 0:
        return None
    divisor = mean if algo.type == "max_rl" else 1.0
    return [None if r is None else (max(r, least) - mean) / divisor for r in known]


def token_losses(logprobs: Tensor, old_logprobs: Tensor, advantage: Tensor, loss: Loss) -> Tensor:
    """The policy loss of each token. `old_logprobs` are those that it was sampled with."""
    log_ratio = logprobs - old_logprobs
    ratio = log_ratio.detach().exp()
    moved = logprobs.detach().exp() - old_logprobs.exp()
    match loss.type:
        case "default":
            too_far = torch.where(
                advantage > 0, moved > loss.dppo_mask_high, moved < -loss.dppo_mask_low
            )
            ratio = ratio.masked_fill(too_far, 0)
        case "ipo":
            ratio = ratio.masked_fill(moved.abs() > loss.ipo_threshold, 0)
        case "clip":
            ratio = ratio.clamp(max=loss.max_ratio)
    # With the ratio held constant, this has the gradient of -advantage * ratio.
    return -advantage * ratio * logprobs + loss.kl_tau * log_ratio.square()
