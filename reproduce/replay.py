"""More passes over the groups of the writer's last stage, whose jobs are too slow to use only once.

Those groups were sampled at a high temperature, to try choices that the writer had given up. Each
token is weighted by its importance ratio, so it is the policy at temperature 1 that improves.
"""

from pathlib import Path

import torch

from nestrl.agent_env.saved import SavedEpisode
from nestrl.agents.dialogue import Dialogue
from nestrl.agents.role import save_role
from nestrl.engine.learner import Learner, with_advantages
from nestrl.engine.lora import Adapter
from nestrl.engine.model import load_model
from nestrl.outer.checkpoints import read_steps
from nestrl.store.files import new_folder
from nestrl.store.runs import newest_weights
from nestrl.types.records import Message, Progress, Trace, Turn
from nestrl.types.settings import Settings
from nestrl.types.training import Learning, Loss, Optim

PASSES = 6
_LEARNING = Learning(
    updates=3, optim=Optim(lr=1.5e-4), loss=Loss(type="clip", max_ratio=4, kl_tau=0)
)


def replay(run: Path, out: Path, settings: Settings, progress: Progress) -> None:
    agent = settings.agent
    model = load_model(agent.model, settings.device, settings.precision)
    adapter = Adapter.load(newest_weights(run), model.shapes, model.device)
    folders = (run / "episodes" / name for step in read_steps(run) for name in step.groups)
    played = [[SavedEpisode.at(one) for one in sorted(folder.glob("[0-9]*"))] for folder in folders]
    # Updates take the groups in turn, so each gets its share of those with real students.
    played.sort(key=lambda group: group[0].manifest.task.students is None)
    groups = []
    for group in played:
        examples = model.examples(adapter, [_trace(episode) for episode in group])
        groups.append([(e, one.result.reward) for e, one in zip(examples, group, strict=True)])
    learner = Learner(model, adapter, _LEARNING, PASSES)
    advantaged = with_advantages(groups, settings.outer.algo)
    for done in range(PASSES):
        progress.update("replaying", done, PASSES)
        learner.grpo_step(advantaged, temperature=1.0)
    with new_folder(out) as folder:
        adapter.save(folder, agent.model, torch.float16)
        save_role(folder, agent)


def _trace(episode: SavedEpisode) -> Trace:
    agent = episode.manifest.settings.agent
    dialogue, new = Dialogue(agent.model, role=agent.role), list[Message]()
    for said in episode.conversation():
        if not isinstance(said, Turn):
            new.append(said)
        elif said.tokens:
            dialogue.hear(new)
            dialogue.speak(said.tokens, said.logprobs)
            new = []
    return dialogue.trace
