"""The fast path: sampling and log-probabilities over a token tree."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nestrl.engine.activations import ActivationCache
from nestrl.engine.decoder import Decoder
from nestrl.engine.drafter import NgramDrafter
from nestrl.engine.example import Example
from nestrl.engine.head import head_logprobs
from nestrl.engine.kv_cache import PrefixCache
from nestrl.engine.lora import Adapter, Shapes
from nestrl.engine.memory import memory_cap
from nestrl.engine.projection import no_memo
from nestrl.engine.tree import TokenTree, TreeAttention, added, tree_of
from nestrl.engine.tree_sampler import TreeSampler
from nestrl.types.records import Trace


class TreeModel:
    def __init__(self, folder: Path, like: Tensor) -> None:
        self.decoder = Decoder(folder, like)
        self.parameter_count = self.decoder.parameter_count
        self.device = like.device
        self.is_compute_bound = self.decoder.is_compute_bound
        self._cap = memory_cap(like.device, self.parameter_count * like.element_size())
        self.shapes: Shapes = {
            module: shape
            for layer in self.decoder.projections
            for projection in layer
            for module, shape in projection.shapes.items()
        }

    def sampler(
        self, adapter: Adapter | None, seed: int, prefix_cache: PrefixCache | None = None
    ) -> TreeSampler:
        prefix_cache = prefix_cache or PrefixCache()
        cap = self._cap // 2 if prefix_cache.activations else self._cap
        return TreeSampler(self.decoder, adapter, seed, cap, prefix_cache)

    def student_cache(self, adapter: Adapter, temperature: float, tokens: int) -> PrefixCache:
        if not self.decoder.is_compute_bound:
            return PrefixCache(tokens)
        # The activation cache takes half of the cap, from sampling and from training.
        activations = ActivationCache(self.decoder, adapter, temperature, self._cap // 2)
        return PrefixCache(tokens, NgramDrafter(), activations)

    @torch.no_grad()
    def examples(self, adapter: Adapter, traces: Sequence[Trace]) -> list[Example]:
        if adapter.first_layer == 0 or not traces:
            return [Example(trace) for trace in traces]
        tree, paths = tree_of([trace.tokens[: trace.sampled[-1]] for trace in traces])
        x = self._below(adapter, tree, self.decoder.plan(paths, set()))
        frozen = [x.index_select(0, self.decoder.indices(path)).cpu() for path in paths]
        return list(map(Example, traces, frozen))

    @torch.no_grad()
    def _below(self, adapter: Adapter, tree: TokenTree, attention: TreeAttention) -> Tensor:
        """The output of the frozen layers, for every node."""
        decoder = self.decoder
        x, rotation = decoder.embed(tree.tokens), decoder.rotation(tree.depths)
        for layer in decoder.bind(adapter)[: adapter.first_layer]:
            x = decoder.run(layer, x, rotation, attention)
        return x

    def rows(self, trace: Trace, previous: Trace | None) -> int:
        return added(trace.tokens, previous.tokens if previous else ())

    def logprobs(self, adapter: Adapter, examples: Sequence[Example], temperature: float) -> Tensor:
        """The log-probabilities. A shared node is run once, and autograd sums its gradients."""
        decoder, activations = self.decoder, examples[0].activations
        tree, attention, x, parents = self._inputs(adapter, examples)
        memo = activations.replay(adapter, tree) if activations else lambda nodes: no_memo
        cap = self._cap // 2 if activations else self._cap
        layers = decoder.bind(adapter, memo(slice(None)))[adapter.first_layer :]
        # The last quarter of the cap is the head's.
        fits = len(layers) * decoder.saved_bytes(len(tree), attention) <= cap * 3 // 4
        run = decoder.run if fits else partial(checkpoint, decoder.run, use_reentrant=False)
        rotation = decoder.rotation(tree.depths)
        for layer in layers:
            x = run(layer, x, rotation, attention)

        # The vocabulary head is applied only where a token was sampled.
        tokens = decoder.indices([e.trace.tokens[at] for e in examples for at in e.trace.sampled])
        nodes, rows = decoder.indices(parents).unique(return_inverse=True)
        x = x.index_select(0, nodes)

        def logits(part: slice) -> Tensor:
            return decoder.logits(x.detach()[part], temperature, memo(nodes[part]))

        states = decoder.head_input(x, temperature)
        return head_logprobs(decoder.head, logits, states, rows, tokens, cap // 4)

    @torch.no_grad()
    def last_layer(self, adapter: Adapter, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        """The last MLP's activations and the last hidden state, before each sampled token."""
        tree, attention, x, parents = self._inputs(adapter, examples)
        *layers, last = self.decoder.bind(adapter)[adapter.first_layer :]
        rotation, inputs = self.decoder.rotation(tree.depths), []

        def down(activations: Tensor) -> Tensor:
            inputs.append(activations)
            return last.down(activations)

        for layer in *layers, last._replace(down=down):
            x = self.decoder.run(layer, x, rotation, attention)
        return inputs[0][parents], x[parents]

    def _inputs(
        self, adapter: Adapter, examples: Sequence[Example]
    ) -> tuple[TokenTree, TreeAttention, Tensor, list[int]]:
        """The examples' tree, its attention, the input of the first trained layer, and the node
        that comes before each sampled token."""
        tree = TokenTree()
        # In sorted order nodes are numbered just as attention plans them, so a node is its row.
        examples_in_order = sorted(enumerate(examples), key=lambda item: item[1].trace.tokens)
        paths, kept = {}, []
        for index, example in examples_in_order:
            known = len(tree)
            paths[index] = path = tree.add(example.trace.tokens[: example.trace.sampled[-1]])
            if example.frozen is not None:
                kept.append(example.frozen[len(path) - (len(tree) - known) : len(path)])
        attention = self.decoder.plan(list(paths.values()), set())
        is_kept = len(kept) == len(examples)
        x = torch.cat(kept).to(self.device) if is_kept else self._below(adapter, tree, attention)
        parents = [paths[i][at - 1] for i, e in enumerate(examples) for at in e.trace.sampled]
        return tree, attention, x, parents
