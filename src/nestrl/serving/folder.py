"""The files of an export. None holds a path of this machine, a row or the user's code."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nestrl.agent_env.instructions import opening
from nestrl.agent_env.tools import tools_for
from nestrl.agents.dialogue import agent_syntax
from nestrl.rollouts.chat import ChatSyntax
from nestrl.rollouts.prompt_format import PromptFormat, answer_call
from nestrl.rollouts.tokenizer import load_tokenizer
from nestrl.store import exports, models
from nestrl.store.documents import read_document
from nestrl.store.exports import ADAPTER_CONFIG, OWN_BASE, RECORD, Weights
from nestrl.store.files import require_replaceable, write_json, write_text
from nestrl.tuning.data.names import plain_name
from nestrl.types.errors import Fault, UserError
from nestrl.types.records import Message, shared_length
from nestrl.types.settings import Settings
from nestrl.types.task import Task

_BIAS = 1000.0
_SAMPLE = "Order A-1207 for Zoë (3 x $19.50) hasn't come.\nWhy?"
# An export has its own template and stop rule.
_REWRITTEN = ("*.jinja", "generation_config.json")
# What older releases of transformers saved: paths, and a second copy of the template.
_DROPPED_KEYS = (
    "_name_or_path",
    "name_or_path",
    "tokenizer_file",
    "special_tokens_map_file",
    "chat_template",
)


def require_out(out: Path, weights: Weights, force: bool) -> None:
    """Refuse an `out` that holds other work. Even `force` replaces only an export."""
    if out.exists() and not out.is_dir():
        raise UserError(f"--out: {out} is a file; give a new folder")
    for path in (Path.cwd(), weights.folder, Path(weights.model)):
        if path.is_relative_to(out):
            raise UserError(f"--out: {out} holds {path}, which is in use; give a new folder")
    if (other := next(out.glob("*"), None)) and not (out / RECORD).is_file():
        raise UserError(f"--out: {out} holds other files, such as {other.name}; give a new folder")
    require_replaceable(out, force)


def hub_name(model: str) -> str | None:
    return None if models.is_local(model) else model


def hub_revision(model: str) -> str | None:
    """The commit that was trained on, since a name on the Hub can come to mean other weights."""
    return hub_name(model) and models.model_folder(model, weights=False).name


def write_adapter(weights: Weights, folder: Path) -> None:
    """Write the adapter, with its base model inside unless the Hub has it."""
    config, name = read_document(weights.folder / ADAPTER_CONFIG), hub_name(weights.model)
    config |= {"base_model_name_or_path": name or OWN_BASE, "revision": hub_revision(weights.model)}
    write_json(folder / ADAPTER_CONFIG, config)
    base = models.model_folder(weights.model, weights=False)
    _copy([weights.folder / exports.ADAPTER_WEIGHTS, *_tokenizer_files(base)], folder)
    if name is None:
        _copy([*models.model_files(base), *base.glob("LICENSE*")], folder / OWN_BASE)


def write_merged(weights: Weights, folder: Path) -> None:
    """Write the merged model in 32 bits, since 16 would round away much of a small adapter."""
    from nestrl.serving.check import plain_model

    plain_model(weights, "cpu").network.merge_and_unload().save_pretrained(folder)
    finish_merged(models.model_folder(weights.model), folder)


def write_for_llama_cpp(weights: Weights, form: PromptFormat, folder: Path) -> None:
    from nestrl.serving.check import plain_model
    from nestrl.serving.gguf_file import write_gguf

    write_gguf(plain_model(weights, "cpu").network.merge_and_unload(), form, folder)


def finish_merged(base: Path, folder: Path) -> None:
    """Complete a folder that has a merged model's weights and config."""
    config = read_document(folder / "config.json")
    # Ollama and mlx-lm read only the older fields, and take a default in silence.
    if theta := (rope := config.get("rope_parameters") or {}).get("rope_theta"):
        scaling = {} if rope.get("rope_type", "default") == "default" else {"rope_scaling": rope}
        write_json(folder / "config.json", config | {"rope_theta": theta} | scaling)
    # safetensors lets only the owner read, and a model is often served by another account.
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", path)
    _copy([*base.glob("LICENSE*"), *_tokenizer_files(base)], folder)


def write_format(form: PromptFormat, is_student: bool, folder: Path) -> None:
    """Write the prompt format, and fail unless transformers then makes the same tokens as ours."""
    from transformers import AutoTokenizer

    _write_decoding(form, folder)
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    saved = form.to_json() | {"plain": _plain_format(form, tokenizer)}
    if rows := saved.get("rows"):
        rows |= {"tools_file": None, "scorer": Path(rows["scorer"]).name}
    # A base that travels inside the export has been rewritten, and a merged model has none.
    exported = Weights.at(folder)
    is_here = exported.adapter and not models.needs_download(exported.model)
    saved[exports.BASE_FINGERPRINT] = models.fingerprint(exported.model) if is_here else None
    if not is_student:
        del saved["answer_rule"]
    write_json(folder / exports.PROMPT_FORMAT, saved)
    messages = [*saved["preamble"], {"role": "user", "content": _SAMPLE}]
    tools = saved["plain"]["tools"]
    theirs = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True)
    if list(theirs["input_ids"]) != list(form.opening(_SAMPLE)):
        raise Fault(
            "nothing was exported, as transformers makes other tokens of a prompt than training "
            "did; train it again with this release, or use the run with `nestrl serve`"
        )


def _write_decoding(form: PromptFormat, folder: Path) -> None:
    """Make the prompt and the stop rule that were scored the defaults of any runtime."""
    assert form.tokenizer
    template, stop = form.tokenizer.template_source, sorted(form.syntax.stop)
    # It was trained with thinking off, which other runtimes do not know to ask for.
    template = "{% set enable_thinking = false +%}" * ("enable_thinking" in template) + template
    template = form.syntax.template if isinstance(form.syntax, ChatSyntax) else template
    greedy = {"do_sample": False, "max_new_tokens": form.max_turn_tokens}
    ending = {"eos_token_id": stop, "pad_token_id": stop[0]}
    for model in (folder, *folder.glob(OWN_BASE)):
        write_text(model / "chat_template.jinja", template)
        write_json(model / "generation_config.json", {**greedy, **ending, **_only_labels(form)})
        if form.tokenizer.is_verbatim:
            # The class that it declares may rebuild tokenizer.json with other rules.
            config = models.read_settings(path := model / "tokenizer_config.json")
            write_json(path, config | {"tokenizer_class": "PreTrainedTokenizerFast"})


def _only_labels(form: PromptFormat) -> dict[str, Any]:
    """A bias that keeps `generate()` to the labels, unless the student must first call tools."""
    if not form.choices or form.tools[:-1]:
        return {}
    one, other = form.opening("a"), form.opening("1")
    reply_start = one[len(one) - shared_length([one[::-1], other[::-1]]) :]
    starts = {label[: n + 1] for label in form.choices for n in range(len(label))}
    bias = [[[*reply_start, *start], _BIAS] for start in sorted(starts)]
    return {"sequence_bias": bias} if reply_start else {}


def _tokenizer_files(base: Path) -> set[Path]:
    """The tokenizer's files, to be copied, as transformers may change one that it saves."""
    return set(models.model_files(base)) - {base / "config.json", *models.weight_files(base)}


def _copy(paths: Iterable[Path], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for path in paths:
        if path.name in ("config.json", "tokenizer_config.json"):
            fields = models.read_settings(path).items()
            write_json(folder / path.name, {k: v for k, v in fields if k not in _DROPPED_KEYS})
        elif path.is_file() and not any(map(path.match, _REWRITTEN)):
            shutil.copyfile(path, folder / path.name)


def agent_format(model: str, settings: Settings, task: Task) -> PromptFormat:
    system, tools = opening(task)[0], tools_for(task)
    syntax, tokenizer = agent_syntax(model, tools, settings.agent.role), load_tokenizer(model)
    limits = settings.episode.max_turns, settings.agent.max_turn_tokens
    return PromptFormat(
        ((system.role, system.content),), tools, syntax, *limits, tokenizer=tokenizer
    )


def _plain_format(form: PromptFormat, tokenizer: Any) -> dict[str, Any]:
    """What the card's snippet needs in place of nestrl."""
    syntax = form.syntax
    if syntax.name == "reply" and form.tools[:-1]:
        raise UserError("a taskset's tools cannot be exported; use the run's adapter/ with PEFT")
    # Any turn that ended by itself is followed by the same text.
    result = syntax.replies(syntax.write(answer_call("a")), [Message("tool", "{}")])
    tools = [] if syntax.name in ("lines", "files", "reply") else [t.schema() for t in form.tools]
    if form.replies:
        tools = [{"type": "function", "function": one} for one in form.replies.offered(None)]
    return {
        "tools": tools or None,
        "stop": sorted(syntax.stop),
        "result": tokenizer.decode(list(result), clean_up_tokenization_spaces=False),
        "labels": {label: list(tokens) for tokens, label in form.choices.items()},
        **({"names": list(map(plain_name, form.rows.inputs))} if form.rows else {}),
    }
