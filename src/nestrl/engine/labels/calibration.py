"""Calibration of the readout: the margin at which a label's confidence matches its accuracy.

Every figure here comes from training rows, each predicted by a fit without its fold. Least log-loss
would leave the confidence too low, since a regression's scores fall off more slowly than logits do.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

_MARGINS = [2 ** (step / 4) for step in range(25)]
_MAX_SEARCHED = 128


def calibrated_margin(
    logits_at: Callable[[float], Tensor],
    right: Tensor,
    examples: Tensor,
    rows_a_label: float,
    search: Callable[[float, Sequence[int]], list[float]],
) -> float:
    """The margin at which the mean confidence reaches the accuracy.

    `logits_at` a margin, `right` and `examples` have a row for each fork on the way to an example's
    true label. `search` gives examples' overconfidence from the real search, which is costly.
    """
    count = int(examples.max()) + 1

    def overconfidence(margin: float) -> Tensor:
        """Each example's confidence, less 1 if it is right, as far as its own forks tell."""
        chances, chosen = logits_at(margin).softmax(1).max(1)
        hits, ones = right.gather(1, chosen[:, None])[:, 0].to(chances), chances.new_ones(count)
        confidence = ones.scatter_reduce(0, examples, chances, "prod")
        return confidence - ones.scatter_reduce(0, examples, hits, "prod")

    # Half an error is assumed, or with none the margin would grow until it spoilt other tokens.
    gaps = [overconfidence(margin).mean().item() + 0.5 / count for margin in _MARGINS]

    def matching(bias: float) -> float:
        # At small margins the model's own leaning decides, so only the last crossing counts.
        modest = [at for at, gap in enumerate(gaps) if gap + bias <= 0]
        at = max(modest, default=gaps.index(min(gaps)))
        return float(np.interp(-bias, gaps[at : at + 2], _MARGINS[at : at + 2]))

    # The estimate is exact where the true label has over half. Elsewhere the search may leave the
    # true label's forks, so a sample of those examples measures the difference.
    estimate = overconfidence(first := matching(0))
    doubtful = ((estimate > 0) | (estimate < -0.5)).nonzero()[:, 0].tolist()
    if not (some := doubtful[:_MAX_SEARCHED]):
        return first
    difference = (torch.tensor(search(first, some)) - estimate[some]).mean().item()
    # The whole fit is right more often than those without a fold, though no surer. The gain is an
    # empirical rule, which matters only where a label has few rows.
    accuracy = (estimate <= 0).double().mean().item()
    gain = 2 * accuracy * (1 - accuracy) / (rows_a_label + 2)
    return matching(difference * len(doubtful) / count - gain)
