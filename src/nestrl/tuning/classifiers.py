"""The rivals that need no student: logistic regression on TF-IDF, or on a sentence encoder."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nestrl.store.models import model_folder
from nestrl.tasks.scorers import as_tags
from nestrl.tuning.data.example import Example

_MAX_TFIDF_ROWS = 20_000
_MAX_WEIGHTS = 4_000_000
_MAX_ENCODED_CHARACTERS = 400_000
_ENCODER_TOKENS = 256
_A_PASS = 64


def tfidf(train: Sequence[Example], prompts: Sequence[str], are_tags: bool = False) -> list[str]:
    """The answers of logistic regression on character n-grams."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    train = train[:_MAX_TFIDF_ROWS]
    kinds = {kind for row in train for kind in (as_tags(row.answer) if are_tags else [row.answer])}
    vectorizer = TfidfVectorizer(
        analyzer="char_wb",
        ngram_range=(2, 5),
        sublinear_tf=True,
        max_features=_MAX_WEIGHTS // max(1, len(kinds)),
    ).fit([row.prompt for row in train])
    return (_tagged if are_tags else _labelled)(vectorizer.transform, train, prompts)


def encoded(encoder: str, train: Sequence[Example], prompts: Sequence[str]) -> list[str]:
    """The answers of logistic regression on the mean of a sentence encoder's tokens."""
    import torch
    from transformers import AutoModel, AutoTokenizer
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    folder = model_folder(encoder)
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    model = AutoModel.from_pretrained(folder, trust_remote_code=False).eval()

    @torch.inference_mode()
    def embed(texts: Sequence[str]) -> Any:
        order, parts = sorted(range(len(texts)), key=lambda at: len(texts[at])), []
        for start in range(0, len(texts), _A_PASS):
            some = [texts[at] for at in order[start : start + _A_PASS]]
            how = {"padding": True, "truncation": True, "max_length": _ENCODER_TOKENS}
            batch = tokenizer(some, return_tensors="pt", **how)
            sums = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
            parts.append(torch.nn.functional.normalize(sums).float().numpy())
        return np.concatenate(parts)[np.argsort(order)]

    sizes = np.cumsum([len(row.prompt) for row in train])
    return _labelled(embed, train[: int((sizes <= _MAX_ENCODED_CHARACTERS).sum())], prompts)


Features = Callable[[Sequence[str]], Any]


def _labelled(features: Features, train: Sequence[Example], prompts: Sequence[str]) -> list[str]:
    if len({row.answer for row in train}) < 2:
        return [train[0].answer] * len(prompts)
    model = _regression().fit(features([r.prompt for r in train]), [r.answer for r in train])
    return [str(answer) for answer in model.predict(features(prompts))]


def _tagged(features: Features, train: Sequence[Example], prompts: Sequence[str]) -> list[str]:
    """A regression for each tag. Its rows are weighted, or it would seldom give a rare tag."""
    known, asked = features([row.prompt for row in train]), features(prompts)
    lists, found = [set(as_tags(row.answer)) for row in train], [list[str]() for _ in prompts]
    for tag in sorted(set().union(*lists)):
        has = [tag in own for own in lists]
        model = _regression(class_weight="balanced", solver="liblinear")
        given = [True] * len(prompts) if all(has) else model.fit(known, has).predict(asked)
        for own, is_given in zip(found, given, strict=True):
            own += [f'"{tag}"'] * bool(is_given)
    return [f"[{', '.join(own)}]" for own in found]


def _regression(**options: object) -> Any:
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(C=20, max_iter=300, **options)
