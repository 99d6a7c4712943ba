"""A head start for classification: one group of attention heads, made into a linear classifier.

A small model's last token says far less about a text than the mean of its tokens does, and gradient
steps are slow to find that mean. So it is built. In one frozen layer, a LoRA pair cancels one
head's keys, which makes its attention uniform, and another sets its values to a linear classifier's
scores. Later layers then only have to read the result. The adapter stays plain LoRA.

The head is nearly always right on the rows that it was fitted to, so a readout that learnt from
those would trust it too far. The readout sees each row under a head fitted without its fold.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nestrl.engine.decoder import Decoder
from nestrl.engine.labels.ridge import ridge
from nestrl.engine.lora import Pair
from nestrl.engine.tree import tree_of
from nestrl.types.records import Tokens, shared_length

_GAIN = 0.5
"""The length of what the head writes, over that of what it is added to."""
_DEPTHS = (0.6, 0.8)
_TEXTS_A_PASS = 16


@torch.no_grad()
def pooled_heads(
    decoder: Decoder,
    texts: Sequence[Tokens],
    classes: Sequence[int],
    below: int,
    folds: Sequence[int],
) -> list[dict[str, Pair]]:
    """A head fitted to all the texts, and then one without each fold; none if no layer suits.

    A head is the A and B of the modules that it changes, at scale 1.
    """
    depth = len(decoder.projections)
    layers = sorted({int(share * depth) for share in _DEPTHS} & set(range(below)))
    # Biased or normalised keys cannot be cancelled.
    if not layers or len(set(classes)) < 2 or not decoder.has_plain_keys:
        return []
    shared = min(shared_length(texts), min(map(len, texts)) - 1)
    means, openings, lengths = _read(decoder, texts, shared, layers)
    targets = torch.nn.functional.one_hot(torch.tensor(classes)).double()
    targets -= targets.mean(0)
    intos = list(map(_standardised, means, openings))
    fits = [ridge(mean @ into, targets) for mean, into in zip(means, intos, strict=True)]
    best = min(range(len(layers)), key=lambda place: fits[place].error)
    fit, into, inputs = fits[best], intos[best], means[best] @ intos[best]
    fold_of, labels = torch.tensor(folds), torch.tensor(classes)
    fitted = [torch.ones_like(fold_of, dtype=torch.bool)]
    fitted += [fold_of != fold for fold in range(max(folds) + 1)]
    scorers = [
        _discriminant(inputs[rows], labels[rows], targets.shape[1], fit.penalty) for rows in fitted
    ]
    scores = inputs @ scorers[0].T
    # A head may be narrower than the labels are many, so it takes their main directions.
    basis = torch.linalg.svd(scores, full_matrices=False).Vh[: decoder.head_dim]
    # The head's mean runs over the shared opening too, where the weights give zero.
    own = torch.tensor([1 - shared / len(text) for text in texts])
    gain = _GAIN * lengths[best] / (scores.norm(dim=1) * own).median().clamp(min=1e-6)
    heads = [(gain * basis @ weights @ into.T).float() for weights in scorers]
    return [_as_lora(decoder, layers[best], head) for head in heads]


def _discriminant(inputs: Tensor, labels: Tensor, count: int, penalty: float) -> Tensor:
    """Weights that score a text by its cosine with each label's mean, as in shrunken LDA.

    With many labels, a regression's own scores let one label mask its neighbour.
    """
    members, centre = torch.nn.functional.one_hot(labels, count).to(inputs), inputs.mean(0)
    means = members.T @ (inputs - centre) / members.sum(0).clamp(min=1)[:, None]
    # A head has no bias, so the centre stays in the scatter, which makes the weights blind to it.
    within = inputs - means[labels]
    scatter = within.T @ within + penalty * torch.eye(len(centre))
    weights: Tensor = torch.linalg.solve(scatter, means.T).T
    return weights / (weights * means).sum(1, keepdim=True).clamp(min=1e-12).sqrt()


def _read(
    decoder: Decoder, texts: Sequence[Tokens], shared: int, layers: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs of each layer's attention: each text's mean past the shared opening, and each
    token of that opening. Also the median length of a last token's hidden state."""
    bound = decoder.bind(None)[: layers[-1] + 1]
    means, lasts = [], []
    for start in range(0, len(texts), _TEXTS_A_PASS):
        tree, paths = tree_of(texts[start : start + _TEXTS_A_PASS])
        x, rotation = decoder.embed(tree.tokens), decoder.rotation(tree.depths)
        attention = decoder.plan(paths, set())
        states, inputs = [], []
        for index, layer in enumerate(bound):
            if index in layers:
                states.append(x)
                inputs.append(decoder.norm(x, layer.attention_norm))
            if index < layers[-1]:
                x = decoder.run(layer, x, rotation, attention)
        read, sizes = torch.stack(inputs).cpu().double(), torch.stack(states).norm(dim=-1).cpu()
        means += [read[:, path[shared:]].mean(1) for path in paths]
        lasts += [sizes[:, path[-1]] for path in paths]
    return torch.stack(means, 1), read[:, :shared], torch.stack(lasts, 1).median(1).values


def _standardised(means: Tensor, opening: Tensor) -> Tensor:
    """A map to inputs of equal spread, which is blind to the opening's tokens."""
    scale = torch.diag(1 / means.std(0).clamp(min=1e-6))
    basis = torch.linalg.qr((opening[: len(scale) // 4] @ scale).T).Q
    return scale - torch.mm(scale @ basis, basis.T)


def _as_lora(decoder: Decoder, layer: int, weights: Tensor) -> dict[str, Pair]:
    """The pairs that cancel the first head's keys, and make its values the classifier's scores."""
    qkv, out = decoder.projections[layer][:2]
    dim, heads, kv_heads = decoder.head_dim, decoder.heads, decoder.kv_heads
    _, keys, values = qkv.weight.cpu().float().split([heads * dim, *[kv_heads * dim] * 2])
    # The query heads that share the first key head all pass its values on.
    onward = out.weight.cpu().float().unflatten(1, (heads, dim))[:, : heads // kv_heads].sum(1)
    _, strengths, directions = torch.linalg.svd(onward, full_matrices=False)
    strengths = strengths.clamp(min=0.05 * strengths[0].item())
    wanted = (directions.T / strengths)[:, : len(weights)] @ weights
    _, key_name, value_name = qkv.shapes
    changes = {key_name: -keys[:dim], value_name: wanted - values[:dim]}
    first_head = torch.eye(kv_heads * dim, dim, device=qkv.weight.device)
    return {name: (change.to(first_head), first_head) for name, change in changes.items()}
