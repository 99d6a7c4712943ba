"""The one loop that plays a student's turns: in either trainer, in the eval and in serving."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from nestrl.rollouts.constrained import sample_within
from nestrl.rollouts.prompt_format import ANSWER, PromptFormat
from nestrl.types.records import (
    Completion,
    Environment,
    Exchange,
    Message,
    Problem,
    RolloutId,
    Sampler,
    Sampling,
    ToolCall,
    Trace,
    Transcript,
)


@dataclass(frozen=True)
class Rollout:
    trace: Trace
    transcript: Transcript
    reward: float | None
    confidence: float | None = None
    """The answer's probability among the labels, if it was restricted to them."""


def roll_out(
    sampler: Sampler,
    env: Environment,
    prompt_format: PromptFormat,
    problems: Sequence[Problem],
    temperature: float,
    on_results: Callable[[Sequence[Exchange]], None] = lambda turn: None,
) -> list[Rollout]:
    """Play one rollout for each entry of `problems`. They take each turn together.

    A rollout ends with an answer, with a turn that has no call, or when its turns or tokens run
    out. Of several answers in one turn the last counts, and that turn's other calls are not run.

    Where the format has labels, a greedy rollout always ends with one of them, and where it has a
    grammar, it keeps to that. A sampled rollout is left free, so that training sees the
    probabilities that it was sampled with.

    `on_results` hears the calls and results of each turn, for a sampler that needs them as text.
    """
    syntax = prompt_format.syntax
    how = Sampling(temperature, prompt_format.max_turn_tokens, syntax.stop)
    max_tokens = prompt_format.max_rollout_tokens
    ids = env.open(problems)
    opened, distinct = dict(zip(ids, problems, strict=True)), {id(p): p for p in problems}
    openings = {key: prompt_format.opening(p.prompt, p.conversation) for key, p in distinct.items()}
    traces = {id_: Trace(list(openings[id(problem)])) for id_, problem in opened.items()}
    exchanges: dict[int, list[Exchange]] = {id_: [] for id_ in ids}
    answers: dict[int, str] = {}
    confidences: dict[int, float] = {}
    labels = prompt_format.choices if temperature == 0 else {}
    among_labels = replace(how, choices=tuple(labels), whole_choices=prompt_format.whole_labels)
    going = list(ids)

    def sample(some: Sequence[RolloutId], how: Sampling) -> dict[RolloutId, Completion]:
        is_free = how.temperature or how.choices
        limits = [
            None if is_free else prompt_format.constraint(opened[i].conversation) for i in some
        ]
        completions = sample_within(sampler, [traces[id_].tokens for id_ in some], how, limits)
        return dict(zip(some, completions, strict=True))

    for turns_left in reversed(range(prompt_format.max_turns)):
        may_call = [i for i in going if turns_left and len(traces[i].tokens) < max_tokens]
        asked = {}
        for id_, completion in sample(may_call if labels else going, how).items():
            calls = syntax.parse(completion.tokens)
            answer = final_answer(calls)
            if answer is None and calls and turns_left:
                asked[id_] = (completion.tokens, calls)
            elif labels:
                continue
            elif answer is not None:
                answers[id_] = answer
            traces[id_].write(completion.tokens, completion.logprobs)
        ending = [id_ for id_ in going if labels and id_ not in asked]
        for id_, completion in sample(ending, among_labels).items():
            traces[id_].write(completion.tokens, completion.logprobs)
            answers[id_] = labels[tuple(completion.tokens)]
            confidences[id_] = math.exp(sum(completion.logprobs))
        turns = run_calls(env, {id_: calls for id_, (_, calls) in asked.items()})
        for id_, turn in turns.items():
            sampled, _ = asked[id_]
            exchanges[id_] += turn
            on_results(turn)
            traces[id_].read(syntax.replies(sampled, [Message("tool", e.result) for e in turn]))
        going = [id_ for id_ in asked if labels or len(traces[id_].tokens) < max_tokens]
        if not going:
            break
    done = {id_: Transcript(tuple(exchanges[id_]), answers.get(id_)) for id_ in ids}
    rewards = zip(ids, env.score(done), strict=True)
    return [Rollout(traces[i], done[i], reward, confidences.get(i)) for i, reward in rewards]


def final_answer(calls: Sequence[ToolCall]) -> str | None:
    answers = [call.args["value"] for call in calls if call.name == ANSWER.name and not call.error]
    return answers[-1] if answers else None


def run_calls(
    env: Environment, asked: Mapping[RolloutId, Sequence[ToolCall]]
) -> dict[RolloutId, list[Exchange]]:
    """Run the calls of one turn of each rollout."""
    runnable = [(id_, call) for id_, calls in asked.items() for call in calls if not call.error]
    results = iter(env.call(runnable))
    return {
        id_: [answered(c, "" if c.error else next(results)) for c in calls]
        for id_, calls in asked.items()
    }


def answered(call: ToolCall, result: str) -> Exchange:
    """A call with its result. One that cannot run gets its error instead."""
    return Exchange(call, f"error: {call.error}" if call.error else result)
