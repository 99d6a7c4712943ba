"""A merged model as one GGUF file, with its tokenizer and chat template."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from nestrl.engine.checkpoint import EMBEDDINGS, HEAD, is_supported, rope_type
from nestrl.rollouts.chat import ChatSyntax
from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.rollouts.tokenizer import ChatTokenizer
from nestrl.store.exports import GGUF
from nestrl.store.files import write_text
from nestrl.store.models import model_config
from nestrl.types.errors import UserError

_MODELFILE = """\
# The chat template is in the GGUF file. These make Ollama decode as the student was scored.
FROM ./{file}
PARAMETER temperature 0
PARAMETER repeat_penalty 1
PARAMETER num_predict {tokens}
"""
_NUMBERS = {r"|\p{N}{1,3}|": "llama-bpe", r"|\p{N}|": "qwen2"}
"""llama.cpp's name for a pre-tokenizer, by the part of its pattern that splits numbers."""


def require_gguf(form: PromptFormat) -> None:
    """Refuse a student that llama.cpp would load, and then run wrongly."""
    if not (isinstance(form.syntax, ChatSyntax) and form.tokenizer):
        raise UserError(
            "--gguf: only a tune with plain replies runs without nestrl's own loop, and an agent, "
            "a tune with --tools and a tune of release 0.1.0 have none; use --merged"
        )
    if not is_supported(model_config(form.tokenizer.folder)):
        raise UserError(
            "--gguf takes Llama, Qwen2 and Qwen3 models; use --merged, and then llama.cpp's "
            "convert_hf_to_gguf.py"
        )
    _pre_tokenizer(json.loads(form.tokenizer.as_json()))


def write_gguf(network: Any, form: PromptFormat, folder: Path) -> None:
    """Write transformers' `network`, with its matrices in 16 bits, and an Ollama Modelfile."""
    assert isinstance(form.syntax, ChatSyntax) and form.tokenizer
    writer = model_writer(network, folder / GGUF)
    _add_tokenizer(writer, form.tokenizer, network.config.vocab_size)
    writer.add_eos_token_id(form.syntax.end)
    writer.add_chat_template(form.syntax.template)
    writer.add_sampling_temp(0.0)
    finish(writer)
    write_text(folder / "Modelfile", _MODELFILE.format(file=GGUF, tokens=form.max_turn_tokens))


def model_writer(network: Any, path: Path) -> gguf.GGUFWriter:
    """A writer that has the model's sizes and weights, and still needs a tokenizer."""
    config, rotary = network.config, network.model.rotary_emb
    writer = gguf.GGUFWriter(path, config.model_type)
    head_dim, theta = 2 * len(rotary.inv_freq), config.rope_parameters["rope_theta"]
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(theta)
    if (scaling := rope_type(config.to_dict())) == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_parameters["factor"])
    elif scaling == "llama3":
        usual = theta ** -(torch.arange(0, head_dim, 2) / head_dim)
        writer.add_tensor("rope_freqs.weight", (usual / rotary.inv_freq).numpy())
    kind = gguf.MODEL_ARCH[config.model_type.upper()]
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, tensor in _tensors(network, head_dim):
        data = tensor.to(torch.float16 if tensor.ndim == 2 else torch.float32).numpy()
        writer.add_tensor(str(names.get_name(name, try_suffixes=(".weight", ".bias"))), data)
    return writer


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(network: Any, head_dim: int) -> Iterator[tuple[str, Tensor]]:
    weights: Mapping[str, Tensor] = network.state_dict()
    for name, tensor in weights.items():
        if name == HEAD and tensor.equal(weights[EMBEDDINGS]):
            continue
        if network.config.model_type == "llama" and (".q_proj." in name or ".k_proj." in name):
            # For Llama alone, llama.cpp rotates neighbouring rows where transformers pairs halves.
            tensor = tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        yield name, tensor


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: ChatTokenizer, size: int) -> None:
    saved = json.loads(tokenizer.as_json())
    texts = {id_: text for text, id_ in saved["model"]["vocab"].items()}
    kinds = dict.fromkeys(texts, gguf.TokenType.NORMAL)
    for added in saved["added_tokens"]:
        is_control = added["id"] in tokenizer.control_tokens
        texts[added["id"]] = added["content"]
        kinds[added["id"]] = gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer(saved))
    writer.add_token_list([texts.get(id_, f"[PAD{id_}]") for id_ in range(size)])
    writer.add_token_types([kinds.get(id_, gguf.TokenType.UNUSED) for id_ in range(size)])
    writer.add_token_merges([" ".join(pair) for pair in saved["model"]["merges"]])
    # The template writes any opening token itself.
    writer.add_add_bos_token(False)
    if (start := tokenizer.start_token) is not None:
        writer.add_bos_token_id(start)


def _pre_tokenizer(saved: Mapping[str, Any]) -> str:
    """llama.cpp has its own code for each way to split words, and a wrong one fails in silence."""
    first = saved.get("pre_tokenizer") or {}
    steps = first.get("pretokenizers", [first])
    match [step.get("type") for step in steps] if saved["model"].get("merges") else None:
        case ["ByteLevel"] if steps[0]["use_regex"] and not steps[0]["add_prefix_space"]:
            return "gpt-2"
        case ["Digits", "ByteLevel"] if steps[0]["individual_digits"]:
            return "smollm"
        case ["Split", "ByteLevel"]:
            for part, name in _NUMBERS.items():
                if part in steps[0]["pattern"].get("Regex", ""):
                    return name
    raise UserError(
        "--gguf: the student's tokenizer is not a byte-level BPE like SmolLM2's, Qwen's or Llama "
        "3's; use --merged, and then llama.cpp's convert_hf_to_gguf.py"
    )
