"""Means and their 95% intervals. scipy.stats is slow to import, so it is loaded on need."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from nestrl.types.results import Interval

Values = Iterable[float | None]
"""Measurements, of which a missing one is left out, and never counted as 0."""
Strata = Sequence[int] | None
"""What each value belongs to, such as its task. Each stratum then weighs the same."""

SCORE_RANGE = (0.0, 1.0)
_RESAMPLES = 10_000
UNBOUNDED = (-math.inf, math.inf)


def mean(values: Values, strata: Strata = None) -> float | None:
    present, weights = _weighted(values, strata)
    return fmean(present, weights) if present else None


def interval(
    values: Values, within: Interval = UNBOUNDED, strata: Strata = None
) -> Interval | None:
    """Student's interval for the mean. One value has none.

    `within` is the range of what is measured. The true mean lies in it, so cutting the interval
    to it loses no coverage.
    """
    from scipy.stats import t

    present, weights = _weighted(values, strata)
    if len(present) < 2:
        return None
    centre = fmean(present, weights)
    variance = fmean([(value - centre) ** 2 for value in present], weights)
    # From Kish's effective sample size, which is the count when the weights are equal.
    freedom = sum(weights) ** 2 / sum(weight**2 for weight in weights) - 1
    half = float(t.ppf(0.975, freedom)) * math.sqrt(variance / freedom)
    return max(within[0], centre - half), min(within[1], centre + half)


def bootstrap_interval(values: Sequence[float]) -> Interval:
    """The percentile bootstrap's interval for the mean. The same values give the same one."""
    import numpy as np

    rng, sample = np.random.default_rng(0), np.array(values)
    means = [rng.choice(sample, len(sample)).mean() for _ in range(_RESAMPLES)]
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)


def chance_gap(values: Values, within: Interval = UNBOUNDED) -> float | None:
    """The 95% bound on the difference between two more values like these."""
    present = [value for value in values if value is not None]
    if (ends := interval(present)) is None:
        return None
    return min(within[1] - within[0], (ends[1] - ends[0]) * math.sqrt(len(present) / 2))


def score_interval(scores: Sequence[float]) -> Interval:
    """Wilson's interval for a mean of scores from 0 to 1. Partial credit makes it somewhat wide.

    A user's own reward may lie outside that range, and then gets Student's.
    """
    from scipy.stats import binomtest

    if not all(0 <= score <= 1 for score in scores):
        return interval(scores) or (scores[0], scores[0])
    total = round(math.fsum(scores), 6)
    below, above = (
        binomtest(right, len(scores)).proportion_ci(method="wilson")
        for right in (math.floor(total), math.ceil(total))
    )
    return float(below.low), float(above.high)


def _weighted(values: Values, strata: Strata) -> tuple[list[float], list[float]]:
    present = {at: value for at, value in enumerate(values) if value is not None}
    keys = [strata[at] if strata else at for at in present]
    sizes = Counter(keys)
    return list(present.values()), [1 / sizes[key] for key in keys]
