"""The checks that a student passes before any job. They download no weights."""

import functools
import io
import random
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from nestrl.engine.checkpoint import is_canonical
from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.rollouts.tokenizer import ChatTokenizer, load_tokenizer
from nestrl.store import models
from nestrl.store.formats import read_stored
from nestrl.tasks.families import family_of
from nestrl.tasks.family import Family
from nestrl.types.errors import UserError
from nestrl.types.records import Json
from nestrl.types.task import Students, Task

PRETRAINING = "pretraining.json"
"""The file in which a nano student lists the families that it was pretrained on."""
_MEASURED_PROBLEMS = 16
_USE_A_DECODER = "use a causal language model, such as HuggingFaceTB/SmolLM2-135M-Instruct"


def check_student(name: str) -> int:
    """Refuse a model that cannot be a student. Return its context length, in tokens."""
    folder = models.model_folder(name, weights=False)
    return _check_student(name, folder, models.stamp(folder))


def pretraining_of(name: str) -> Json | None:
    """A nano student's record of its pretraining. Any other student has none."""
    if models.is_local(name) and (path := models.model_folder(name) / PRETRAINING).is_file():
        return read_stored(path, "run `nestrl pretrain` again")
    return None


def unseen_notice(task: Task, students: Students) -> str | None:
    """What to tell the user, if the task allows a nano student that has not seen its family."""
    names = [getattr(task.students_under(students), size) for size in task.constraints.students]
    records = filter(None, map(pretraining_of, names))
    return next(filter(None, map(family_of(task).unseen_by, records)), None)


def check_task(task: Task, students: Students) -> None:
    """Refuse a task that one of its students cannot do, or cannot hold in its context."""
    family, notice = family_of(task), unseen_notice(task, students)
    if notice and family.needs_pretrained_student:
        raise UserError(notice)
    for size in task.constraints.students:
        name = getattr(task.students_under(students), size)
        context = check_student(name)
        # `tune` cuts rows to fit, and a nano student that has not seen a family scores 0 anyway.
        if notice or not family.has_generator:
            continue
        if (needed := _tokens(family, task.level, name, load_tokenizer(name))) > context:
            raise UserError(
                f"{name} reads at most {context} tokens, and {task.name} needs about {needed}; "
                "use a student with a longer context, or a lower level"
            )


@functools.lru_cache(maxsize=256)
def _tokens(family: Family, level: int, student: str, _: ChatTokenizer) -> int:
    """The length of a long problem and its solution. The tokenizer is in the cache's key."""
    rng = random.Random(0)
    problems = (family.problem(rng, level) for _ in range(_MEASURED_PROBLEMS))
    longest = max(problems, key=lambda problem: (len(problem.solution), len(problem.prompt)))
    prompt_format = PromptFormat.of(family, level, student)
    if not longest.solution:
        return len(prompt_format.opening(longest.prompt)) + prompt_format.max_turn_tokens
    solved = prompt_format.trace(longest, family.solve(longest))
    return len(solved.tokens) + prompt_format.max_turn_tokens


@functools.lru_cache(maxsize=16)
def _check_student(name: str, folder: Path, _: models.Stamp) -> int:
    config, files = models.model_config(folder), models.weight_files(folder)
    missing = next((path.name for path in files if not path.is_file()), None)
    has_weights = bool(files) and not missing
    if not has_weights and (models.is_local(name) or not models.is_published(name)):
        raise UserError(
            f"{name}: no {missing or '.safetensors file'}; save the model with transformers"
        )
    try:
        is_usual = has_weights and is_canonical(folder, config)
        embeddings = (
            config["vocab_size"] if is_usual else _ask_transformers(name, folder, has_weights)
        )
    except UserError:
        raise
    except Exception as error:  # transformers raises all kinds.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name}: transformers cannot load it ({cause:.200}); save or download it again"
        ) from None
    tokenizer = load_tokenizer(name)
    prompt = tokenizer.chat([(role, "?") for role in ("system", "user", "assistant", "user")])
    if (last := max(tokenizer.last_text_token, *prompt)) >= embeddings:
        raise UserError(
            f"{name}: its tokenizer has {last + 1} tokens and its weights only {embeddings}; call "
            "resize_token_embeddings and save it again, or use the model's own tokenizer"
        )
    return tokenizer.context


def _ask_transformers(name: str, folder: Path, has_weights: bool) -> int:
    """Have transformers check a model that is not in the usual form. Return its vocabulary size."""
    import transformers as tf
    from transformers.quantizers.auto import AutoHfQuantizer

    if (kind := models.model_config(folder).get("model_type")) not in tf.CONFIG_MAPPING:
        raise UserError(
            f"{name}: transformers has no model_type {kind!r}, and nestrl never runs a model's own "
            "code; upgrade transformers, or use another model"
        )
    config: Any = tf.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.is_encoder_decoder:
        raise UserError(f"{name} is an encoder-decoder; {_USE_A_DECODER}")
    is_masked = type(config) in tf.MODEL_FOR_MASKED_LM_MAPPING
    if (is_masked and not getattr(config, "is_decoder", False)) or (
        getattr(config, "use_bidirectional_attention", False) is True
    ):
        raise UserError(f"{name} is an encoder, which cannot write; {_USE_A_DECODER}")
    if type(config) not in tf.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(f"{name} is a {kind} model, which cannot write; {_USE_A_DECODER}")
    if quantization := getattr(config, "quantization_config", None):
        try:
            AutoHfQuantizer.from_config(quantization).validate_environment(device_map=None)
        except (ImportError, RuntimeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"{name} is quantised ({cause}); use its unquantised form") from None
    elif has_weights:
        _require_every_weight(name, folder)
    return int(config.get_text_config().vocab_size)


def _require_every_weight(name: str, folder: Path) -> None:
    """transformers would make up a missing one at random, and differently in each process."""
    from transformers import AutoModelForCausalLM, logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with redirect_stderr(io.StringIO()):  # Its progress bar.
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                folder,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
    finally:
        logging.set_verbosity(verbosity)
    _, found = loaded
    if wrong := [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]:
        raise UserError(
            f"{name}: {min(wrong)} is missing from its weights, or has another shape than "
            "config.json says; save the whole language model with transformers"
        )
