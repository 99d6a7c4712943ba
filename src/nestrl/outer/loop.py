"""The outer loop: asynchronous GRPO on the agent.

A group is several episodes on one task with one job seed. In each, the agent writes a job, a worker
runs it (the inner loop, `inner/loop.py`), and the student's gain becomes the agent's reward.

The learner is the inner loop's, with two differences. Jobs are slow, so the next groups are sampled
while earlier ones wait for their rewards, and a group may be `outer.max_staleness` steps old when
it is trained on. To correct for that, each token is weighted by its clipped importance ratio.
"""

import asyncio
from pathlib import Path

from nestrl.agent_env.context import RunContext
from nestrl.engine.learner import Learner, with_advantages
from nestrl.engine.lora import Adapter
from nestrl.engine.model import load_model
from nestrl.outer.checkpoints import find_adapter, for_students, newest_checkpoint
from nestrl.outer.journal import Journal
from nestrl.outer.methods import own_advantage, own_token_loss
from nestrl.outer.sampler import GroupSampler
from nestrl.outer.warm_start import warm_started
from nestrl.types.errors import JobError, RunOverBudget, UserError
from nestrl.types.results import TrainResult
from nestrl.types.task import Task


async def train_agent(ctx: RunContext, tasks: list[Task], origin: str | None) -> TrainResult:
    """Train the agent from the run's newest checkpoint, or else from `origin` or the warm start."""
    agent, config, resume = ctx.settings.agent, ctx.settings.outer, newest_checkpoint(ctx.run)
    advantage, token_loss = own_advantage(ctx.settings), own_token_loss(ctx.settings)
    ctx.jobs.warm_up()
    model = load_model(agent.model, ctx.settings.device, ctx.settings.precision)
    if start := resume or (origin and for_students(find_adapter(ctx.home, origin), ctx.settings)):
        ctx.progress.say(f"{'resuming' if resume else 'starting'} from {start}")
        adapter = Adapter.load(start, model.shapes, model.device)
    else:
        adapter = await warm_started(ctx)
    learner = Learner(model, adapter, config, config.steps, token_loss)
    journal = Journal(ctx, tasks, origin)

    def write_checkpoint(folder: Path) -> None:
        adapter.save(folder, agent.model)
        learner.save_state(folder / "learner.pt")

    if resume:
        learner.load_state(resume / "learner.pt")
    else:
        journal.save(write_checkpoint)
    if journal.step >= config.steps:
        return journal.result()

    # 1. Sample groups in the background, and leave their jobs to the workers.
    sampler = GroupSampler(ctx, journal, adapter, model.device.type == "cuda")
    try:
        while journal.step < config.steps:
            # 2. Wait until a step's groups have their rewards.
            groups = await sampler.ended_groups()

            # 3. Turn each group's rewards into advantages over its mean.
            if advantage:
                advantaged = [batch for group in groups if (batch := group.weighted(advantage))]
            else:
                advantaged = with_advantages([group.rewarded() for group in groups], config.algo)

            # 4. Update the adapter towards the episodes whose advantage is positive.
            async with sampler.gpu_turn:
                report = await asyncio.to_thread(learner.grpo_step, advantaged, agent.temperature)

            # 5. Record the step, and sample with the new weights from now on.
            staleness = journal.step - min(group.version for group in groups)
            journal.log({group.name: group.results.result() for group in groups}, report, staleness)
            journal.save(write_checkpoint)
            sampler.advance(adapter)
    except RunOverBudget as error:
        return journal.result(stopped=str(error))
    except JobError as error:
        raise UserError(f"the agent diverged (its settings are under outer): {error}") from None
    finally:
        learner.is_abandoned = True
        await sampler.close()
    return journal.result()
