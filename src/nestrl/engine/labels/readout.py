"""The readout: the choice between labels, fitted by regression.

A few dozen gradient steps leave unused much of what a small model's last layer knows about the
label. So, after them, a ridge regression from that layer's activations to each next token of the
label is added to the adapter, as more LoRA rank on the layer's output. Its scale is set by
cross-validation, so that a label's probability is calibrated in the weights themselves.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nestrl.engine.labels.calibration import calibrated_margin
from nestrl.engine.labels.ridge import cross_fitted, ridge
from nestrl.engine.lora import Pair

# Where there is no choice to make, positions that write the same token are much alike.
_ROWS_A_TOKEN = 30
_ROWS_A_TOKEN_WITH_CALLS = 120


class Written(NamedTuple):
    """A token that an example writes."""

    token: int
    options: frozenset[int]
    """The tokens that a label allows here. With two or more, the position is a fork."""
    example: int


Seen = tuple[Tensor, Tensor, Sequence[Written]]
"""The last MLP's activations and the last hidden states, before each of some written tokens."""


def fit_readout(
    unembedding: Tensor,
    batches: Iterable[Seen],
    folds: Sequence[int],
    search: Callable[[Pair, list[int]], list[float]],
    has_calls: bool,
    calibrating: int,
) -> Pair:
    """The readout's LoRA pair, at scale 1. It leaves what is written outside a label as it was.

    `search` labels some examples of one fold with a readout added, and gives the confidence of
    each, less 1 if it is right. Calls vary from row to row, so it takes care to keep labels out.
    The first `calibrating` examples set the scale.
    """
    most = _ROWS_A_TOKEN_WITH_CALLS if has_calls else _ROWS_A_TOKEN
    forks_first = sorted(_rows(unembedding, batches, most), key=lambda row: len(row[0].options) < 2)
    rows, *columns = zip(*forks_first, strict=True)
    inputs, states, top_logits = (torch.stack(column).double() for column in columns)
    forks = slice(sum(len(row.options) > 1 for row in rows))
    tokens = sorted(frozenset().union(*(row.options for row in rows)))
    allowed = torch.tensor([[token in row.options for token in tokens] for row in rows])
    right = allowed & (torch.tensor([row.token for row in rows])[:, None] == torch.tensor(tokens))
    head = unembedding[tokens].cpu().double()
    # The model's own leaning is levelled out, and the regression's is put in its place.
    shortfall = (top_logits[:, None] - states @ head.T) * allowed
    # A unit that hardly fires at a fork must not be magnified without limit.
    spread = inputs[forks].std(0, correction=0)
    if has_calls:
        spread = spread.maximum(inputs.square().mean(0).sqrt())
    scale = 1 / (spread + 0.3 * spread.median()).clamp(min=1e-9)
    inputs, targets = inputs * scale, torch.cat([right, shortfall], 1)
    fit = ridge(inputs, targets, partial(_loss, has_calls, allowed[forks], right[forks]))

    # Each direction of the hidden state raises one token's logit by 1, and no other label's.
    directions = _gentlest(head, unembedding) if has_calls else torch.linalg.pinv(head, rtol=1e-3)
    examples = torch.tensor([row.example for row in rows])
    fold_of, left_out = torch.tensor(folds)[examples], torch.empty_like(targets)
    by_fold = cross_fitted(inputs, targets, fit.penalty, fold_of)
    for fold, weights in enumerate(by_fold):
        left_out[fold_of == fold] = inputs[fold_of == fold] @ weights.T
    tested = (examples[forks] < calibrating).nonzero()[:, 0]
    chosen, levelled = (half @ directions.T for half in left_out[tested].chunk(2, dim=1))

    def pair(weights: Tensor, margin: float) -> Pair:
        choice, levelling = (weights * scale).chunk(2)
        return (margin * choice + levelling).float(), directions.float()

    def logits_at(margin: float) -> Tensor:
        # The final norm takes back part of a large change.
        moved = functional.rms_norm(states[tested] + levelled + margin * chosen, head.shape[1:])
        return (moved @ head.T).masked_fill(~allowed[tested], -torch.inf)

    def searched(margin: float, some: Sequence[int]) -> list[float]:
        runs = groupby(some, folds.__getitem__)
        return [x for fold, run in runs for x in search(pair(by_fold[fold], margin), list(run))]

    paths = groupby(rows[forks], lambda row: row.example)
    labels = {tuple(row.token for row in path) for _, path in paths}
    margin = calibrated_margin(
        logits_at, right[tested], examples[tested], len(folds) / len(labels), searched
    )
    return pair(fit.weights, margin)


def _rows(
    unembedding: Tensor, batches: Iterable[Seen], most: int
) -> Iterator[tuple[Written, Tensor, Tensor, Tensor]]:
    """Each fork, and the first `most` of other tokens, with activations, state and top logit."""
    counts: Counter[tuple[int, int]] = Counter()
    for activations, states, written in batches:
        kept = []
        for place, (token, options, _) in enumerate(written):
            counts[token, len(options)] += 1
            if len(options) > 1 or counts[token, len(options)] <= most:
                kept.append(place)
        size = states[kept].square().mean(1, keepdim=True).sqrt()
        activations, states = activations[kept] / size, states[kept] / size
        tops = (states @ unembedding.T).amax(1).cpu()
        yield from zip(
            [written[p] for p in kept], activations.cpu(), states.cpu(), tops, strict=True
        )


def _loss(has_calls: bool, allowed: Tensor, right: Tensor, left_out: Tensor) -> float:
    """The log-loss at the forks, at its best scale. Squared error shrinks the fit more, which
    costs accuracy, but keeps labels out of calls."""
    scores = left_out[: len(right), : right.shape[1]]
    if has_calls:
        return (scores - right.double()).square().mean().item()
    scores, answers = scores.masked_fill(~allowed, -torch.inf), right.int().argmax(1)
    return min(functional.cross_entropy(1.3**n * scores, answers).item() for n in range(16))


def _gentlest(head: Tensor, unembedding: Tensor) -> Tensor:
    """The directions for the rows of `head` that move the rest of the vocabulary least."""
    words = unembedding.float()
    spread = (words.T @ words).cpu().double() / len(words)
    spread += 0.01 * spread.diagonal().median() * torch.eye(len(spread))
    gentle = torch.linalg.solve(spread, head.T)
    return torch.mm(gentle, torch.linalg.pinv(head @ gentle, rtol=1e-6))
