"""Decoding within a grammar, by a random model that would never keep to one."""

import json

import jsonschema
import pytest

from call_logs import TOOLS, save_student
from nestrl.engine.model import load_model
from nestrl.rollouts.constrained import Constraint, sample_within
from nestrl.rollouts.grammars import reply_grammar
from nestrl.rollouts.tokenizer import load_tokenizer
from nestrl.tasks.scorers import as_calls, as_tags
from nestrl.types.records import Chat, Sampling
from nestrl.types.task import Replies
from tiny_models import save_tiny

SCHEMA = {
    "type": "object",
    "properties": {
        "notes": {"type": "array", "items": {"type": "string"}, "minItems": 1},
        "kind": {"enum": ["a", "b"]},
        "count": {"type": "integer", "minimum": 3},
    },
    "required": ["kind", "count", "notes"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module", params=["tags as text", "tags as tokens"])
def student(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("student")
    return save_student(folder) if "text" in request.param else str(save_tiny("qwen3", folder))


def replies_of(student, replies, chat=None, most=12):
    tokenizer, sampler = load_tokenizer(student), load_model(student, "cpu").sampler(None, 0)
    grammar, end = reply_grammar(replies, chat, tokenizer), max(tokenizer.control_tokens)
    prefixes = [tokenizer.text(f"row {number}") for number in range(6)]
    limits = [Constraint(grammar, tokenizer, end) for _ in prefixes]
    done = sample_within(sampler, prefixes, Sampling(0, most, tokenizer.control_tokens), limits)
    return [tokenizer.decode(one.tokens) for one in done]


def test_a_reply_that_runs_out_of_tokens_still_keeps_to_its_schema(student):
    for reply in replies_of(student, Replies(answer_schema=json.dumps(SCHEMA))):
        jsonschema.validate(json.loads(reply), SCHEMA)


def test_a_required_call_is_one_of_those_asked_for_with_typed_arguments(student):
    functions = [tool["function"] for tool in TOOLS]
    chat = Chat(messages=[], functions=functions, must_call=["lights"], is_one_call=True)
    for reply in replies_of(student, Replies(), chat):
        (call,) = as_calls(reply)
        assert call in [{"name": "lights", "arguments": {"on": on}} for on in (True, False)]


def test_only_known_tags_are_given(student):
    for reply in replies_of(student, Replies(tags=("a b", "c.d"), tag_marks=("", "|", ""))):
        assert reply and set(as_tags(reply)) <= {"a b", "c.d"}


def test_it_is_the_same_as_masking_every_step(student):
    tokenizer, sampler = load_tokenizer(student), load_model(student, "cpu").sampler(None, 0)
    grammar, end = r"start: /[a-m ]{30}/", max(tokenizer.control_tokens)
    prefix, how = [*tokenizer.text("row")], Sampling(0, 40, tokenizer.control_tokens)
    (ours,) = sample_within(sampler, [prefix], how, [Constraint(grammar, tokenizer, end)])
    place, masked = Constraint(grammar, tokenizer, end), []
    while not place.is_whole:
        choices = tuple((token,) for token in place.allowed(is_closing=False))
        (step,) = sampler.sample([prefix + masked], Sampling(0, 1, how.stop, choices))
        assert place.take(step.tokens) == 1
        masked += step.tokens
    assert ours.tokens[:-1] == masked
