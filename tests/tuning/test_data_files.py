import csv
import datetime
import io
import json
import random
import re
import tracemalloc
import zipfile
from collections import Counter
from pathlib import Path

import openpyxl
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from nestrl.store.documents import read_document
from nestrl.tuning.data import files, table
from nestrl.tuning.data.example import Example
from nestrl.tuning.data.examples import prompt_of, read_examples
from nestrl.tuning.data.files import read_table, with_columns, write_table
from nestrl.tuning.data.names import folded
from nestrl.tuning.dataset import deal, shuffled
from nestrl.types.errors import UserError

PHRASES = {
    "billing": ["I was charged {} times, not once", 'The "café" bill of £{} is wrong'],
    "delivery": ["Parcel {} is late; where is it?", "Box {} came open\nand half empty"],
    "login": ["Code {} | token will not work", "I forgot password number {} again"],
}
PAIRS = [(p.format(n), label) for n in range(3) for label, ps in PHRASES.items() for p in ps]
TEXTS, LABELS = map(list, zip(*PAIRS, strict=True))
NUMBERS = [sorted(PHRASES).index(label) for label in LABELS]
ROWS = [["text", "label"], *map(list, PAIRS)]
OBJECTS = [{"text": text, "label": label} for text, label in PAIRS]
SHARES = {"train": 0.7, "dev": 0.1, "sealed": 0.2}


def as_csv(rows=ROWS, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return out.getvalue()


def as_lines(objects):
    return "".join(json.dumps(row) + "\n" for row in objects)


def as_xlsx(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    out = io.BytesIO()
    book.save(out)
    return out.getvalue()


def as_parquet(**columns):
    parquet.write_table(pyarrow.table(columns), out := io.BytesIO())
    return out.getvalue()


def far_cell(place):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active[place] = "text"
    book.save(out := io.BytesIO())
    return out.getvalue()


def columns_csv(**columns):
    return as_csv([list(columns), *zip(*columns.values(), strict=True)])


def pairs(examples):
    return [(row.prompt, row.answer) for row in examples.rows]


@pytest.fixture
def save(tmp_path):
    def save(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def read(save):
    def read(content, name="data.csv", max_characters=200, **options):
        return read_examples(save(content, name), max_characters=max_characters, **options)

    return read


CLEAN = as_csv()
SAVED = {
    "clean.csv": CLEAN,
    **{f"sep{ord(s)}.CSV": as_csv(delimiter=s) for s in ";\t|"},
    **{f"headerless{ord(s)}.txt": as_csv(ROWS[1:], delimiter=s) for s in ",;\t|"},
    **{
        f"{encoding}.csv": CLEAN.encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
    "declared.csv": "sep=^\n" + as_csv(delimiter="^"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "title.csv": "Tickets, May\n\n" + CLEAN,
    "padded title.csv": "Tickets;\n;\n" + as_csv(delimiter=";"),
    "details.csv": "# From: the desk, upstairs\nExported,3 May\nBy,the desk\n" + CLEAN,
    "title over odd names.csv": "Tickets\n" + as_csv([["Worte", "Art"], *PAIRS]),
    "wide title over odd names.csv": "Tickets, May\n\n" + as_csv([["Worte", "Art"], *PAIRS]),
    "gaps.csv": as_csv([r for row in ROWS for r in (["", row[0], "", row[1], ""], [], [""] * 5)]),
    "trailing.csv": as_csv([ROWS[0], *([*row, "", ""] for row in PAIRS)]),
    "headings.csv": as_csv([[" Ticket Text ", "CATEGORY"], *PAIRS]),
    "label first.tsv": as_csv([row[::-1] for row in PAIRS], delimiter="\t"),
    "pandas.csv": as_csv([["", *ROWS[0]], *([n * 7, *row] for n, row in enumerate(PAIRS))]),
    "pandas unnamed.csv": as_csv([[0, 1], *PAIRS]),
    "r.csv": as_csv([ROWS[0], *([n, *row] for n, row in enumerate(PAIRS))]),
    "joined.csv": as_csv(ROWS[:9]) + "\ufeff" + as_csv([ROWS[0], *ROWS[9:]]),
    "totals.csv": CLEAN + "Total,18\n",
    "spaced.csv": "".join(f'{x}, "{t.replace(chr(34), 2 * chr(34))}"\n' for t, x in ROWS),
    "short.csv": as_csv([["text", "label", "date"], *PAIRS]),
    "rows.parquet": as_parquet(text=TEXTS, label=LABELS),
    "rows.jsonl": as_lines(OBJECTS).replace("\n", "\r\n\r\n"),
    "lines.csv": as_lines(OBJECTS),
    "commas.json": CLEAN,
    "cases.jsonl": as_lines(OBJECTS).replace('"label"', '"Label"', 3),
    "array.json": json.dumps(OBJECTS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
    "viewer.json": json.dumps({"features": [{}], "rows": [{"row": row} for row in OBJECTS]}),
    "lists.json": json.dumps({"text": TEXTS, "label": LABELS}),
    "frame.json": json.dumps({"text": dict(enumerate(TEXTS)), "label": dict(enumerate(LABELS))}),
    "splits.json": json.dumps({"test": PAIRS[:3], "train": PAIRS}),
    "index.json": json.dumps(dict(enumerate(OBJECTS))),
    "split.json": json.dumps({"columns": ROWS[0], "data": PAIRS}),
    "arrays.jsonl": as_lines(PAIRS),
    "chat.jsonl": as_lines(
        {
            "messages": [
                {"role": "system", "content": "Sort the ticket."},
                {"role": "user", "content": [{"type": "text", "text": text}]},
                {"role": "assistant", "content": label},
            ]
        }
        for text, label in PAIRS
    ),
    "sheets.xlsx": as_xlsx(About=[["Read me"]], Data=[["Tickets"], [], *ROWS], Key=ROWS[:3]),
    "workbook.csv": as_xlsx(Data=[[None, *row] for row in ROWS]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_examples_however_it_was_saved(read, name):
    examples = read(SAVED[name], name)
    assert pairs(examples) == PAIRS
    assert examples.labels == ("billing", "delivery", "login")


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("cp1252.csv", "read as cp1252"),
        ("title.csv", "1 line above"),
        ("headerless9.txt", "no header"),
        ("short.csv", "18 lines with too few (first: short.csv:2)"),
        ("sheets.xlsx", "sheet 'Data', and not 'About', 'Key'"),
    ],
)
def test_a_guess_is_noted(read, name, note):
    assert note in "\n".join(read(SAVED[name], name).notes)


def test_a_clean_file_has_no_notes_and_places_are_its_lines(read):
    examples = read(CLEAN)
    assert examples.notes == ()
    assert [row.place for row in examples.rows[3:5]] == ["data.csv:5", "data.csv:7"]


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", "Моя карта до сих пор не пришла, когда ждать доставку"),
        ("shift_jis", "カードがまだ届いていません。いつ届きますか"),
    ],
)
def test_other_alphabets_are_detected_and_noted(read, encoding, words):
    rows = [(f"{words} {n}", label) for n, label in enumerate(LABELS)]
    examples = read(as_csv([ROWS[0], *rows]).encode(encoding))
    assert pairs(examples) == rows
    assert "not UTF-8" in examples.notes[0]


@pytest.mark.parametrize(
    "texts", [['"Open only', "plain words", 'closed at 5"'], ['"Hi" she said', '"all of it"', "x"]]
)
def test_stray_quotes_in_tsv_are_text(read, texts):
    rows = list(zip(texts, "aba", strict=True))
    assert pairs(read("text\tlabel\n" + "".join(f"{t}\t{x}\n" for t, x in rows))) == rows


def test_two_lines_that_could_be_rows_or_one_cell_are_named(read):
    examples = read(CLEAN + '"hi,there\nit broke",login\n')
    assert pairs(examples)[-1] == ("hi,there\nit broke", "login")
    assert "a quote joins 2 lines" in examples.notes[0] and "csv:23" in examples.notes[0]


def test_a_letter_in_quotes_is_one_cell(read):
    rows = [("Hello,\nit cost 1,200\nBye", "a"), ("Dear all,\nit broke", "b")]
    assert pairs(read(as_csv([ROWS[0], *rows]))) == rows


@pytest.mark.parametrize("header", [["text"], ["Kundenworte"], []])
def test_one_column_keeps_its_commas(save, header):
    texts = ["Hello, where is my card", "It is late; very late", "No card, no cash, no help", "Hm"]
    found = read_table(save("\n".join(header + texts)))
    assert list(found.cells.values()) == [texts]


def test_workbook_values_read_as_they_are_typed(save):
    row = [3.0, 0.1 + 0.2, datetime.date(2024, 5, 3), True, "007", "=A2*2", "a_x001B_\nb"]
    found = read_table(save(as_xlsx(Data=[list("abcdefg"), row])))
    expected = ["3", "0.3", "2024-05-03", "true", "007", "", "a\x1b\nb"]
    assert [cell for (cell,) in found.cells.values()] == expected


def edited(workbook, old, new):
    source = zipfile.ZipFile(io.BytesIO(workbook))
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for name in source.namelist():
            archive.writestr(name, re.sub(old, new, source.read(name)))
    return out.getvalue()


def test_a_formula_gives_its_saved_result_and_keeps_it_when_columns_are_added(save):
    workbook = as_xlsx(Data=[ROWS[0], ["Twice four", "=C9*2"]])
    found = read_table(save(edited(workbook, rb"</f><v ?(/>|></v>)", b"</f><v>8</v>"), "in.xlsx"))
    assert found.cells["label"] == ["8"]
    out = save(with_columns(found, found.path, ["said"], {1: ["é <b>"]}), "out.xlsx")
    assert read_table(out).cells == {"text": ["Twice four"], "label": ["8"], "said": ["é <b>"]}
    assert openpyxl.load_workbook(out)["Data"]["B2"].value == "=C9*2"


@pytest.mark.parametrize("change", [(rb' r="[A-Z]*\d+"', b""), (rb"<(/?)(row|c|v)\b", rb"<\1x:\2")])
def test_columns_are_added_to_a_sheet_without_places_or_with_a_prefix(save, change):
    workbook = edited(as_xlsx(Data=ROWS), rb'<worksheet (xmlns)(="[^"]*")', rb"\g<0> \1:x\2")
    found = read_table(save(edited(workbook, *change), "in.xlsx"))
    written = with_columns(found, found.path, ["n"], {n: [n] for n in found.positions})
    expected = {"text": TEXTS, "label": LABELS, "n": list(map(str, range(1, 19)))}
    assert read_table(save(written)).cells == expected


OTHERS = [f"Some other words about case {n}" for n in range(len(PAIRS))]
IDS = range(100, 100 + len(PAIRS))


@pytest.mark.parametrize(
    ("columns", "inputs", "label"),
    [
        ({"id": IDS, "text": TEXTS, "label_id": NUMBERS, "label": LABELS}, ["text"], "label"),
        ({"text": TEXTS, "label": NUMBERS, "label_text": LABELS}, ["text"], "label_text"),
        ({"sentence": TEXTS, "label": NUMBERS, "idx": IDS}, ["sentence"], "label"),
        ({"v1": LABELS, "v2": TEXTS, "part": ["train", "test"] * 9}, ["v2"], "v1"),
        (
            {"hypothesis": OTHERS, "premise": TEXTS, "gold_label": LABELS},
            ["premise", "hypothesis"],
            "gold_label",
        ),
        (
            {"Class Index": NUMBERS, "Title": OTHERS, "Description": TEXTS},
            ["Title", "Description"],
            "Class Index",
        ),
        ({"text": TEXTS, "agent notes": OTHERS, "queue": LABELS}, ["text"], "queue"),
        ({"question": TEXTS, "answer": OTHERS}, ["question"], "answer"),
        ({"text": TEXTS, "predicted_label": "ab" * 9, "label": LABELS}, ["text"], "label"),
        (
            {"prompt": TEXTS, "output": OTHERS, "text": map(str.__add__, TEXTS, OTHERS)},
            ["prompt"],
            "output",
        ),
        ({"en": TEXTS, "fr": OTHERS}, ["en"], "fr"),
        ({"text": TEXTS, "score": IDS, "human_judgment": LABELS}, ["text"], "human_judgment"),
    ],
)
def test_columns_are_found(read, columns, inputs, label):
    examples = read(columns_csv(**columns))
    assert (list(examples.inputs), examples.label) == (inputs, label)


def test_a_doubtful_choice_of_columns_is_noted(read):
    label, other = read(columns_csv(question=TEXTS, working=OTHERS, result=LABELS)).notes
    assert label.startswith("took 'result' for the label")
    assert other.startswith("did not use 'working'")


def test_flags_match_in_any_case_or_by_number(read):
    content = columns_csv(Ticket_Text=TEXTS, reply=OTHERS, Team=LABELS)
    assert pairs(read(content, inputs=["ticket text"], label="TEAM")) == PAIRS
    assert pairs(read(content, inputs=["1"], label="3")) == PAIRS


@pytest.mark.parametrize(
    ("name", "answers", "labels"),
    [
        ("label", [0, "1.0", 1] * 6, ("0", "1")),
        ("label", ["TRUE", "False"] * 9, ("false", "true")),
        ("answer", ["yes", "no"] * 9, ("no", "yes")),
        ("answer", OTHERS, None),
        ("answer", [n * n for n in IDS], None),
        ("label", [n / 7 for n in IDS], None),
        ("output", [{"urgent": True}, {"urgent": False}] * 9, None),
    ],
)
def test_only_a_closed_set_has_labels(read, name, answers, labels):
    examples = read(as_lines({"text": t, name: a} for t, a in zip(TEXTS, answers, strict=True)))
    assert examples.labels == labels
    if isinstance(answers[0], dict):
        assert [json.loads(row.answer) for row in examples.rows] == answers


def test_notes_count_what_is_wrong_with_the_rows(read):
    extra = [
        (TEXTS[0].upper(), "login"),
        ("long " * 99, " Billing"),
        ("Close it", "closure"),
        ("No label", "#N/A"),
        ("", "login"),
    ]
    examples = read(as_csv(ROWS + extra))
    once = dict.fromkeys(["no_input", "no_label", "cut", "respelled", "duplicates", "rare"], 1)
    assert examples.counts == once | {"read": 23, "conflicts": 2, "unknown_label": 0}
    assert len(examples.notes) == 7
    assert examples.labels == ("billing", "closure", "delivery", "login")
    assert max(len(row.prompt) for row in examples.rows) <= 200


def test_a_long_input_does_not_crowd_out_a_short_one():
    cells = {"Premise": "x" * 500, "hypothesis": "It rains."}
    prompt = prompt_of(cells, ["Premise", "hypothesis"], 60)
    assert prompt == f"premise: {'x' * 29}\nhypothesis: It rains."


@pytest.mark.parametrize("header", [[["LABEL", "Text"]], []])
def test_a_test_file_takes_the_training_files_columns_and_spellings(read, header):
    training = read(CLEAN)
    rows = [(label.upper(), text) for text, label in PAIRS] + [("new", "Something else")]
    test = read(as_csv(header + rows), like=training)
    assert pairs(test) == [*PAIRS, ("Something else", "new")]
    assert (test.labels, test.counts["unknown_label"]) == (training.labels, 1)
    with pytest.raises(UserError, match="none of its labels"):
        read(columns_csv(text=TEXTS, label=NUMBERS), like=training)


REFUSED = [
    ("", {}, "empty; give one"),
    (as_xlsx(), {}, "empty; give one"),
    ("text,label\n", {}, "header and no rows"),
    (columns_csv(text=TEXTS, label=["a", "A"] * 9), {}, "only one label.*add rows"),
    (columns_csv(text=TEXTS, label=[""] * 18), {}, "no row has both"),
    (columns_csv(id=IDS, text=TEXTS), {}, "no label.*--label.*'id', 'text'"),
    (columns_csv(id=IDS, label=LABELS), {}, "no input.*--input"),
    (CLEAN, {"label": "team"}, "no column 'team'.*--label.*'text', 'label'"),
    (CLEAN, {"label": "text", "inputs": ["text"]}, "both input and label"),
    (columns_csv(text=TEXTS, topic=LABELS, intent="ab" * 9), {}, "any of 'topic', 'intent'"),
    (CLEAN + "Some words,login,call back\n", {}, "csv:23: more cells.*quotes"),
    (as_lines(OBJECTS[:2]) + '{"text": "cut\n' + as_lines(OBJECTS), {}, "csv:3: not valid JSON"),
    ('{"text": "a", "text": "b"}', {}, "given twice"),
    ('{"text": ' + "[" * 60 + "]" * 60 + ', "label": 1}', {}, "50 levels"),
    ("[" * 100_000, {}, "50 levels"),
    ("text,label\n" + "x" * 1_000_001 + ",a", {}, "csv:2: a cell is over the limit"),
    (CLEAN + '"Never closed,login\nMore words,login\n', {}, "csv:23: a quote does not end"),
    (CLEAN + '"Hi" she said,login\n', {}, "csv:23: a quote does not end"),
    (CLEAN.replace('""', '\\"'), {}, "csv:3: a quote does not end"),
    (CLEAN + '"Help,login\nNo code,login\nA 15",billing\n', {}, "csv:23: a quote joins 3"),
    (CLEAN + "It cost 1,200 pounds,billing\n", {}, "csv:23: more cells than the table's 2"),
    (f"```csv\n{CLEAN}```\n", {}, "code fence"),
    ('[{"text": "a"},\n]', {}, "csv:[12]: not valid JSON"),
    (b"ARROW1\0\0\xff", {}, "an Arrow file; save it as Parquet"),
    (b"\xff\xff\xff\xff\x10\1\0\0", {}, "Arrow file"),
    (as_parquet(text=TEXTS)[:-9], {}, "damaged Parquet"),
    (far_cell("ALL900000"), {}, "limit of 30,000,000 cells"),
    ("text,label" + "," * 998 + "\na,b" * 31_000, {}, "the limit of 30,000,000 cells"),
    (",".join(["text"] * 1001) + "\n" + "1," * 1000 + "1", {}, "1,000 columns"),
    (("text," * 50_000 + "\n") * 2, {}, "limit of 1,000 columns"),
    (as_xlsx(Data=ROWS, Wide=[[None] * 1000 + [0]]), {}, "the limit of 1,000 columns"),
    *(
        (edited(as_xlsx(Data=ROWS), b'<row r="5"', b'<row r="%d"' % n), {}, "impossible row")
        for n in (0, 2, 10**9)
    ),
    (as_xlsx(Data=ROWS)[:900], {}, "damaged workbook"),
    (b"\xd0\xcf\x11\xe0", {}, "old or password-protected"),
    (random.Random(0).randbytes(2000), {}, "not a text file"),
]


@pytest.mark.parametrize(("content", "flags", "message"), REFUSED, ids=[r[2] for r in REFUSED])
def test_a_refusal_names_the_file_and_the_cause(read, content, flags, message):
    with pytest.raises(UserError, match=message) as caught:
        read(content, **flags)
    assert "data.csv" in str(caught.value) and "\n" not in str(caught.value)


def test_a_chat_that_python_can_only_just_parse_is_too_deep(read):
    for depth in range(850, 1000, 3):
        content = '{"a": ' * depth + "0" + "}" * depth
        with pytest.raises(UserError, match="50 levels"):
            read(f'{{"messages": [{{"role": "user", "content": {content}}}]}}')


@pytest.mark.parametrize(
    ("module", "limit", "name", "message"),
    [
        (files, "MAX_BYTES", "clean.csv", "limit of 10 bytes"),
        (table, "MAX_CELLS", "clean.csv", "10 cells"),
        *((table, "MAX_BYTES", n, "once unpacked") for n in ("sheets.xlsx", "rows.parquet")),
        *((table, "MAX_ROWS", n, "10 rows") for n in ("clean.csv", "rows.jsonl", "sheets.xlsx")),
        (table, "MAX_ROWS", "rows.parquet", "10 rows"),
    ],
)
def test_limits_of_size(read, monkeypatch, module, limit, name, message):
    monkeypatch.setattr(module, limit, 10)
    with pytest.raises(UserError, match=message):
        read(SAVED[name], name)


RISKY = [
    "=1+1",
    "+A1",
    "-2+3",
    "@SUM(1)",
    " =1",
    "\t=1",
    "'=1+1",
    "a;=1+1",
    "<script>",
    "-5",
    "007",
]
RISKY += ["'-5", "#N/A", "\x1b[0m", "_x000D_", "a\tb\nc", '"quoted"', "\u2028"]


@pytest.mark.parametrize("suffix", files.WRITTEN_SUFFIXES)
def test_written_text_stays_text_and_reads_back(tmp_path, suffix):
    path = tmp_path / f"out{suffix.upper()}"
    write_table(path, ["text", "=score"], [(text, -0.5) for text in RISKY])
    assert read_table(path).cells == {"text": RISKY, "=score": ["-0.5"] * len(RISKY)}
    if suffix == ".xlsx":
        rows = list(openpyxl.load_workbook(io.BytesIO(path.read_bytes())).active)
        assert {row[0].data_type for row in rows} | {rows[0][1].data_type} == {"s"}
    elif suffix in (".csv", ".tsv"):
        with path.open(encoding="utf-8", newline="") as file:
            rows = list(csv.reader(file, delimiter="," if suffix == ".csv" else "\t"))
        bare = {cell for row in rows for cell in row if cell.strip().startswith(tuple("=+-@"))}
        assert bare == {"-5", "-0.5"}


CELLS = st.text(" \t\n,;|\"'=-#{[\\a1é", max_size=8)


@pytest.mark.slow
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5), st.sampled_from(["csv", "tsv"]))
def test_any_cells_read_back(tmp_path_factory, rows, suffix):
    rows = [("first", "row"), *rows]
    path = tmp_path_factory.getbasetemp() / f"cells.{suffix}"
    write_table(path, ["text", "label"], rows)
    found = list(zip(*read_table(path).cells.values(), strict=True))
    assert found == [row for row in rows if "".join(row).strip()]


@pytest.mark.parametrize(
    ("text", "cure"),
    [('{"a": 1,\n}', "last item"), ("```\na = 1\n```", "``` lines"), ("a\xa0= 1", "no-break")],
)
def test_a_badly_pasted_task_or_profile_names_the_cure(save, text, cure):
    with pytest.raises(UserError, match=rf"task\.toml: .*line \d.*{cure}"):
        read_document(save(text, "task.toml"))


def example(prompt, answer, place):
    return Example(prompt, answer, place, folded(prompt))


def numbered(sizes):
    return [
        example(f"café {k} {n}", k, f"{k}:{n}") for k, size in sizes.items() for n in range(size)
    ]


def split(rows, seed, stratify=True):
    return deal(shuffled(rows, seed), SHARES, stratify=stratify)


def test_splits_are_stratified_and_keep_rare_labels_in_train():
    rows = numbered({"a": 100, "b": 50, "c": 20, "d": 1, "e": 1})
    splits = split(rows, 0)
    dealt = [row.place for part in splits.values() for row in part]
    assert sorted(dealt) == sorted(row.place for row in rows)
    assert {row.answer for row in splits["train"]} == set("abcde")
    for name, part in splits.items():
        for label, size in Counter(row.answer for row in rows).items():
            assert abs(sum(row.answer == label for row in part) - SHARES[name] * size) <= 2


@pytest.mark.parametrize("stratify", [True, False])
def test_splits_follow_the_seed_and_never_part_duplicates(stratify):
    rows = numbered({"a": 30, "b": 30})
    rows += [example(r.prompt.upper().replace("É", "E\u0301 "), "b", r.place) for r in rows]
    splits = split(rows, 1, stratify)
    assert splits == split(rows[::-1], 1, stratify)
    assert splits != split(rows, 2, stratify)
    for part in splits.values():
        assert set(Counter(row.place for row in part).values()) == {2}


def test_too_many_cells_are_refused_before_they_fill_the_memory():
    path = Path("wide.csv")
    path.write_text("text,label" + "," * 998 + "\na,b" * 40_000)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="limit of 30,000,000 cells"):
            read_table(path)
        # A pointer for each cell would take 320 MB. Reading the file reserves its limit of 200.
        assert tracemalloc.get_traced_memory()[1] < 250_000_000
    finally:
        tracemalloc.stop()
