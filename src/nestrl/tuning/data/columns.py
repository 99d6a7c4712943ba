"""Choose the input columns and the label column, from flags, names and values."""

import re
from collections.abc import Sequence

from nestrl.tuning.data import leaks, names
from nestrl.tuning.data.labels import are_classes, is_missing
from nestrl.tuning.data.names import NUMBER, folded, listed, plain_name, role_word
from nestrl.tuning.data.table import Table
from nestrl.types.errors import UserError

Values = dict[str, list[str]]
# What a column is like shows in this many of its cells.
_SAMPLE = 2000
_OPTION = re.compile(r"[a-e]|(op|option|choice|ending) ?[a-j\d]")


def find_column(table: Table, name: str, flag: str | None = None) -> str:
    """The column with this name, in any case and spacing, or with this number, from 1."""
    wanted = plain_name(name).replace(" ", "")
    found = [c for c in table.columns if plain_name(c).replace(" ", "") == wanted]
    if found:
        return name if name in found else found[0]
    if name.isdecimal() and 1 <= int(name) <= len(table.columns):
        return table.columns[int(name) - 1]
    cure = f", or name another with {flag}" if flag else " to match the training file"
    raise _ask(table, f"no column {name!r}", f"rename one{cure}")


def choose_columns(
    table: Table, inputs: Sequence[str], label: str | None
) -> tuple[tuple[str, ...], str]:
    """The inputs and the label: those that the flags name, and a choice for the others."""
    chosen = _named_inputs(table, inputs)
    label = find_column(table, label, "--label") if label else None
    if label in chosen:
        raise _ask(table, f"{label!r} is both input and label", "change --input or --label")
    values = {name: [*map(str.strip, c)] for name, c in table.cells.items() if name not in chosen}
    label = label or _find_label(table, values, bool(chosen))
    chosen = chosen or _find_inputs(table, values, label)
    if unused := [name for name in table.columns if name != label and name not in chosen]:
        table.notes.append(f"did not use {listed(unused)}; to choose the inputs, give --input")
    return tuple(chosen), label


def choose_prompt(table: Table, inputs: Sequence[str]) -> tuple[str, ...]:
    """The input columns of rows with no label. The others are the reward's, so none is guessed."""
    values = {name: [*map(str.strip, cells)] for name, cells in table.cells.items()}
    found = _named_inputs(table, inputs) or [n for n in values if plain_name(n) == "prompt"]
    found = found or [name for name in values if _could_be_input(name, values)] or list(values)
    if not inputs and len(found) > 1:
        raise _ask(table, f"the prompt could be any of {listed(found)}", "choose with --input")
    return tuple(found)


def _named_inputs(table: Table, inputs: Sequence[str]) -> list[str]:
    if len(inputs) == 1 and inputs[0] not in table.columns:
        inputs = [name.strip() for name in inputs[0].split(",")]
    return list(dict.fromkeys(find_column(table, name, "--input") for name in inputs))


def columns_like(table: Table, inputs: Sequence[str], label: str) -> Values:
    """The cells under a training file's column names, even if one of the files has no header."""
    numbered = set(map(names.unnamed, range(len(table.columns))))
    own: Sequence[str] = ()
    if (label in numbered) != numbered.issuperset(table.columns):
        own, own_label = choose_columns(table, (), None)
    if len(own) != len(inputs):
        *own, own_label = (find_column(table, name) for name in (*inputs, label))
    return {a: table.cells[b] for a, b in zip((*inputs, label), (*own, own_label), strict=True)}


def _ask(table: Table, cause: str, cure: str) -> UserError:
    return UserError(f"{table.path}: {cause}; {cure} (the columns are {listed(table.columns)})")


def _find_label(table: Table, values: Values, has_inputs: bool) -> str:
    usable = [name for name in values if not _is_bookkeeping(name, values[name])]
    found = [name for name in usable if re.fullmatch(r"(gold )?label( \d+)?", plain_name(name))]
    for words in (["label"], names.CLASSES + names.ANSWERS):
        found = found or [name for name in usable if role_word(name) in words]
    is_guess = not found
    found = found or [name for name in usable if role_word(name) in names.MAYBE_LABELS]
    # A column that is empty or never changes is the label only for want of another.
    found = [name for name in found if len(set(values[name])) > 1] or found
    unknown = [name for name in usable if not role_word(name) and any(values[name])]
    if not found:
        found = [name for name in unknown if are_classes(name, filter(None, values[name]))]
        found = [name for name in found if len(set(values[name])) > 1] or found
        others = [name for name in usable if name not in unknown[-1:]]
        asked = has_inputs or (len(others) == 1 and _could_be_input(others[0], values))
        if not found and asked and len(unknown) <= 2 - has_inputs:
            found = unknown[-1:]
    if not found:
        raise _ask(table, "found no label or answer column", "add one, or name it with --label")
    first = found[0]
    if not all(leaks.restates(values[name], values[first]) for name in found[1:]):
        raise _ask(table, f"the label could be any of {listed(found)}", "choose one with --label")

    # A student learns `refund` more easily than 7, so `label_text` stands in for `label`.
    is_code = plain_name(first).endswith((" id", " idx", " index", " code", " num"))
    stems = names.CLASSES if is_code else (role_word(first) or first,)
    kin = [name for name in usable if {role_word(name), plain_name(name).split()[0]} <= {*stems}]
    twins = found + [name for name in kin if leaks.restates(values[name], values[first])]
    label = next((name for name in twins if not _is_numeric(values[name])), first)
    if is_guess or label != first:
        table.notes.append(f"took {label!r} for the label; if that is wrong, give --label")
    return label


def _find_inputs(table: Table, values: Values, label: str) -> list[str]:
    usable = [name for name in values if name != label and any(values[name])]
    usable = [name for name in usable if not _is_bookkeeping(name, values[name])]
    usable = [name for name in usable if _varies(values[name])] or usable
    usable = [name for name in usable if not _gives_away(name, label, usable, values)]
    safe = [name for name in usable if not leaks.is_afterthought(name, label)]
    found = _texts(safe, label, values)
    if not found:
        prose = [name for name in usable if _is_prose(values[name])]
        if prose and safe:
            cause = f"{listed(prose)} may have been written after the answer"
            raise _ask(table, cause, "name the inputs with --input")
        # With no text at all, the row's other values are the input.
        found = prose or safe
    if not found:
        raise _ask(table, f"found no input beside {label!r}", "add one, or name it with --input")
    odd = [name for name in found if not role_word(name) and _is_prose(values[name])]
    if odd and len(found) > 1:
        table.notes.append(f"also reads {listed(odd)}; if new rows will lack that, give --input")
    rank = {word: n for n, word in enumerate(names.INPUTS)}
    return sorted(found, key=lambda name: (rank.get(role_word(name), len(rank)), plain_name(name)))


def _gives_away(name: str, label: str, usable: list[str], values: Values) -> bool:
    """Whether the column's values hold the answer. A real input may well do so, and stays."""
    cells, answers, role = values[name], values[label], role_word(name)
    texts = [other for other in usable if other != name and _could_be_input(other, values)]
    if (texts or role not in names.INPUTS) and leaks.restates(cells, answers):
        return True
    if not texts:
        return False
    some, their_answers = _sample(cells), _sample(answers)
    if any(leaks.holds_whole_row(some, _sample(values[t]), their_answers) for t in texts):
        return role not in ("context", "passage")
    if role in names.INPUTS and role not in ("description", *names.COMMENTS):
        return False
    is_coarser = any(len(set(values[other])) >= 2 * len(set(cells)) for other in texts)
    describes_label = is_coarser and leaks.determines(cells, answers)
    return describes_label or leaks.names_label(some, label, their_answers)


def _texts(safe: list[str], label: str, values: Values) -> list[str]:
    """The texts with an input's name. Others may be later work, so they only fill a gap."""
    texts = [name for name in safe if _could_be_input(name, values)]
    named = [name for name in texts if role_word(name) in names.INPUTS]
    bodies = [name for name in named if role_word(name) not in names.HEADINGS + names.COMMENTS]
    replies = [name for name in texts if role_word(name) in names.ANSWERS]
    is_rating = role_word(label) in ("score", "rating", "judgment", "judgement")
    is_verdict = is_rating or len({*map(folded, set(values[label]))} - {""}) == 2
    if is_verdict and {"prompt", "question", "instruction", "query"} & set(map(role_word, named)):
        named += replies  # the label judges them
    later: tuple[str, ...] = names.COMMENTS
    if not bodies:
        texts = [name for name in texts if name in named or name not in replies] or replies
        has_body = any(not role_word(n) and not plain_name(n).endswith("name") for n in texts)
        return [name for name in texts if not (has_body and role_word(name) in later)]
    if set(map(role_word, bodies)) - {"review", "description"}:
        later += ("review",)
    options = [name for name in safe if _OPTION.fullmatch(plain_name(name))]
    kept = [name for name in named if role_word(name) not in later]
    return list(dict.fromkeys(kept + options * (len(options) > 1)))


def _could_be_input(name: str, values: Values) -> bool:
    named = role_word(name) in names.INPUTS and not _is_numeric(values[name])
    return named or _is_prose(values[name])


def _sample(cells: list[str]) -> list[str]:
    return cells[:: len(cells) // _SAMPLE + 1]


def _varies(cells: list[str]) -> bool:
    """Whether cells differ by more than their spacing or typography."""
    first = folded(cells[0])
    return any(cell != cells[0] and folded(cell) != first for cell in cells)


def _is_prose(cells: list[str]) -> bool:
    """Whether the cells are mostly filled, varied, and several words long."""
    cells = _sample(cells)
    texts = set(cells) - {""}
    # Chinese, Japanese and Thai put no spaces between words.
    wordy = sum(t.count(" ") > 1 or len(t.encode()) > len(t) + 10 for t in texts)
    varied = len(texts) > min(len(cells) / 4, 50)
    return varied and 2 * wordy > len(texts) and 2 * cells.count("") < len(cells)


def _is_numeric(cells: list[str]) -> bool:
    return all(NUMBER.fullmatch(cell) or is_missing(cell) for cell in set(cells))


def _is_bookkeeping(name: str, cells: list[str]) -> bool:
    """Whether the column holds ids, row numbers, dates or the names of splits."""
    if role := role_word(name):
        return role in names.BOOKKEEPING and (role != "key" or not _is_prose(cells))
    distinct = set(cells) - {""}
    splits = {"train", "training", "test", "dev", "val", "valid", "validation", "eval"}
    if distinct and all(cell.lower() in splits for cell in distinct):
        return True
    if distinct and all(len(c) < 36 and re.search(r"\d:\d\d?:\d", c) for c in distinct):
        return True
    if len(distinct) < max(len(cells), 3) or not all(c.isdecimal() and len(c) < 20 for c in cells):
        return False
    numbers = [int(cell) for cell in cells]
    return name == names.unnamed(0) or max(numbers) - min(numbers) < 1.1 * len(cells)
