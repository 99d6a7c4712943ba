"""The costly calls: products with frozen weights of 16 bits, and attention. They use idle cores."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from nestrl.engine.cores import on_threads, threads
from nestrl.engine.processor import has_amx, has_bf16

Linear = Callable[[Tensor], Tensor]

_ATTENTION = partial(functional.scaled_dot_product_attention, enable_gqa=True)
_LEAST_PAIRS = 3000
"""With fewer queries times keys, building oneDNN's kernels for a shape costs more than it saves.
The fused kernel takes about as long for one query as for twelve."""
_PROBED_OUTPUTS = 200_000
"""Another order of summing changes about one bf16 output in a thousand, so this many show it."""
_splits_exactly: dict[tuple[object, ...], bool] = {}


def packed(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Linear:
    """The product in `dtype`. Where the processor lacks bf16, fp32 results are rounded to it."""
    if dtype == torch.bfloat16 and has_bf16():
        return onednn(weight.to(dtype).contiguous(), bias)
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        return partial(functional.linear, weight=weight.to(dtype), bias=bias)
    # Few rows are bound by memory traffic, so the weight is kept as fp16. The sums are in fp32.
    with warnings.catch_warnings(action="ignore"):
        halves = torch.ops.quantized.linear_prepack_fp16(
            weight.contiguous().float(), None if bias is None else bias.float()
        )
    # Called through `torch.ops`, it would spend longer on its arguments than on a few rows.
    handle = torch.ops.quantized.linear_dynamic_fp16.default._handle

    def product(x: Tensor) -> Tensor:
        # FBGEMM gives each thread some of the outputs, and never part of a sum.
        return on_threads(threads(), torch._C._dispatch_call_boxed, handle, x, halves)

    return product if dtype == torch.float32 else lambda x: product(x.float()).to(dtype)


def onednn(weight: Tensor, bias: Tensor | None) -> Linear:
    """oneDNN's product. It may split sums between threads, so each shape is first tried on both."""
    laid_out, outputs = torch.ops.mkldnn._reorder_linear_weight(weight, 64), len(weight)

    def multiply(x: Tensor) -> Tensor:
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, laid_out, bias, "none", [], "")
        return y

    def product(x: Tensor) -> Tensor:
        count = threads()
        key = count, x.shape, x.dtype, outputs, bias is None
        if count > 1 and key not in _splits_exactly:
            tries, generator = 1 + _PROBED_OUTPUTS // (len(x) * outputs), torch.Generator()
            probes = torch.randn(tries, *x.shape, generator=generator).to(x)
            same = (multiply(p).equal(on_threads(count, multiply, p)) for p in probes)
            _splits_exactly[key] = all(same)
        return on_threads(count if _splits_exactly.get(key) else 1, multiply, x.contiguous())

    return product


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Attention, on [batch, heads, rows, dim]. Heads that are as small as a nano's take one thread.

    So do fewer than 32 queries, whose rounding follows the alignment of each thread's scratch
    space, and bf16, where the number of threads picks the kernel.
    """
    is_large = len(q) * max(q.shape[2], 12) * k.shape[2] >= _LEAST_PAIRS
    # The fused kernel's backward pass is slow even on a few rows.
    if multiplies_scores(q) and (is_large or q.requires_grad):
        return _by_products(q, k, v, mask)
    splits_exactly = q.shape[2] >= 32 and q.dtype == torch.float32
    count = threads() if splits_exactly and q.shape[3] >= 64 else 1
    return on_threads(count, _ATTENTION, q, k, v, mask)


def multiplies_scores(like: Tensor) -> bool:
    """Whether attention is plain products, which store every score.

    In bf16 without AMX, torch's fused kernel takes twice as long, and is no nearer to fp32.
    """
    return like.dtype == torch.bfloat16 and like.is_cpu and has_bf16() and not has_amx()


def _by_products(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    batch, heads, rows, dim = q.shape
    by_key_head = batch * k.shape[1], -1, dim
    # Left strided, the keys would be copied as they are transposed, which is far slower.
    scores = (q * dim**-0.5).reshape(by_key_head) @ k.reshape(by_key_head).contiguous().mT
    weights = scores.view(batch, heads, rows, -1).add_(mask).softmax(-1)
    return torch.bmm(weights.view_as(scores), v.reshape(by_key_head)).view(q.shape)


def padded(x: Tensor) -> Tensor:
    """bf16 rows on a CPU, padded to one of a few counts, since oneDNN builds a kernel for each."""
    if x.dtype != torch.bfloat16 or not x.is_cpu:
        return x
    spare = -len(x) % (16 if len(x) <= 128 else 32 if len(x) <= 256 else 64)
    return functional.pad(x, (0, 0, 0, spare)) if spare else x


def on_padded(product: Linear, like: Tensor) -> Linear:
    return product if like.dtype == torch.float32 else lambda x: product(padded(x))[: len(x)]
