"""A model's tokenizer and chat template, as transformers reads them."""

import functools
import re
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from nestrl.store import models
from nestrl.types.errors import UserError
from nestrl.types.records import Json, Tokens
from nestrl.types.strict import encodable, with_texts

_NO_TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
_SYSTEM_IN_USER_TURN = (
    "{% if messages[0].role == 'system' %}{% set messages = [{'role': 'user', 'content': "
    "messages[0].content ~ '\\n\\n' ~ messages[1].content}] + messages[2:] %}{% endif %}\n"
)
# A fixed date, so that a frozen baseline and an export get the same prompt tomorrow.
_DATE = date(2025, 1, 1)


class ChatTokenizer:
    """A tokenizer with its template. `is_legacy` gives the prompts that older adapters learnt."""

    def __init__(self, folder: Path, is_legacy: bool = False) -> None:
        import transformers as tf

        self.folder, self.is_legacy = folder, is_legacy
        config = models.model_config(folder)
        self.context = models.context_length(config)
        has_file = (folder / "tokenizer.json").is_file()
        self.is_verbatim = has_file and (is_legacy or _is_generic(folder, config))
        """Whether tokenizer.json is used as it is. That spares AutoTokenizer's import of torch."""
        kind = tf.PreTrainedTokenizerFast if self.is_verbatim else tf.AutoTokenizer
        self._library: Any = kind.from_pretrained(folder, trust_remote_code=False)
        self._tokenizer = self._library.backend_tokenizer
        added = self._tokenizer.get_added_tokens_decoder()
        ends: list[int] = []
        if not is_legacy:
            # The file keeps the limits of its last use, which transformers also ignores.
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()
            generation = models.read_settings(folder / "generation_config.json") or config
            named = generation.get("eos_token_id")
            listed = [named] if isinstance(named, int) else named or []
            # An export lists newlines too. They stay text, and end a turn only in the line syntax.
            ends = [id_ for id_ in listed if "\n" not in self._tokenizer.decode([id_])]
        self._controls = {i: t.content for i, t in added.items() if t.special or i in ends}
        self.control_tokens = frozenset([*self._controls, *ends])
        """The special tokens, each of which ends a turn."""
        self.text = functools.lru_cache(maxsize=50_000)(self._encode_text)
        self.template_source: str = re.sub(
            r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""",
            lambda call: repr(_DATE.strftime(call[2])),
            self._legacy_template() if is_legacy else self._whole_template(),
        )
        """One template that makes the whole prompt, here and in any other runtime."""

    def _whole_template(self) -> str:
        if not self._library.chat_template:
            sample = self._tokenizer.encode("a")
            start = sample.tokens[: sample.special_tokens_mask.index(0)]
            return "".join(start) + _NO_TEMPLATE
        source: str = self._library.get_chat_template()
        if (with_tools := self._library.get_chat_template(tools=[])) != source:
            first, second = (text.removesuffix("\n") for text in (with_tools, source))
            source = "{% if tools %}\n" + first + "{%+ else %}\n" + second + "{%+ endif %}"
        probe = [(role, f"<{role}>") for role in ("system", "user", "assistant")] + [("user", "?")]
        try:
            shown = self._render(source, _as_messages(probe))
        except TemplateError:
            return _SYSTEM_IN_USER_TURN + source
        # A template that shows only the last message, as a nano student's does, needs no help.
        return _SYSTEM_IN_USER_TURN * ("<user>" in shown and "<system>" not in shown) + source

    def _legacy_template(self) -> str:
        source = self._library.chat_template
        if isinstance(source, dict):
            source = (self.folder / "chat_template.jinja").is_file() and source["default"]
        source = source or _NO_TEMPLATE
        unset = self._library.special_tokens_map.keys() - {"bos_token", "eos_token"}
        return "".join(f"{{% set {n} = '' %}}\n" for n in sorted(unset) if n in source) + str(
            source
        )

    def _encode_text(self, text: str) -> Tokens:
        """Encode text from users, tools or models. It stays text, whatever it spells."""
        return self.markup(self.inert(text))

    def markup(self, text: str) -> Tokens:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: Tokens) -> str:
        return str(self._tokenizer.decode([id_ for id_ in tokens if id_ not in self._controls]))

    @property
    def start_token(self) -> int | None:
        start: int | None = self._library.bos_token_id
        return start

    def as_json(self) -> str:
        """The text of its `tokenizer.json`."""
        return str(self._tokenizer.to_str())

    @functools.cached_property
    def line_ends(self) -> frozenset[int]:
        words = self._tokenizer.decode_batch(
            [[id_] for id_ in range(self._tokenizer.get_vocab_size())]
        )
        return frozenset(id_ for id_, word in enumerate(words) if "\n" in word)

    @property
    def last_text_token(self) -> int:
        """The highest id that any text can become."""
        return int(max(set(self._tokenizer.get_vocab().values()) - self._controls.keys()))

    def chat(
        self, messages: Sequence[tuple[str, str]], tools: Sequence[Mapping[str, Any]] = ()
    ) -> Tokens:
        """The tokens of these roles and contents, up to the start of the model's reply."""
        return self.conversation(_as_messages(messages), tools, self.template_source)

    def conversation(
        self, messages: Sequence[Json], tools: Sequence[Mapping[str, Any]], template: str
    ) -> Tokens:
        """The same for messages in OpenAI's form, under any template."""
        try:
            return self.markup(self._render(template, messages, tools))
        except (TemplateError, TypeError) as error:
            raise UserError(
                f"{self.folder}: its chat template fails ({error}); mend it or use another model"
            ) from None

    def _render(
        self, source: str, messages: Sequence[Json], tools: Sequence[Mapping[str, Any]] = ()
    ) -> str:
        rendered: str = self._library.apply_chat_template(
            with_texts(list(messages), self.inert),
            tools=with_texts(list(tools), self.inert) or None,
            chat_template=source,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
        )
        return rendered

    def inert(self, text: str) -> str:
        """`text` with any control token that it spells broken by a space, to sit inside markup."""
        for control in self._controls.values():
            text = text.replace(control, f"{control[0]} {control[1:]}")
        return encodable(text)


def _as_messages(pairs: Sequence[tuple[str, str]]) -> list[Json]:
    return [{"role": role, "content": text} for role, text in pairs]


def load_tokenizer(model: str, is_legacy: bool = False) -> ChatTokenizer:
    folder = models.model_folder(model, weights=False)
    return _load(folder, models.stamp(folder), is_legacy)


@functools.lru_cache(maxsize=16)
def _load(folder: Path, _: models.Stamp, is_legacy: bool) -> ChatTokenizer:
    if not models.vocabulary_files(folder):
        models.model_config(folder)
        raise UserError(f"{folder}: no tokenizer.json; save its tokenizer with transformers")
    try:
        return ChatTokenizer(folder, is_legacy)
    except UserError:
        raise
    except Exception as error:  # The tokenizers library raises no narrower type.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{folder}: transformers cannot load its tokenizer ({cause:.200}); save it again"
        ) from None


def _is_generic(folder: Path, config: Mapping[str, Any]) -> bool:
    """Whether a model needs no tokenizer class: it is Llama-shaped, and does not name Llama 2's."""
    declared = models.read_settings(folder / "tokenizer_config.json").get("tokenizer_class") or ""
    return config.get("model_type") == "llama" and "Llama" not in declared
