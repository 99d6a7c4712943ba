"""The files of an export. None holds a path of this machine, a row or the user's code."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nestrl.agent.instructions import opening
from nestrl.agent.tools import tools_for
from nestrl.rollouts.prompt_format import PromptFormat, answer_call
from nestrl.rollouts.syntax import syntax_for
from nestrl.rollouts.tokenizer import load_tokenizer
from nestrl.store.documents import read_document
from nestrl.store.exports import ADAPTER_CONFIG, OWN_BASE, RECORD, Weights
from nestrl.store.files import write_json, write_text
from nestrl.store.models import SHIPPED, model_folder
from nestrl.types.errors import UserError
from nestrl.types.records import Message
from nestrl.types.settings import Settings
from nestrl.types.task import Task

_TOKENIZER = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
)
_MODEL = ("config.json", "generation_config.json", "model*.safetensors*", "LICENSE*")
# What older releases of transformers saved.
_PATH_KEYS = ("_name_or_path", "name_or_path", "tokenizer_file", "special_tokens_map_file")


def require_replaceable(out: Path) -> None:
    """Only an earlier export may be replaced, and only if nothing has been added to it."""
    if out.is_dir():
        record = read_document(out / RECORD) if (out / RECORD).is_file() else {}
        listed = record.get("files")
        ours = [RECORD, *listed] if isinstance(listed, list) else []
        other = next((name for name in file_names(out) if name not in ours), None)
        if other or Path.cwd().is_relative_to(out):
            held = f"holds other files, such as {other}" if other else "is the current folder"
            raise UserError(f"--out: {out} {held}; give a new folder")
    elif out.exists():
        raise UserError(f"--out: {out} is a file; give a new folder")


def file_names(folder: Path) -> Iterator[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return (path.relative_to(folder).as_posix() for path in paths)


def hub_name(model: str) -> str | None:
    is_here = Path(model).expanduser().is_dir() or (SHIPPED / model).is_dir()
    return None if is_here else model


def write_adapter(weights: Weights, folder: Path) -> None:
    """With its base model inside, unless the Hub has it."""
    config, base = read_document(weights.folder / ADAPTER_CONFIG), hub_name(weights.model)
    write_json(folder / ADAPTER_CONFIG, config | {"base_model_name_or_path": base or OWN_BASE})
    _copy(weights.folder, ["adapter_model.safetensors"], folder)
    write_tokenizer(weights.model, folder)
    if base is None:
        _copy(model_folder(weights.model), _MODEL, folder / OWN_BASE)
        write_tokenizer(weights.model, folder / OWN_BASE)


def write_merged(weights: Weights, folder: Path) -> None:
    """In 32 bits, since 16 would round away much of what a small adapter adds."""
    from nestrl.tuning.use.check import plain_model

    plain_model(weights, "cpu").network.merge_and_unload().save_pretrained(folder)
    # safetensors lets only the owner read, and a model is often served by another account.
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", path)
    _copy(model_folder(weights.model), ["LICENSE*"], folder)
    write_tokenizer(weights.model, folder)


def write_tokenizer(model: str, folder: Path) -> None:
    """The files as they are: transformers may change a tokenizer that it loads and saves."""
    _copy(model_folder(model), _TOKENIZER, folder)
    write_text(folder / "chat_template.jinja", load_tokenizer(model).template_source)


def _copy(source: Path, patterns: Sequence[str], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for path in (path for pattern in patterns for path in source.glob(pattern) if path.is_file()):
        if path.name in ("config.json", "tokenizer_config.json"):
            fields = json.loads(path.read_bytes())
            write_json(folder / path.name, {k: v for k, v in fields.items() if k not in _PATH_KEYS})
        else:
            shutil.copyfile(path, folder / path.name)


def agent_format(model: str, settings: Settings, task: Task) -> PromptFormat:
    system, tools = opening(task)[0], tools_for(task)
    syntax = syntax_for(load_tokenizer(model), tools)
    limits = settings.episode.max_turns, settings.agent.max_turn_tokens
    return PromptFormat(((system.role, system.content),), tools, syntax, *limits)


def portable_format(
    prompt_format: PromptFormat, is_student: bool, tokenizer: Any
) -> dict[str, Any]:
    """The saved format, and under `plain` what the card's snippet needs in place of nestrl."""
    saved, syntax = prompt_format.to_json(), prompt_format.syntax
    if syntax.name == "reply" and prompt_format.tools[:-1]:
        raise UserError("a taskset's tools cannot be exported; use the run's adapter/ with PEFT")
    if rows := saved.get("rows"):
        rows |= {"tools_file": None, "scorer": Path(rows["scorer"]).name}
    if not is_student:
        del saved["answer_rule"]
    # Any turn that ended by itself is followed by the same text.
    ended = syntax.write(answer_call("a"))
    result = syntax.replies(ended, [Message("tool", "{}")])
    schemas = [tool.schema() for tool in prompt_format.tools]
    plain = {
        "tools": None if syntax.name in ("lines", "reply") else schemas,
        "stop": sorted(syntax.stop),
        "result": tokenizer.decode(list(result), clean_up_tokenization_spaces=False),
        "labels": {label: list(tokens) for tokens, label in prompt_format.choices.items()},
    }
    return saved | {"plain": plain}
