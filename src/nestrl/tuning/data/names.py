"""What a column's name says about it, and when two texts count as the same."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

# In the order in which a prompt gives them.
INPUTS = """system instruction title subject headline context passage premise hypothesis
    question query prompt input request problem text sentence utterance message msg body content
    description review comment tweet post email sms ticket document article abstract phrase
    complaint feedback narrative choices options""".split()
CLASSES = """label class category intent sentiment topic emotion polarity tag queue judgment
    judgement stance categories""".split()
ANSWERS = "answer output completion response target reply solution expected".split()
# These name the label only where no column has a name from the lists above.
MAYBE_LABELS = """type y score rating stars priority department team spam result summary
    translation verdict outcome""".split()
BOOKKEEPING = """id idx index uid uuid guid key row no nr unnamed split fold subset partition set
    date time timestamp at created updated url annotator parse""".split()
# Often written once the answer is known, so they would give it away.
AFTERTHOUGHTS = """note remark explanation rationale reason reasoning resolution justification
    verdict outcome""".split()
REVIEWERS = """reviewer annotator annotation labeler labeller rater grader moderator auditor qa
    agent staff internal triage resolution closing gold predicted prediction""".split()
# Beside a text these are about it. With only a heading beside them, they are the text.
COMMENTS = ("comment", "feedback")
HEADINGS = ("system", "instruction", "title", "subject", "headline", "context")

_KNOWN = {*INPUTS, *CLASSES, *ANSWERS, *MAYBE_LABELS, *BOOKKEEPING, *AFTERTHOUGHTS}
# Word processors curl quotes and lengthen dashes unasked.
_STRAIGHT = dict(zip("\u2018\u2019\u201c\u201d\u2013\u2212", "''\"\"--", strict=True))
_TYPESET = re.compile(f"[{''.join(_STRAIGHT)}\u200b\ufeff\xad]")
NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?")


def cleaned(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\r\n", "\n").strip()


def folded(text: str) -> str:
    """A key that texts share if they differ only in letter case, spacing or Unicode form."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
        text = _TYPESET.sub(lambda found: _STRAIGHT.get(found[0], ""), text)
    is_tidy = text.isprintable() and "  " not in text  # and so need not be split, which is slow
    return (text.strip() if is_tidy else " ".join(text.split())).casefold()


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """The name in plain words: `ticket text` for `Ticket_Text` or `ticketText`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[^\W\d])(?=\d)|[-_.:#()]", " ", name)
    return folded(spaced) or name


@lru_cache(maxsize=4096)
def role_word(name: str) -> str:
    """The known word that says what a column holds (`label` for `gold_label_id`), or ''."""
    words = [word for word in plain_name(name).split() if not word.isdigit()]
    if not words or len(words) > 3:
        return ""
    words = [word if word in _KNOWN else word.removesuffix("s") for word in words]
    if len(words) > 1 and words[-1] in ("name", "text", "id", "index", "idx", "num", "code"):
        if words[-2] in CLASSES or (words[-2] in ANSWERS and words[-1] == "text"):
            return words[-2]
    elif len(words) > 1 and len(words[-1]) == 1:
        words.pop()  # sentence_a
    return words[-1] if words[-1] in _KNOWN else ""


def unnamed(position: int) -> str:
    return f"column {position + 1}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(texts: Sequence[str], most: int = 20) -> str:
    """The texts for a message, quoted so that a line break or a terminal code stays text."""
    shown = ", ".join(repr(text[:40]) for text in texts[:most])
    return shown + (f" and {len(texts) - most:,} more" if len(texts) > most else "")
