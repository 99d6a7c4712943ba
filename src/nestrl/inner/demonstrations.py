"""A job's problems as traces to imitate: the solution's calls, their results, and the answer."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, dropwhile, groupby, islice

import torch

from nestrl.engine.example import Example
from nestrl.engine.labels.pooling import pooled_heads
from nestrl.engine.labels.readout import Seen, Written, fit_readout
from nestrl.engine.lora import Adapter, Pair
from nestrl.engine.sampling import continuations
from nestrl.engine.tree_model import TreeModel
from nestrl.inner.training import Training
from nestrl.rollouts.play import run_calls
from nestrl.tasks.swaps import Swaps
from nestrl.types.errors import JobError
from nestrl.types.records import Problem, Sampling, Trace, Transcript

MAX_TOKENS = 8192
# The frozen layers' output is kept for a problem that comes again, up to this much.
_KEPT_BYTES = 1 << 30
_A_PASS = 16
_MAX_FOLDS = 10


class Demonstrations:
    """The SFT examples of a job. Problems are named by their index among those to imitate."""

    def __init__(self, run: Training, swaps: float = 0.0) -> None:
        """`swaps` is the share of the copied values that `variants` replaces."""
        self._problems = [problem for problem in run.problems if getattr(problem, "imitate", True)]
        if not self._problems:
            raise JobError("data.py: every problem has imitate set to false; leave some to learn")
        self._run = run
        self._swaps, self._swapped = swaps, Swaps(self._problems if swaps else ())
        self._choices = {label: tokens for tokens, label in run.prompt_format.choices.items()}
        self._following = continuations(run.prompt_format.choices)
        self._traces: dict[int, Trace] = {}
        self._kept: dict[int, Example] = {}
        self._cross_fitted: list[Adapter] = []
        """For each fold, the adapter in training with a pooled head that has not seen the fold."""
        self._uses: Counter[int] = Counter()
        """The number of times that each problem is still to come. Those that recur are kept."""
        self._room = _KEPT_BYTES

    def __len__(self) -> int:
        return len(self._problems)

    def sample(self, count: int) -> list[int]:
        return list(islice(self._order(), count))

    def batches(self, count: int, size: int, without: Sequence[int]) -> list[list[int]]:
        order = (index for index in self._order() if index not in without)
        batches = [list(islice(order, size)) for _ in range(count)]
        self._uses.update(chain(*batches))
        return batches

    def _order(self) -> Iterator[int]:
        """Endless epochs, with each answer spread evenly, so that a batch is like the whole."""
        rng, by_answer = self._run.rng, defaultdict(list)
        for index, problem in enumerate(self._problems):
            by_answer[problem.answer].append(index)
        while True:
            places = [
                ((place + rng.random()) / len(group), index)
                for group in by_answer.values()
                for place, index in enumerate(rng.sample(group, len(group)))
            ]
            yield from (index for _, index in sorted(places))

    def labelled(self, most: int) -> list[int]:
        """Problems whose answer is a label; none unless there are two labels to choose between."""
        epoch = self.sample(len(self))
        found = [index for index in epoch if self._problems[index].answer in self._choices][:most]
        self._uses.update(found)
        return found if len({self._problems[index].answer for index in found}) > 1 else []

    def traces(self, indices: Sequence[int]) -> list[Trace]:
        fresh = [index for index in dict.fromkeys(indices) if index not in self._traces]
        for some in in_passes(fresh):
            made = self._follow([self._problems[index] for index in some])
            self._traces.update(zip(some, made, strict=True))
        return [self._traces[index] for index in indices]

    def examples(self, adapter: Adapter, indices: Sequence[int]) -> list[Example]:
        fresh = [index for index in dict.fromkeys(indices) if index not in self._kept]
        made = dict(zip(fresh, self._run.model.examples(adapter, self.traces(fresh)), strict=True))
        self._uses.subtract(indices)
        for index, example in made.items():
            if self._uses[index] > 0 and example.frozen is not None and self._room > 0:
                self._kept[index] = example
                self._room -= example.frozen.nbytes
        return [made.get(index) or self._kept[index] for index in indices]

    def variants(self, adapter: Adapter, indices: Sequence[int]) -> list[Example]:
        """Examples to take a step on, with some of their copied values swapped."""
        if not self._swaps:
            return self.examples(adapter, indices)
        run = self._run
        varied = [self._swapped.variant(self._problems[i], self._swaps, run.rng) for i in indices]
        return run.model.examples(adapter, self._follow(varied))

    def pooled(self, model: TreeModel, adapter: Adapter, indices: Sequence[int]) -> Adapter:
        """The adapter with a pooled head, if the model can take one."""
        pairs = zip(indices, self.traces(indices), strict=True)
        texts = [trace.tokens[: min(self._forks(index))] for index, trace in pairs]
        numbers = {label: number for number, label in enumerate(self._choices)}
        classes = [numbers[self._problems[index].answer] for index in indices]
        folds = self._folds(indices)
        if not (heads := pooled_heads(model.decoder, texts, classes, adapter.first_layer, folds)):
            return adapter
        self._cross_fitted = [adapter.with_fixed(head) for head in heads[1:]]
        return adapter.with_fixed(heads[0])

    @torch.no_grad()
    def with_readout(
        self, model: TreeModel, adapter: Adapter, indices: Sequence[int], unseen: int
    ) -> Adapter:
        """The adapter with its choice between labels fitted to the problems.

        If the steps left out the first `unseen` of them, those alone calibrate it.
        """
        (module,) = model.decoder.projections[-1][-1].shapes
        folds = self._folds(indices)
        unseeing = self._cross_fitted or [adapter] * _MAX_FOLDS
        if self._cross_fitted:
            self._kept.clear()  # They were made under the whole head.
        how = Sampling(0, 0, frozenset(), tuple(self._choices.values()))

        def search(readout: Pair, places: list[int]) -> list[float]:
            some = [indices[place] for place in places]
            turns = [self._choices[self._problems[index].answer] for index in some]
            prefixes = [t.tokens[: -len(u)] for t, u in zip(self.traces(some), turns, strict=True)]
            sampler = model.sampler(unseeing[folds[places[0]]].with_fixed({module: readout}), 0)
            found = zip(sampler.sample(prefixes, how), turns, strict=True)
            return [math.exp(sum(c.logprobs)) - (tuple(c.tokens) == turn) for c, turn in found]

        def batches() -> Iterator[Seen]:
            for fold, places in groupby(range(len(indices)), folds.__getitem__):
                for some in in_passes(list(places)):
                    examples = self.examples(unseeing[fold], [indices[place] for place in some])
                    written = [w for place in some for w in self._written(indices[place], place)]
                    yield *model.last_layer(unseeing[fold], examples), written

        has_calls = bool(self._run.family.specs)
        readout = fit_readout(
            model.decoder.unembedding(), batches(), folds, search, has_calls, unseen or len(indices)
        )
        return adapter.with_fixed({module: readout})

    def _written(self, index: int, place: int) -> list[Written]:
        trace, forks = self._traces[index], self._forks(index)
        return [
            Written(trace.tokens[at], forks.get(at, frozenset()), place) for at in trace.sampled
        ]

    def _folds(self, indices: Sequence[int]) -> list[int]:
        """A fold for each of `labelled`'s problems, such that a fold has some of every label.

        A row that is left out alone weakens its own label and no rival, and so seems too hard.
        """
        labels = {self._problems[index].answer for index in indices}
        count = min(max(2, round(len(indices) / len(labels))), _MAX_FOLDS)
        return [place * count // len(indices) for place in range(len(indices))]

    def _forks(self, index: int) -> dict[int, frozenset[int]]:
        """The tokens that are open at each position of the label, from where labels first part."""
        turn = self._choices[self._problems[index].answer]
        start = len(self._traces[index].tokens) - len(turn)
        options = ((start + at, frozenset(self._following[turn[:at]])) for at in range(len(turn)))
        if self._run.family.specs:
            # A label's last tokens also end every call, so they are left as they are.
            return {at: tokens for at, tokens in options if len(tokens) > 1}
        return dict(dropwhile(lambda place: len(place[1]) == 1, options))

    def _follow(self, problems: Sequence[Problem]) -> list[Trace]:
        """The traces of the problems, with each solution's calls run in the environment."""
        run = self._run
        opened = dict(zip(run.env.open(problems), problems, strict=True))
        calls = {id_: list(map(run.family.as_call, p.solution)) for id_, p in opened.items()}
        turns = run_calls(run.env, calls)
        shown = {id_: Transcript(tuple(turns[id_]), p.answer) for id_, p in opened.items()}
        run.env.score(shown)  # Which closes the rollouts.
        traces = [run.prompt_format.trace(problem, shown[id_]) for id_, problem in opened.items()]
        if any(len(trace.tokens) > MAX_TOKENS for trace in traces):
            raise JobError(f"data.py: a problem with its solution is over {MAX_TOKENS:,} tokens")
        return traces


def in_passes(indices: Sequence[int]) -> Iterator[Sequence[int]]:
    return (indices[start : start + _A_PASS] for start in range(0, len(indices), _A_PASS))
