"""What only models of a real width get: packed weights, cached activations, bf16 and threads."""

import itertools
import threading
from types import SimpleNamespace

import psutil
import pytest
import torch

from nestrl.engine import cores, kernels
from nestrl.engine.example import Example
from nestrl.engine.learner import Learner, with_advantages
from nestrl.engine.memory import CAP_VARIABLE
from nestrl.engine.model import load_model
from nestrl.engine.plain import PlainModel
from nestrl.engine.tree_model import TreeModel
from nestrl.types.errors import UserError
from nestrl.types.records import Trace
from nestrl.types.training import Algo, Learning
from oracle import CPU, assert_matches_oracle, converse, logprobs_and_gradients, moved_adapter
from tiny_models import save_wide

BF16 = torch.empty(0, dtype=torch.bfloat16)
NO_ONEDNN = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_wide(tmp_path_factory.mktemp("wide"))


def sampled(model, adapter, temperature=0.8):
    """A student's examples, which carry the activations that their sampler computed."""
    sampler = model.sampler(adapter, 0, model.student_cache(adapter, temperature, 0))
    return [Example.sampled_by(sampler, trace) for trace in converse(sampler, temperature, rows=9)]


def gap(logprobs, examples):
    return (logprobs - torch.tensor([p for e in examples for p in e.trace.logprobs])).abs()


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_packed_weights_match_the_oracle(kind, tmp_path):
    assert_matches_oracle(save_wide(tmp_path, kind), CPU, moved_adapter, rows=5)


@pytest.mark.parametrize(("megabytes", "layers"), [(4096, 2), (4096, 3), (3, 2), (1, 2)])
def test_cached_activations_give_the_oracles_gradients(megabytes, layers, wide, monkeypatch):
    monkeypatch.setenv(CAP_VARIABLE, str(megabytes))
    model, plain = TreeModel(wide, CPU), PlainModel(wide, CPU)
    adapter = moved_adapter(model, layers)
    examples = sampled(model, adapter)
    # Only a cache that is used gives the sampler's very bits, and only if all nodes fit.
    assert (gap(model.logprobs(adapter, examples, 0.8), examples).max() == 0) == (megabytes > 3)
    for used, temperature in (
        (adapter, 0.8),
        (adapter, 1.0),
        (moved_adapter(model, layers, 0.1), 0.8),
    ):
        expected, gradient = logprobs_and_gradients(plain, used, examples, temperature)
        logprobs, found = logprobs_and_gradients(model, used, examples, temperature)
        assert (logprobs - expected).abs().max() < 1e-4
        assert (found - gradient).abs().max() < 1e-4 * gradient.abs().max()


def stand_in_for_bf16_hardware(monkeypatch, noise=lambda: 0):
    """oneDNN's two calls, done in fp32. Returns the row count and the threads of each product."""
    calls = []

    def multiply(x, weight, bias, *_):
        assert x.dtype == weight.dtype == torch.bfloat16 and x.is_contiguous()
        calls.append((len(x), torch.get_num_threads()))
        y = x.float() @ weight.float().T + (0 if bias is None else bias.float())
        return (y * (1 + noise())).bfloat16()

    monkeypatch.setattr(kernels, "has_bf16", lambda: True)
    ops = SimpleNamespace(_reorder_linear_weight=lambda w, _: w, _linear_pointwise=multiply)
    monkeypatch.setattr(torch.ops, "mkldnn", ops)
    return calls


@pytest.mark.parametrize("hardware", ["this machine's", "a stand-in"])
def test_in_bf16_the_trainer_stays_near_the_sampler_and_the_oracle(hardware, wide, monkeypatch):
    calls = stand_in_for_bf16_hardware(monkeypatch) if hardware == "a stand-in" else [(16, 1)]
    model = TreeModel(wide, BF16)
    adapter = moved_adapter(model, size=0.02)
    cached = sampled(model, adapter)
    expected, gradient = logprobs_and_gradients(PlainModel(wide, CPU), adapter, cached, 0.8)
    for examples in cached, [Example(example.trace) for example in cached]:
        logprobs, found = logprobs_and_gradients(model, adapter, examples, 0.8)
        assert gap(logprobs, examples).mean() < 0.02 and gap(logprobs, examples).max() < 0.1
        assert 1e-4 < (logprobs - expected).abs().mean() < 0.03
        assert found.dtype == torch.float32 and torch.cosine_similarity(found, gradient, 0) > 0.999
    assert {rows % 16 for rows, _ in calls} == {0}


def test_a_narrow_model_stays_in_fp32_on_a_cpu(wide):
    def dtype(name, precision):
        return load_model(name, "cpu", precision).decoder.empty(0).dtype

    assert dtype(str(wide), "bf16") == torch.bfloat16
    assert dtype(str(wide), None) == dtype("nano-small", "bf16") == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("like", [CPU, BF16], ids=["fp32", "bf16"])
def test_training_gives_the_same_bits_however_its_threads_come_and_go(like, wide):
    def trained(*counts):
        model = TreeModel(wide, like)
        learner = Learner(model, moved_adapter(model), Learning(), 2)
        with cores.using_idle_cores(itertools.cycle(counts).__next__):
            assert cores.on_threads(cores.threads(), torch.get_num_threads) == counts[0]
            for _ in range(2):
                examples = sampled(model, learner.adapter)
                tried = [(example, sum(example.trace.tokens)) for example in examples]
                learner.grpo_step(with_advantages([tried[:5], tried[5:]], Algo()), 0.8)
            texts = ([*range(n, n + 40 + n)] for n in range(6))
            learner.sft_step([Example(Trace(text, [*range(9, len(text))])) for text in texts])
        return torch.cat([parameter.flatten() for parameter in learner.adapter.parameters()])

    alone = trained(1)
    assert alone.equal(trained(2)) and alone.equal(trained(3, 1, 2, 2, 1))


def test_two_calls_run_together_only_while_a_second_core_is_idle():
    meeting = threading.Barrier(2, timeout=30)
    with cores.using_idle_cores(lambda: 2):
        assert sorted(cores.side_by_side([meeting.wait] * 2)) == [0, 1]
        assert list(cores.side_by_side([lambda n=n: n for n in range(5)])) == [0, 1, 2, 3, 4]
    with cores.using_idle_cores(lambda: 1):
        assert set(cores.side_by_side([threading.get_ident] * 2)) == {threading.get_ident()}


@pytest.mark.parametrize("queries", [1, 3, 31, 32, 33, 67, 193])
def test_attention_gives_the_same_bits_on_any_threads(queries):
    for keys in 41, 602:
        q, (k, v) = torch.randn(1, 9, queries, 64), torch.randn(2, 1, 3, keys, 64)
        alone = kernels.attention(q, k, v, mask := torch.randn(queries, keys))
        with cores.using_idle_cores(lambda: 2):
            assert kernels.attention(q, k, v, mask).equal(alone)


@NO_ONEDNN
def test_onednns_product_is_right_and_the_same_on_any_threads():
    weight, bias, x = torch.randn(96, 700), torch.randn(96), torch.randn(700, 48).T
    product = kernels.onednn(weight, bias)
    torch.testing.assert_close(product(x), x @ weight.T + bias, rtol=0, atol=1e-3)
    alone = product(x)
    with cores.using_idle_cores(lambda: 2):
        assert product(x).equal(alone)


@pytest.mark.parametrize(("error", "outputs", "threads"), [(0, 64, 2), (2**-22, 65, 1)])
def test_a_kernel_whose_last_bits_depend_on_threads_gets_one(error, outputs, threads, monkeypatch):
    calls = stand_in_for_bf16_hardware(monkeypatch, lambda: error * (torch.get_num_threads() - 1))
    product = kernels.packed(torch.randn(outputs, 32), None, torch.bfloat16)
    with cores.using_idle_cores(lambda: 2):
        product(torch.randn(64, 32).bfloat16())
    assert calls[-1] == (64, threads)


def test_idle_cores_are_taken_one_at_a_time_and_given_up_at_once(monkeypatch):
    now = SimpleNamespace(seconds=0.0, own=0.0, idle=0.0)
    clocks = SimpleNamespace(monotonic=lambda: now.seconds, process_time=lambda: now.own)
    monkeypatch.setattr(cores, "time", clocks)
    monkeypatch.setattr(cores, "usable_cores", lambda: (range(4), 4))
    monkeypatch.setattr(
        psutil, "cpu_times", lambda percpu: [SimpleNamespace(idle=now.idle / 4)] * 6
    )
    idle_cores, counts = cores.IdleCores(), [1]
    for others in 0, 0.1, 0, 0, 2, 0.6, 4:
        now.seconds += 1
        now.own += (own := min(counts[-1], 4 - others))
        now.idle += 4 - others - own
        counts.append(idle_cores())
    assert counts == [1, 2, 3, 4, 4, 2, 3, 1]


def test_only_the_thread_that_asks_gets_the_cores(monkeypatch):
    monkeypatch.setenv(cores.THREADS_VARIABLE, "3")
    seen = []
    with cores.using_idle_cores():
        other = threading.Thread(target=lambda: seen.append(cores.threads()))
        other.start()
        other.join()
        assert (cores.threads(), seen) == (3, [1])
    assert cores.threads() == 1
    monkeypatch.setenv(cores.THREADS_VARIABLE, "all")
    with (
        pytest.raises(UserError, match="NESTRL_THREADS: 'all' is no count"),
        cores.using_idle_cores(),
    ):
        pass


@pytest.mark.parametrize("has_amx", [False, True])
def test_attention_in_bf16_is_near_fp32_by_either_kernel(has_amx, monkeypatch):
    monkeypatch.setattr(kernels, "has_bf16", lambda: True)
    monkeypatch.setattr(kernels, "has_amx", lambda: has_amx)
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, heads, 48, 64, generator=generator) for heads in (6, 2, 2))
    mask = torch.full((48, 48), -torch.inf).triu(1)
    rounded = [tensor.bfloat16() for tensor in (q, k, v, mask)]
    assert kernels.multiplies_scores(rounded[0]) != has_amx
    exact = kernels.attention(q, k, v, mask)
    torch.testing.assert_close(kernels.attention(*rounded).float(), exact, atol=0.04, rtol=0.02)
