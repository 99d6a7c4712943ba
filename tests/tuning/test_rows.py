"""What rows mean: the choice of columns, chats, tags and cuts."""

import json
from pathlib import Path

import pytest

from nestrl.tuning.data.chats import chat_cells
from nestrl.tuning.data.cutting import TokenLimit
from nestrl.tuning.data.examples import prompt_of, read_examples
from nestrl.tuning.dataset import read_dataset
from nestrl.tuning.request import Request
from nestrl.types.errors import UserError
from nestrl.types.settings import Settings

KINDS = ["brass", "strings", "drums"] * 12
TEXTS = [f"Who can mend item number {n} for me" for n in range(len(KINDS))]
OTHERS = [f"Seen to on day {n} of the month" for n in range(len(KINDS))]
CODES = [["brass", "drums", "strings"].index(kind) for kind in KINDS]
ABOUT = {"brass": "Blown with the lips", "strings": "Bowed or else plucked", "drums": "Hit by hand"}
BYTES = TokenLimit(10_000, lambda text: len(text.encode()))


def saved(records):
    Path("rows.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return Path("rows.jsonl")


def as_records(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def read(records, **options):
    return read_examples(saved(records), max_characters=300, **options)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("label_description", OTHERS),
        ("description", [ABOUT[kind] for kind in KINDS]),
        ("description", [ABOUT["drums"], *(ABOUT[kind] for kind in KINDS[1:])]),
        ("description", [f"{ABOUT[kind]}, form {n % 2}" for n, kind in enumerate(KINDS)]),
        ("description", [f"Passed to {kind} on day {n}" for n, kind in enumerate(KINDS)]),
        ("title", [ABOUT[kind] for kind in KINDS]),
        ("reviewer_comment", OTHERS),
        ("Moderator message", OTHERS),
        ("comments", OTHERS),
        ("review", OTHERS),
        ("reply", OTHERS),
        ("what we did", OTHERS),
    ],
)
def test_a_column_that_may_hold_the_answer_is_no_input(name, cells):
    examples = read(as_records(text=TEXTS, label=KINDS, **{name: cells}))
    assert [row.prompt for row in examples.rows] == TEXTS
    assert examples.notes == (f"did not use {name!r}; to choose the inputs, give --input",)


@pytest.mark.parametrize(
    ("inputs", "label", "answers"),
    [
        (("description", "review"), "label", KINDS),
        (("title", "comment"), "label", KINDS),
        (("subject", "what happened"), "label", KINDS),
        (("product_title", "product_description"), "product_category", KINDS),
        (("prompt", "response"), "label", ["good", "bad"] * 18),
    ],
)
def test_real_inputs_are_all_read(inputs, label, answers):
    columns = dict(zip((*inputs, label), (TEXTS, OTHERS, answers), strict=True))
    assert read(as_records(**columns)).inputs == inputs


def test_a_comment_beside_a_text_of_unknown_name_is_no_input():
    assert read(as_records(Anfrage=TEXTS, comment=OTHERS, label=KINDS)).inputs == ("Anfrage",)


def test_options_are_read_with_their_question():
    columns = {"question": TEXTS, "A": range(0, 72, 2), "B": OTHERS, "answer": "AB" * 18}
    assert read(as_records(**columns)).inputs == ("question", "A", "B")


def test_a_comment_is_not_taken_over_the_rows_other_values():
    with pytest.raises(UserError, match=r"'reviewer_note' may have been written after.*--input"):
        read(as_records(size=[1, 5, 9, 2] * 9, reviewer_note=OTHERS, label=KINDS))


@pytest.mark.parametrize("twin", ["repairer", "category", "predicted_label"])
def test_the_column_called_label_is_learnt(twin):
    examples = read(as_records(text=TEXTS, label=CODES, **{twin: KINDS}))
    assert (examples.inputs, examples.label) == (("text",), "label")


def test_the_labels_own_names_stand_in_for_it_with_a_note():
    examples = read(as_records(text=TEXTS, label=CODES, label_name=KINDS))
    assert examples.notes[0] == "took 'label_name' for the label; if that is wrong, give --label"


def said(role, content, **more):
    return {"role": role, "content": content, **more}


CHATS = [[said("user", t), said("assistant", k)] for t, k in zip(TEXTS, KINDS, strict=True)]


@pytest.mark.parametrize(
    ("last", "note"),
    [
        (said("assistant", "kazoo", weight=0), "has weight 0"),
        ({"from": "gpt", "value": "kazoo", "train": False}, "has weight 0"),
        (said("assistant", "Hold on", tool_calls=[{"id": "a"}]), "calls a tool"),
        (said("assistant", [{"text": "Hold on"}, {"type": "tool_use"}]), "calls a tool"),
        (
            {"role": "model", "parts": [{"text": "Hold on"}, {"functionCall": {"name": "f"}}]},
            "calls a tool",
        ),
    ],
)
def test_a_turn_that_is_no_answer_is_counted_and_not_learnt(last, note):
    examples = read({"messages": chat} for chat in [*CHATS, *[[said("user", "Hi"), last]] * 2])
    assert (examples.labels, len(examples.rows)) == (("brass", "drums", "strings"), 36)
    assert f"took no answer from 2 chats whose last turn {note}" in examples.notes
    assert ("did not use 2 tool calls" in examples.notes) == ("tool" in note)


@pytest.mark.parametrize("role", [" System ", "system.", "\uff53ystem"])
def test_a_role_is_read_however_it_is_typed(role):
    cells = chat_cells([said(role, "Sort it."), said("user", "Hello")])
    assert cells == {"system": "Sort it.", "prompt": "Hello"}


def test_geminis_chats_are_read_without_their_thoughts():
    def chat(text, kind):
        answer = {"role": "model", "parts": [{"text": "Hm", "thought": True}, {"text": kind}]}
        turns = [{"role": "user", "parts": [{"text": text}]}, answer]
        return {"systemInstruction": {"parts": [{"text": "Sort it."}]}, "contents": turns}

    examples = read(map(chat, TEXTS, KINDS))
    assert [(row.prompt, row.answer) for row in examples.rows] == [*zip(TEXTS, KINDS, strict=True)]
    assert examples.notes[0].startswith("did not use 36 parts of messages")


def test_earlier_turns_are_the_input_that_serving_builds():
    before = [said("user", "Hello"), said("assistant", "Yes?")]
    examples = read({"messages": before + chat} for chat in CHATS)
    prompt = f"user: Hello\nassistant: Yes?\nuser: {TEXTS[0]}"
    assert examples.rows[0].prompt == chat_cells([*before, CHATS[0][0]])["prompt"] == prompt
    assert examples.notes[0].startswith("read 36 earlier assistant turns as input")


@pytest.mark.parametrize("odd", ["Sort\xa0it.", "Sort it.\u200b", "Sort  it."])
def test_one_odd_space_in_a_system_prompt_changes_no_prompt(odd):
    systems = [odd] + ["Sort it."] * 35
    chats = ([said("system", s), *chat] for s, chat in zip(systems, CHATS, strict=True))
    assert [row.prompt for row in read({"messages": chat} for chat in chats).rows] == TEXTS


PAIRS = [["tune", "clean"], ["clean", "tune"], ["oil", "clean"]] * 12


@pytest.mark.parametrize(
    ("name", "write", "first", "scorer"),
    [
        ("tags", list, '["clean", "tune"]', "tags"),
        ("output", str, '["clean", "tune"]', "tags"),
        ("label", "|".join, "clean|tune", "tags"),
    ],
)
def test_the_order_of_tags_does_not_count(name, write, first, scorer):
    file = saved(as_records(text=TEXTS, **{name: map(write, PAIRS)}))
    data = read_dataset(Request(file), Settings())
    assert ([row.answer for row in data.examples.rows[:2]], data.scorer) == ([first] * 2, scorer)
    ordered = read_dataset(Request(file, scorer="exact"), Settings())
    assert len({row.answer for row in ordered.examples.rows}) == 3


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("tags", [["O", "B", "O"], ["B", "O", "O"]]),
        ("answer", [["mend", "item"], ["item", "can"]]),
        ("label", ["Wind, brass", "Strings"]),
    ],
)
def test_sequences_and_phrases_keep_their_order(name, answers):
    rows = read(as_records(text=TEXTS, **{name: answers * 18})).rows
    assert rows[0].answer in (answers[0], json.dumps(answers[0]))


def test_a_cut_keeps_the_last_turn_and_older_tunes_cut_as_they_did():
    last = "user: And what would the new reed cost?"
    cells = {"prompt": f"user: Hello\nassistant: {'la ' * 99}\n{last}"}
    assert prompt_of(cells, ["prompt"], 56, BYTES) == f"user: Hello ... \n{last}"
    assert prompt_of(cells, ["prompt"], 56) == cells["prompt"][:56].rstrip()


def test_a_cut_keeps_every_column_within_the_tokens():
    cells = {name: f"{name}{'é' * 300}{name}" for name in "abc"}
    prompt = prompt_of(cells, list(cells), 800, BYTES._replace(most=150))
    assert 100 < len(prompt.encode()) <= 150
    assert [(line[:4], line[-1]) for line in prompt.split("\n")] == [
        (f"{n}: {n}", n) for n in "abc"
    ]
