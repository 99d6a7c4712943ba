"""The inner loop: GRPO on a student.

Each step samples a group of rollouts for each of a few problems, scores them with the workspace's
rubric, and moves the LoRA adapter towards those that beat their group's mean.

It departs from textbook GRPO (Shao et al., 2024) as prime-rl does, so that one config means the
same to both trainers. `engine/objective.py` has the formulas.

- An advantage is the reward minus the group's mean, and is not divided by the group's deviation.
- A group whose rewards are all equal is dropped, and so is a rollout with no reward.
- The loss is a mean over all sampled tokens, and not over each rollout first. The prompt and the
  tools' results are not trained on.
- There is no reference model. A small penalty keeps the policy near the one that sampled.
- A token that has moved too far since it was sampled is masked, in place of PPO's clipping.
- Each group is used once, in one of the step's `updates` optimizer updates.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from nestrl.engine.example import Example
from nestrl.engine.learner import Learner, with_advantages
from nestrl.inner.training import Training
from nestrl.rollouts.play import Rollout, roll_out
from nestrl.tasks.family import is_error
from nestrl.types.job import CurvePoint
from nestrl.types.training import JobConfig


def train_grpo(run: Training, config: JobConfig) -> Iterator[CurvePoint]:
    """Train `run.adapter` in place, and yield each step's point of the learning curve."""
    learner = Learner(run.model, run.adapter, config, config.steps, run.token_loss)
    opening = run.prompt_format.opening("")
    prefix_cache = run.model.student_cache(run.adapter, config.temperature, len(opening))
    size, tally = config.group_size, Counter[str]()
    for _ in range(config.steps):
        # 1. Draw problems. Each is repeated, to make a group.
        drawn = list(islice(run.order, config.batch_size // size))
        run.drawn.update(drawn)
        problems = [run.problems[index] for index in drawn for _ in range(size)]

        # 2. Sample the rollouts. The environment answers their tool calls and scores them.
        sampler = run.model.sampler(run.adapter, run.rng.getrandbits(32), prefix_cache)
        rollouts = roll_out(sampler, run.env, run.prompt_format, problems, config.temperature)
        if not run.afford(rollout.trace for rollout in rollouts):
            break
        scored = [(Example.sampled_by(sampler, r.trace), r.reward) for r in rollouts]
        del sampler  # The update needs the memory of its KV cache.
        prefix_cache.trim()

        # 3. Turn each group's rewards into advantages over its mean.
        groups = [scored[start : start + size] for start in range(0, len(scored), size)]
        advantaged = with_advantages(groups, config.algo)

        # 4. Update the adapter towards the rollouts whose advantage is positive.
        report = learner.grpo_step(advantaged, config.temperature)

        tally.update(_counts(rollouts), steps=1, groups_with_signal=report.groups_with_signal)
        rewards = [rollout.reward for rollout in rollouts if rollout.reward is not None]
        yield CurvePoint(
            step=len(run.curve) + 1,
            reward=sum(reward / len(rewards) for reward in rewards) if rewards else None,
            groups_with_signal=report.groups_with_signal,
        )
    run.notes += _obstacles(tally, config, is_only_stage=len(run.curve) == tally["steps"])


def _counts(rollouts: Sequence[Rollout]) -> dict[str, int]:
    results = [e.result for r in rollouts for e in r.transcript.exchanges if not e.call.error]
    return {
        "rollouts": len(rollouts),
        "unscored": sum(rollout.reward is None for rollout in rollouts),
        "calls": len(results),
        "failed_calls": sum(map(is_error, results)),
    }


def _obstacles(tally: Counter[str], config: JobConfig, is_only_stage: bool) -> Iterator[str]:
    """Notes on what kept the student from learning."""
    if tally["unscored"]:
        yield (
            f"rubric.py: reward gave None, NaN or infinity for {tally['unscored']} of "
            f"{tally['rollouts']} rollouts, which taught nothing"
        )
    if 0 < tally["calls"] == tally["failed_calls"]:
        yield f"all {tally['calls']} of the student's tool calls gave an error; check tools.py"
    if tally["unscored"] < tally["rollouts"] and not tally["groups_with_signal"]:
        what = "nothing was learnt" if is_only_stage else "GRPO added nothing"
        other = ", or a mean too low for max_rl" if config.algo.type == "max_rl" else ""
        yield f"{what}: every group had equal rewards{other}"
