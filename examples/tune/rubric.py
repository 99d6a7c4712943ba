"""A reward for short tips, in the form that TRL's GRPOTrainer takes."""

import re


def one_short_sentence(prompts, completions, **columns):
    """A quarter each for ending at a full stop, one sentence, 4 to 15 words, and the topic."""
    rewards = []
    for prompt, reply in zip(prompts, completions, strict=True):
        words = re.findall(r"[\w']+", reply.lower())
        topic = [word for word in re.findall(r"[\w']+", prompt.lower()) if len(word) > 3]
        checks = (
            reply.endswith("."),
            len(re.findall(r"[.!?]", reply)) == 1,
            4 <= len(words) <= 15,
            any(word in words for word in topic),
        )
        rewards.append(sum(checks) / len(checks))
    return rewards
