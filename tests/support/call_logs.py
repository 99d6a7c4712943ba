"""Chat logs with function calls, and a tiny random student that can learn them in seconds."""

import json
import random
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tiny_models import save_tiny

CITIES = "Paris Rome Oslo Lima Cairo Delhi".split()
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def function(name, required, **properties):
    schema = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": "", "parameters": schema}}


TOOLS = [
    function("weather", ["city"], days={"type": "integer"}, city={"type": "string"}),
    function("lights", ["on"], on={"type": "boolean"}),
]


def said(role, content):
    return {"role": role, "content": content}


def calling(*calls, **more):
    made = [
        {"id": f"c{at}", "type": "function", "function": {"name": n, "arguments": json.dumps(a)}}
        for at, (n, a) in enumerate(calls)
    ]
    return {"role": "assistant", "content": None, "tool_calls": made, **more}


def chat(number):
    rng = random.Random(number)
    city, days, on = rng.choice(CITIES), rng.choice([2, 3]), rng.random() < 0.5
    weather, lights = ("weather", {"city": city}), ("lights", {"on": on})
    switch = f"lights {'on' if on else 'off'}"
    result = {"role": "tool", "tool_call_id": "c0", "content": "sunny"}
    asked, *turns = [
        [f"weather in {city}", calling(weather)],
        [f"weather for {days} days in {city}", calling(("weather", {"days": days, "city": city}))],
        [switch, calling(lights)],
        [f"both {switch} in {city}", calling(lights, weather)],
        ["thanks", said("assistant", "welcome")],
        [f"weather in {city}", calling(weather), result, said("assistant", "it is sunny")],
        ["weather", said("assistant", "where"), said("user", f"in {city}"), calling(weather)],
    ][number % 7]
    opening = " ".join(rng.choices("hi well so now please hey ok dear".split(), k=3))
    return {"messages": [said("user", f"{opening} {asked}"), *turns], "tools": TOOLS}


def write_lines(path, records):
    Path(path).write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return Path(path)


def save_student(folder, kind="llama"):
    """A random model whose tokenizer has a token for each word of the logs."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    markup = '<tool_call>{"name": "a", "arguments": {"a": 2}}</tool_call>\n<tool_response>'
    texts = [markup, "Functions system user assistant true false", *CITIES, '"}}</']
    texts += [turn["content"] or "" for n in range(50) for turn in chat(n)["messages"]]
    tokenizer.train_from_iterator([*texts, "weather", "lights", "city", "days", "on"], trainer)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    sizes |= {"vocab_size": tokenizer.get_vocab_size() + 3, "bos_token_id": 0, "eos_token_id": 1}
    save_tiny(kind, folder, **sizes)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"chat_template": TEMPLATE, "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)
