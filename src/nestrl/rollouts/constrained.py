"""Greedy decoding within a grammar, on any sampler.

A tuned student nearly always keeps to the grammar unaided. So it writes freely, and only where a
token breaks the grammar does it choose again, among the tokens that are allowed there. The result
is the same as if every step had been masked.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from nestrl.rollouts.tokenizer import ChatTokenizer
from nestrl.types.errors import UserError
from nestrl.types.records import Completion, Sampler, Sampling, Tokens
from nestrl.types.strict import one_line

_FREE_TOKENS = 16
"""The tokens that are written between checks. Those after a break are wasted."""
_CLOSING_TOKENS = 256
"""The most that a reply may take past its limit, to close what it has opened."""


class Constraint:
    """One reply's place in a grammar."""

    def __init__(self, grammar: str, tokenizer: ChatTokenizer, end: int) -> None:
        self._matcher = _compiled(grammar, tokenizer, end).deep_copy()
        self._tokenizer = tokenizer
        self._end = end

    def take(self, tokens: Tokens) -> int:
        """Move over the tokens for as long as they are allowed, and return how many were."""
        stop = self._tokenizer.control_tokens
        text = [token for token in tokens if token not in stop]
        known = _vocabulary(self._tokenizer, self._end).vocab_size
        # A model may have more embeddings than its tokenizer has tokens.
        text = text[: next((at for at, token in enumerate(text) if token >= known), None)]
        count = self._matcher.validate_tokens(text)
        self._matcher.consume_tokens(text[:count])
        is_ending = count == len(tokens) - 1 and tokens[-1] in stop and self.is_whole
        return count + is_ending

    @property
    def is_whole(self) -> bool:
        return self._matcher.is_accepting()

    def allowed(self, is_closing: bool) -> tuple[int, ...]:
        """The tokens that may come next. A closing reply gets only the quickest way out."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(mask, bitorder="little")
        if is_closing:
            is_in_string = allowed[self._tokenizer.text("~")[-1]]
            for mark in '"' if is_in_string else "}],":
                if allowed[token := self._tokenizer.text(mark)[-1]]:
                    return (token,)
        return tuple(allowed.nonzero()[0].tolist())


def sample_within(
    sampler: Sampler,
    prefixes: Sequence[Tokens],
    how: Sampling,
    constraints: Sequence[Constraint | None],
) -> list[Completion]:
    """The greedy completion of each prefix, within its constraint if it has one."""
    if not any(constraints):
        return sampler.sample(prefixes, how) if prefixes else []
    done = [Completion([], []) for _ in prefixes]

    def write(rows: Sequence[int], how: Sampling) -> list[int]:
        """Add to the rows, and return those that broke their grammar."""
        texts, broken = [[*prefixes[row], *done[row].tokens] for row in rows], []
        for row, said in zip(rows, sampler.sample(texts, how) if rows else (), strict=True):
            tokens = said.tokens[: max(1, most - len(done[row].tokens))]
            count = constraint.take(tokens) if (constraint := constraints[row]) else len(tokens)
            done[row].tokens.extend(tokens[:count])
            done[row].logprobs.extend(said.logprobs[:count])
            broken += [row] * (count < len(tokens))
        return broken

    def goes_on(row: int) -> bool:
        tokens, constraint = done[row].tokens, constraints[row]
        is_open = constraint is not None and not constraint.is_whole
        is_stopped = bool(tokens) and tokens[-1] in how.stop
        return not is_stopped and len(tokens) < most + _CLOSING_TOKENS * is_open

    most, going = how.max_tokens, list(range(len(prefixes)))
    while going:
        closing = [row for row in going if len(done[row].tokens) >= most]
        free = [row for row in going if row not in closing]
        alike = defaultdict(list)
        for row in write(free, replace(how, max_tokens=min(most, _FREE_TOKENS))) + closing:
            if constraint := constraints[row]:
                alike[constraint.allowed(row in closing)].append(row)
        stuck = alike.pop((), [])
        for allowed, rows in alike.items():
            stuck += write(rows, replace(how, choices=tuple((token,) for token in allowed)))
        going = [row for row in going if goes_on(row) and row not in stuck]
    return done


@functools.lru_cache(maxsize=64)
def _compiled(grammar: str, tokenizer: ChatTokenizer, end: int) -> LLMatcher:
    matcher = LLMatcher(_vocabulary(tokenizer, end), grammar, log_level=0)
    if matcher.is_error():
        cause = matcher.get_error().strip().partition("\n")[0]
        raise UserError(f"the schema cannot be enforced ({one_line(cause, 200)}); simplify it")
    return matcher


@functools.lru_cache(maxsize=4)
def _vocabulary(tokenizer: ChatTokenizer, end: int) -> LLTokenizer:
    return LLTokenizer(tokenizer.as_json(), eos_token=end)
