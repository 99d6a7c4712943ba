"""Truncation of a long prompt. Exports get a copy of `fitted`'s source."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from nestrl.rollouts.tokenizer import load_tokenizer
from nestrl.types.records import Chat

_GAP = " ... "
# With fewer characters than this, a column would say nothing.
_LEAST = 12


class TokenLimit(NamedTuple):
    """The most tokens that a prompt may have, and the function that counts them."""

    most: int
    length: Callable[[str], int]

    @classmethod
    def of(cls, most: int, student: str) -> "TokenLimit":
        return cls(most, lambda text: len(load_tokenizer(student).text(text)))


def fitted(
    parts: Sequence[tuple[str, str]], characters: int, tokens: int, length: Callable[[str], int]
) -> str:
    """A line for each heading and text, with the longest texts cut until both limits hold.

    No part is dropped, so with very many of them the prompt stays over a limit.
    """
    while True:
        most = max(_LEAST, fair_share(parts, characters))
        prompt = "\n".join(heading + shortened(text, most) for heading, text in parts)
        if most == _LEAST or not is_over(prompt, tokens, length):
            return prompt
        characters = len(prompt) * tokens // length(prompt)


def fitted_chat(chat: Chat, tokens: int, length: Callable[[Chat], int]) -> Chat:
    """The chat less its oldest exchanges, and then with its longest messages cut, until it fits."""
    while (size := length(chat)) > tokens:
        messages = chat.messages
        asks = [at for at, message in enumerate(messages) if message["role"] == "user"]
        longest = max(len(message["content"]) for message in messages)
        if asks[1:]:
            # As many as the excess suggests, since each try reads the whole chat.
            kept = asks[max(1, len(asks) * (size - tokens) // size)]
            messages = [*messages[: asks[0]], *messages[kept:]]
        elif longest > _LEAST:
            most = max(_LEAST, min(longest * 9 // 10, longest * tokens // size))
            messages = [one | {"content": shortened(one["content"], most)} for one in messages]
        else:
            break
        chat = chat.model_copy(update={"messages": messages})
    return chat


def is_over(prompt: str, tokens: int, length: Callable[[str], int]) -> bool:
    """Whether the prompt has more tokens. Each holds a byte or more, so few need counting."""
    return len(prompt.encode()) >= tokens and length(prompt) > tokens


def fair_share(parts: Sequence[tuple[str, str]], characters: int) -> int:
    """The most characters that any one text may keep."""
    room = characters + 1 - sum(len(heading) + 1 for heading, _ in parts)
    for done, size in enumerate(sorted(len(text) for _, text in parts)):
        if size * (len(parts) - done) > room:
            return max(1, room // (len(parts) - done))
        room -= size
    return characters


def shortened(text: str, most: int) -> str:
    """The text without its middle, since the question is at one end. A chat's last turn stays."""
    if len(text) <= most:
        return text
    room = most - len(_GAP)
    end = room // 2
    if text.startswith(("user: ", "assistant: ")) and (last := text.rfind("\nuser: ")) > 0:
        if len(text) - last > room:
            return shortened(text[last + 1 :], most)
        end = max(end, len(text) - last)
    return text[: room - end] + _GAP + text[-end:]
