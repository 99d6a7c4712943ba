"""The choice between labels: the search, the regressions and their confidence."""

import itertools
import math
import random
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from nestrl.engine.lora import Adapter
from nestrl.engine.model import load_model
from nestrl.engine.plain import PlainModel
from nestrl.engine.sampling import continuations, likeliest_choices
from nestrl.engine.tree_model import TreeModel
from nestrl.inner.sft import train_sft
from nestrl.inner.training import Training
from nestrl.rollouts.play import roll_out
from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.tasks.catalog import find_task
from nestrl.tasks.families import rows_family
from nestrl.tasks.family import FamilyEnvironment
from nestrl.tasks.rows import write_rows
from nestrl.tuning.comparison import few_shot_task
from nestrl.types.errors import JobError
from nestrl.types.job import Stage
from nestrl.types.records import Problem, Sampling, ToolSpec
from nestrl.types.settings import TaskSettings
from nestrl.types.task import Rows
from nestrl.types.training import JobConfig, LabelFit, Lora
from tiny_models import SHAPE, save_tiny

CPU = torch.empty(0)


def among(choices, whole=True):
    return Sampling(0, 1, frozenset(), tuple(choices), whole)


@pytest.mark.parametrize(
    ("whole", "tokens", "chance"), [(True, [5, 1, 9], 0.4), (False, [5, 0, 2, 9], 0.6 * 0.55)]
)
def test_the_likeliest_whole_label_wins_unless_the_tune_is_older(whole, tokens, chance):
    def next_logits(texts):
        return torch.tensor([[0.6, 0.4, 0.55, 0.45, 7.0]] * len(texts)).log()

    how = among([(5, 0, 2, 9), (5, 0, 3, 9), (5, 1, 9)], whole)
    (found,) = likeliest_choices(next_logits, [[8]], how)
    assert found.tokens == tokens
    assert math.exp(sum(found.logprobs)) == pytest.approx(chance)


def test_a_sure_student_is_asked_three_times_about_a_thousand_labels():
    asked = []

    def next_logits(texts):
        asked.extend(texts)
        return 5.0 * torch.eye(10)[[text[len(text) - 3] for text in texts]]

    how = among(itertools.product(range(10), repeat=3))
    found = likeliest_choices(next_logits, [[4, 0, 7], [9, 9, 1]], how)
    assert [one.tokens for one in found] == [[4, 0, 7], [9, 9, 1]]
    assert len(asked) == 2 * 3


def test_a_student_that_gives_nan_chooses_no_label():
    with pytest.raises(JobError, match="NaN"):
        likeliest_choices(lambda _: torch.full((1, 2), math.nan), [[1]], among([(0,), (1,)]))


@pytest.mark.parametrize(("kind", "engine"), [("llama", TreeModel), ("gpt2", PlainModel)])
def test_the_search_finds_what_scoring_every_label_finds(kind, engine, tmp_path):
    folder, rng = save_tiny(kind, tmp_path), random.Random(0)
    network = PlainModel(folder, CPU).network
    words = {tuple(rng.choices(range(20, 25), k=rng.randint(1, 3))) for _ in range(14)}
    choices = sorted((7, *word, 9) for word in words)
    following = continuations(choices)

    def logprob(prefix, choice):
        logits = network(torch.tensor([[*prefix, *choice]])).logits[0, len(prefix) - 1 :]
        return sum(
            (logits[at, token] - logits[at, list(following[choice[:at]])].logsumexp(0)).item()
            for at, token in enumerate(choice)
        )

    prefixes = [rng.choices(range(264), k=rng.randint(2, 6)) for _ in range(8)]
    sampler = engine(folder, CPU).sampler(None, 0)
    found = sampler.sample(prefixes, among(choices))
    assert found != sampler.sample(prefixes, among(choices, whole=False))
    for prefix, one in zip(prefixes, found, strict=True):
        best, choice = max((logprob(prefix, choice), choice) for choice in choices)
        assert (tuple(one.tokens), sum(one.logprobs)) == (choice, pytest.approx(best, abs=1e-4))


LABELS = tuple(first + second for first in "abcd" for second in "wxyz")


def noisy_rows(count, seed):
    """A label's own letter makes up a quarter of its texts, so no student can always be right."""
    rng, letters = random.Random(seed), "ABCDEFGHIJKLMNOP"
    return [
        Problem(prompt="".join(rng.choices(letters + 5 * letters[n], k=10)), answer=LABELS[n])
        for n in (row % len(LABELS) for row in range(count))
    ]


def tuned(student, problems, tools=(), parent=None):
    """A job with the regressions and one small step, in this process."""
    rows = Rows(
        folder=Path(),
        inputs=("text",),
        label="code",
        max_characters=20,
        labels=LABELS,
        scorer="exact",
        tools=tools,
    )
    family, model = rows_family(rows), load_model(str(student), "cpu")
    config = JobConfig(student="small", steps=1, lora=Lora(rank=2, layers=1))
    run = Training(
        model=model,
        adapter=parent or Adapter.new(model.shapes, config.lora, 0, model.device),
        family=family,
        prompt_format=PromptFormat.of(family, 1, str(student)),
        env=FamilyEnvironment(family),
        problems=problems,
        order=iter(()),
        rng=random.Random(0),
        allowance=math.inf,
    )
    fit = LabelFit(rows=len(problems), pooled=not tools)
    list(train_sft(run, Stage(kind="supervised", config=config, label_fit=fit)))
    return run


def answers(run, problems, sampler=None, **changes):
    sampler = sampler or run.model.sampler(run.adapter, 0)
    return roll_out(sampler, run.env, replace(run.prompt_format, **changes), problems, 0)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = save_tiny("llama", tmp_path_factory.mktemp("llama"))
    # Wider weights, which leave the readout room to overrule the model's own leaning.
    wider = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.06}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**SHAPE | wider)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def fitted(llama):
    return tuned(llama, noisy_rows(240, 0))


@pytest.mark.slow
def test_confidence_is_calibrated_on_unseen_rows(fitted):
    made = answers(fitted, noisy_rows(480, 1))
    accuracy = fmean(rollout.reward for rollout in made)
    assert 2 / len(LABELS) < accuracy < 0.9
    assert fmean(rollout.confidence for rollout in made) == pytest.approx(accuracy, abs=0.05)


def test_an_older_tunes_format_is_answered_token_by_token(fitted):
    problems = noisy_rows(48, 2)
    pairs = zip(
        answers(fitted, problems), answers(fitted, problems, whole_labels=False), strict=True
    )
    gains = [new.confidence - old.confidence for new, old in pairs]
    assert min(gains) > -1e-5 and max(gains) > 1e-3


@pytest.mark.parametrize("tools", [(), (ToolSpec("find", "Find.", ("what",)),)])
def test_a_fitted_adapter_is_plain_lora(tools, llama, fitted, tmp_path):
    run = tuned(llama, noisy_rows(48, 0), tools) if tools else fitted
    assert len(run.adapter.fixed) == (1 if tools else 3)
    run.adapter.save(tmp_path, str(llama))
    plain, problems = PlainModel(llama, CPU), noisy_rows(6, 3)
    sampler = plain.sampler(Adapter.load(tmp_path, plain.shapes, plain.device), 0)
    ours, theirs = (answers(run, problems, one, max_turns=1) for one in (None, sampler))
    assert [r.transcript for r in ours] == [r.transcript for r in theirs]
    assert [r.confidence for r in ours] == pytest.approx([r.confidence for r in theirs], abs=1e-3)


def test_a_job_that_goes_on_from_a_saved_fit_leaves_its_pooled_head(llama, fitted, tmp_path):
    fitted.adapter.save(tmp_path, str(llama))
    parent = Adapter.load(tmp_path, fitted.model.shapes, fitted.model.device)
    before, after = parent.snapshot(), tuned(llama, noisy_rows(32, 4), parent=parent).adapter
    head = [module for module in fitted.adapter.fixed if "self_attn" in module]
    assert len(head) == 2
    for module in head:
        torch.testing.assert_close(after.pairs[module], before.pairs[module], rtol=0, atol=0)


def test_a_student_that_cannot_take_the_regressions_says_so(fitted, tmp_path):
    (note,) = tuned(save_tiny("gpt2", tmp_path), noisy_rows(16, 0)).notes
    assert "the label regressions need a Llama, Qwen2 or Qwen3 student" in note
    assert fitted.notes == []


def test_the_few_shot_rival_shows_only_the_rows_that_fit(llama, tmp_path):
    student = shutil.copytree(llama, tmp_path / "student")
    LlamaConfig.from_pretrained(llama, max_position_embeddings=256).save_pretrained(student)
    rows = Rows(folder=tmp_path, inputs=("text",), label="code", max_characters=20, scorer="exact")
    for split in "train", "sealed":
        write_rows(tmp_path, split, noisy_rows(32, 0))
    task = find_task("calc_chain", TaskSettings()).model_copy(update={"rows": rows})
    shown = few_shot_task(task, str(student))
    prompt_format = PromptFormat.of(rows_family(shown.rows), 1, str(student))
    spare = 256 - len(prompt_format.opening("A" * 10)) - prompt_format.max_turn_tokens
    assert 0 <= spare < 256 / (len(shown.rows.shots) / 2)
