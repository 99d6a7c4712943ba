"""The plain path: any causal model, through transformers. It is also the tree's oracle."""

import inspect
from collections.abc import Sequence
from contextvars import ContextVar
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from nestrl.engine.activations import ActivationCache
from nestrl.engine.example import Example
from nestrl.engine.kv_cache import PrefixCache
from nestrl.engine.lora import Adapter, Shapes, layer_of
from nestrl.engine.memory import explaining_memory
from nestrl.engine.sampling import likeliest_choices, sample_tokens
from nestrl.types.records import Completion, Sampling, Tokens, Trace

# One thread samples while another trains, on the same network and with different adapters.
_ADAPTER: ContextVar[Adapter | None] = ContextVar("adapter", default=None)


class PlainModel:
    is_compute_bound = False

    def __init__(self, folder: Path, like: Tensor) -> None:
        network: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=like.dtype, trust_remote_code=False
        )
        self.network = network.to(like.device).requires_grad_(False).eval()
        # prime-rl's image, which pods run, has a transformers from before the cache was renamed.
        has_new_name = "cache" in inspect.signature(network.forward).parameters
        self.cache_name = "cache" if has_new_name else "past_key_values"
        self.parameter_count: int = network.num_parameters()
        self.device = like.device
        self.shapes: Shapes = {
            name: (module.nf, module.nx)
            if isinstance(module, Conv1D)
            else (module.out_features, module.in_features)
            for name, module in network.named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D) and layer_of(name) is not None
        }
        for name in self.shapes:
            network.get_submodule(name).register_forward_hook(partial(_add_lora, name))

    def run(self, adapter: Adapter | None, tokens: Tensor, **options: object) -> Any:
        _ADAPTER.set(adapter)
        try:
            return self.network(tokens, **options)
        finally:
            _ADAPTER.set(None)

    def sampler(
        self, adapter: Adapter | None, seed: int, prefix_cache: PrefixCache | None = None
    ) -> "PlainSampler":
        return PlainSampler(self, adapter.snapshot() if adapter else None, seed)

    def student_cache(self, adapter: Adapter, temperature: float, tokens: int) -> PrefixCache:
        return PrefixCache()

    def examples(self, adapter: Adapter, traces: Sequence[Trace]) -> list[Example]:
        return [Example(trace) for trace in traces]

    def rows(self, trace: Trace, previous: Trace | None) -> int:
        return len(trace.tokens)

    def logprobs(self, adapter: Adapter, examples: Sequence[Example], temperature: float) -> Tensor:
        parts = []
        for example in examples:
            tokens = torch.tensor(example.trace.tokens, device=self.device)
            sampled = torch.tensor(example.trace.sampled, device=self.device)
            logits = self.run(adapter, tokens[None], use_cache=False).logits[0, sampled - 1]
            logprobs = torch.log_softmax(logits.float() / temperature, dim=-1)
            parts.append(logprobs.gather(1, tokens[sampled, None]).squeeze(1))
        return torch.cat(parts)


def _add_lora(module: str, _: object, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    if (adapter := _ADAPTER.get()) is None or module not in adapter.pairs:
        return output
    a, b = adapter.pairs[module]
    return output + (inputs[0].to(a.dtype) @ a.T @ (b * adapter.scale).T).to(output.dtype)


class PlainSampler:
    activations: ActivationCache | None = None

    def __init__(self, model: PlainModel, adapter: Adapter | None, seed: int) -> None:
        self._model = model
        self._adapter = adapter
        self._tensor = partial(torch.tensor, device=model.device)
        self._generator = torch.Generator().manual_seed(seed)

    def frozen(self, tokens: Tokens) -> None:
        return None

    def _run(self, tokens: Tensor, cache: object = None, **options: object) -> tuple[Tensor, Any]:
        """The logits of each row's next token, and the KV cache."""
        name = self._model.cache_name
        options |= {name: cache, "use_cache": True, "logits_to_keep": 1}
        output = self._model.run(self._adapter, tokens, **options)
        return output.logits[:, -1].float(), getattr(output, name)

    def _likeliest_choice(self, prefix: Tokens, how: Sampling) -> Completion:
        """The best choice. The prefix is run once, and each fork copies its KV cache."""
        first, cache = self._run(self._tensor([prefix]))

        def next_logits(texts: Sequence[Tokens]) -> Tensor:
            own = texts[0][len(prefix) :]
            return self._run(self._tensor([own]), deepcopy(cache))[0] if own else first

        return likeliest_choices(next_logits, [prefix], how)[0]

    @explaining_memory()
    @torch.inference_mode()
    def sample(self, prefixes: Sequence[Tokens], how: Sampling) -> list[Completion]:
        if not prefixes:
            return []
        if how.choices:
            return [self._likeliest_choice(prefix, how) for prefix in prefixes]
        tensor, longest = self._tensor, max(map(len, prefixes))
        inputs = tensor([[0] * (longest - len(prefix)) + list(prefix) for prefix in prefixes])
        real = tensor([[0] * (longest - len(prefix)) + [1] * len(prefix) for prefix in prefixes])
        completions = [Completion([], []) for _ in prefixes]
        going, cache = list(range(len(prefixes))), None
        for _ in range(how.max_tokens):
            positions = (real.cumsum(1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
            logits, cache = self._run(inputs, cache, attention_mask=real, position_ids=positions)
            logits = logits / (how.temperature or 1.0)
            chosen = sample_tokens(logits, tensor(going), how, self._generator)
            for row, token, logprob in zip(going, *chosen, strict=True):
                completions[row].tokens.append(token)
                completions[row].logprobs.append(logprob)
            going = [row for row in going if completions[row].tokens[-1] not in how.stop]
            if not going:
                break
            inputs = tensor([completion.tokens[-1:] for completion in completions])
            real = torch.cat([real, torch.ones_like(inputs)], dim=1)
        return completions
