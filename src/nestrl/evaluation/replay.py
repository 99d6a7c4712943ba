"""An episode's actions, made again with no agent. Its jobs really run again."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from nestrl.agent_env.context import RunContext
from nestrl.agent_env.episode import Episode
from nestrl.agent_env.saved import SavedEpisode
from nestrl.agent_env.workspace import read_folder
from nestrl.agents.scripted import FixedTurns, PolicyAgent
from nestrl.types.records import Message, Turn
from nestrl.types.results import Replay
from nestrl.types.settings import Scaffold

_COMPARED = ("outcome", "attempts", "pre", "best_pre", "post", "allowance_used", "reward")


async def replay_episode(ctx: RunContext, saved: SavedEpisode) -> Replay:
    manifest, policy = saved.manifest, FixedTurns(_acted(saved.conversation()))
    scaffold: Scaffold = "blank" if manifest.scaffold == "blank" else "starter"
    name = f"{manifest.agent}, replayed"
    agent = PolicyAgent(name, lambda task, tools: policy, scaffold)
    files = None if manifest.scaffold else read_folder(saved.folder / "workspace")
    ctx.jobs.repeat = ctx.run.name
    seed = manifest.seeds["job"]
    episode = Episode(ctx, agent, manifest.task, ctx.run, seed, files=files, watched=True)
    result = await episode.play()
    differences = tuple(_differences(saved, SavedEpisode.at(ctx.run)))
    return Replay(**dict(result), original=saved.folder, differences=differences)


def _acted(conversation: Sequence[Message | Turn]) -> Iterator[Turn]:
    """Each turn with the calls that were run, which are fewer if a budget ended the episode."""
    left = len(_results(conversation))
    for turn in conversation:
        if isinstance(turn, Turn):
            yield Turn(turn.calls[:left], turn.text, last=turn.last)
            left = max(0, left - len(turn.calls))


def _results(conversation: Sequence[Message | Turn]) -> list[str]:
    return [m.content for m in conversation if isinstance(m, Message) and m.role == "tool"]


def _differences(before: SavedEpisode, after: SavedEpisode) -> Iterator[str]:
    told = zip_longest(_results(before.conversation()), _results(after.conversation()))
    for number, (was, now) in enumerate(told, 1):
        if was != now:
            yield f"call {number} gave {was!r:.80} and now gives {now!r:.80}"
            break
    for field in _COMPARED:
        if (was := getattr(before.result, field)) != (now := getattr(after.result, field)):
            yield f"{field} was {was} and is now {now}"
