"""The end of the writer's last stage: its new choices, moved back into an adapter that can write.

The writer's code is greedy, so no reward holds it in place, and the replay's large steps wreck it.
The writer from before the stage therefore learns the replayed one's chance of each value of each
choice, amid the warm start's demonstrations, which keep its code.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch

from nestrl.agents.role import save_role
from nestrl.engine.example import Example
from nestrl.engine.learner import Learner
from nestrl.engine.lora import Adapter
from nestrl.engine.model import Model, load_model
from nestrl.store.files import new_folder
from nestrl.types.records import Progress, Tokens, Trace
from nestrl.types.settings import Settings
from nestrl.types.training import Learning, Optim, Scheduler

_LEARNING = Learning(optim=Optim(lr=1e-4), scheduler=Scheduler(type="linear", min_lr=2e-5))
_COPIES = 10
"""A choice's forks share this many places in a batch, by their chances."""


def distil(
    batches: Sequence[Sequence[Trace]],
    start: Path,
    teacher: Path,
    out: Path,
    settings: Settings,
    progress: Progress,
) -> None:
    model = load_model(settings.agent.model, settings.device, settings.precision)
    adapter, chooser = (Adapter.load(one, model.shapes, model.device) for one in (start, teacher))
    learner = Learner(model, adapter, _LEARNING, len(batches))
    for done, batch in enumerate(batches):
        progress.update("distilling", done, len(batches))
        learner.sft_step(as_chosen(batch, model, chooser))
    with new_folder(out) as folder:
        adapter.save(folder, settings.agent.model, torch.float16)
        save_role(folder, settings.agent)


@torch.no_grad()
def as_chosen(batch: Sequence[Trace], model: Model, chooser: Adapter) -> list[Example]:
    """The batch with each fork as often as `chooser` would take it. Forks share a prefix."""
    by_prefix: dict[Tokens, list[Example]] = defaultdict(list)
    for trace in batch:
        by_prefix[tuple(trace.tokens[: trace.sampled[0]])].append(Example(trace))
    kept = [some[0] for some in by_prefix.values() if not some[1:]]
    choices = [some for some in by_prefix.values() if some[1:]]
    if forks := [fork for some in choices for fork in some]:
        parts = model.logprobs(chooser, forks, 1.0).split([len(f.trace.sampled) for f in forks])
        totals = torch.stack([part.sum() for part in parts]).split(list(map(len, choices)))
        chances = torch.cat([total.softmax(0) for total in totals]).tolist()
        for fork, chance in zip(forks, chances, strict=True):
            kept += [fork] * round(_COPIES * chance)
    return kept
