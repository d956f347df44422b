import csv
import datetime
import io
import re
import zipfile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.batch.prompts import read_prompts
from omni_serve.errors import ConfigError

ROWS = [
    ["id", "prompt", "seed", "speed", "Topic"],
    ["7", 'Well, "yes"; né', "3", "1.5", "007"],
    ["b", "Two\nlines", "", "", ""],
]
READ = [
    ("7", 'Well, "yes"; né', 3, 1.5, {"Topic": "007"}),
    ("b", "Two\nlines", None, None, {}),
]


def written(rows, separator=","):
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows(rows)
    return file.getvalue()


def read(folder, text, name="p.csv", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return read_prompts(folder / name)


def facts(prompts):
    return [(p.id, p.content, p.seed, p.speed, p.columns) for p in prompts]


def workbook(folder, *sheets, change=lambda book: None):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    change(book)
    book.save(folder / "p.xlsx")
    return folder / "p.xlsx"


SAVED = {
    "plain": ROWS,
    "capitals": [["ID", " Text ", "SEED", "Speed", "Topic"], *ROWS[1:]],
    "title": [["Text", "", ""], ["Made on Monday; by me, mostly"], [], *ROWS],
    "empty": [[""] * 7, *([*row, "", ""] for row in ROWS), [], [""] * 7],
    "short": [*ROWS[:2], ROWS[2][:2]],
    "floats": [ROWS[0], ["7.0", ROWS[1][1], "3.0", "1,50", "007"], ROWS[2]],
    "exponent": [ROWS[0], ["7", ROWS[1][1], "3", "1.5E+00", "007"], ROWS[2]],
    "joined": [*ROWS[:2], ROWS[0], ROWS[2]],
    "no prompt": [*ROWS, ["c", "", "", "", "later"]],
}


@pytest.mark.parametrize("rows", SAVED.values(), ids=SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, rows):
    for separator in ",;\t|":
        assert facts(read(tmp_path, written(rows, separator), encoding="utf-8-sig")) == READ
    assert facts(read(tmp_path, "sep=^\r\n" + written(rows, "^"))) == READ
    assert facts(read(tmp_path, written(rows, "\t"), "p.txt", "utf-16")) == READ
    assert facts(read_prompts(workbook(tmp_path, [["Notes"]], rows))) == READ


CELLS = st.text('ab ,;\t|"\n', min_size=1).map(str.strip).filter(bool)


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1), st.sampled_from(",;\t"), st.sampled_from([1, 2])
)
def test_any_text_survives_a_table(tmp_path_factory, rows, separator, width):
    text = written([row[:width] for row in [("text", "note"), *rows]], separator)
    prompts = read(tmp_path_factory.getbasetemp(), text)
    assert [(p.content, *p.columns.values()) for p in prompts] == [row[:width] for row in rows]


@pytest.mark.parametrize("name", ["p.csv", "p.tsv", "p.xlsx", "p.txt"])
@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, world.", "Well, well."],
        ['"Go," she said.', '"No," he said.', '"Never', "mind; really"],
        ["Call, text, or write.", "Red, green, or blue."],
        ["It costs 1,000 dollars.", "We are 2,000."],
        ["cat", "text", "dog"],
        ["Bring a pen, ID, and paper.", "ID, please."],
        ["one,two"],
    ],
)
def test_one_prompt_a_line_is_that_whatever_its_name(tmp_path, name, lines):
    assert [prompt.content for prompt in read(tmp_path, "\n".join(lines), name)] == lines


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ('id\ttext\n1\t"Go," she said.\n', '"Go," she said.'),
        ("text\nWell, yes.\n", "Well, yes."),
        ('id, text\n1, "Well, yes."\n', "Well, yes."),
        ('messages\n"[{""role"": ""user""}]"', [{"role": "user"}]),
    ],
)
def test_tables_that_are_typed_or_not_quoted(tmp_path, text, content):
    assert [prompt.content for prompt in read(tmp_path, text)] == [content]


def test_own_columns_are_kept_apart_whatever_their_names(tmp_path):
    text = ",prompt,text,note,note,voice_id,voices,Voice,uid\n0,a,b,c,d,e,f,,g"
    names = ["column_1", "text", "note", "note_5", "voice_id", "voices", "uid"]
    assert read(tmp_path, text)[0].columns == dict(zip(names, "0bcdefg", strict=True))


def test_ids_that_number_sections_stay_as_they_are(tmp_path):
    assert [p.id for p in read(tmp_path, "id,text\n1.0,a\n1.10,b\n1.1,c")] == ["1.0", "1.10", "1.1"]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("id,text\n1,Well, yes.", ":2: has 3 cells.*double quotes"),
        ("id,text,voice\n1,Well, yes.,", ":2: has 4 cells"),
        ('id,text\n1,"a\nb"\n2,"Open\n3,c', ":4: a quote does not end"),
        ("id,text\n1,a\n1.0,b", ":3: the id '1' is already on line 2"),
        ("\ntext,voise\na,b", ":2: .*Did you mean 'voice'"),
        ("text,Text\na,b", ":1: two columns"),
        ("text;seed\na;1.000", ":2: seed must be a whole number"),
        ("text;speed\na;150%", ":2: speed must be a number from 0.25 to 4"),
        ("text,id\n#NAME?,1", ":2: .*a formula's error"),
        ("id, sentence\n1, Well, yes.", ":1: .*no column is headed prompt or text"),
        ("1,Hello there.\n2,Good day.", ":1: .*name it .txt"),
        ("id,text\n", " holds no prompts"),
    ],
)
def test_what_is_unclear_is_refused_by_line(tmp_path, text, says):
    with pytest.raises(ConfigError, match=rf"p\.csv{says}"):
        read(tmp_path, text)


def test_a_workbooks_numbers_and_dates_become_text(tmp_path, caplog):
    def formats(book):
        book.active["A2"].number_format, book.active["B3"].number_format = "000", "0%"

    day = datetime.datetime(2024, 3, 5)
    rows = [["id", "text", "seed", "day"], [7, 0.1 + 0.2, 3.0, day], [8.0, 0.5, None, None, True]]
    assert facts(read_prompts(workbook(tmp_path, rows, change=formats))) == [
        ("007", "0.3", 3, None, {"day": "2024-03-05"}),
        ("8", "0.5", None, None, {"column_5": "TRUE"}),
    ]
    assert "p.xlsx:3: a date or a number is read as '0.5'" in caplog.text
    assert "p.xlsx:2" not in caplog.text


def test_a_formula_gives_its_saved_value_or_is_refused(tmp_path):
    path = workbook(tmp_path, [["text", "voice"], ['="a"&"b"', '=""']])
    with pytest.raises(ConfigError, match=r":2: a formula was saved without its value"):
        read_prompts(path)
    with zipfile.ZipFile(path) as old:
        parts = {name: old.read(name).decode() for name in old.namelist()}
    with zipfile.ZipFile(path, "w") as new:
        for name, text in parts.items():
            text = re.sub(r"><f>", ' t="str"><f>', text)
            new.writestr(name, re.sub(r"<v ?/>|<v></v>", "<v>ab</v>", text, count=1))
    assert [(p.content, p.voice) for p in read_prompts(path)] == [("ab", None)]


def test_of_several_sheets_of_prompts_only_one_may_be_visible(tmp_path):
    sheets = [["text"], ["a"]], [["text"], ["b"]]
    with pytest.raises(ConfigError, match="'Sheet', 'Sheet1' all hold prompts"):
        read_prompts(workbook(tmp_path, *sheets))
    path = workbook(
        tmp_path, *sheets, change=lambda b: setattr(b["Sheet1"], "sheet_state", "hidden")
    )
    assert [prompt.content for prompt in read_prompts(path)] == ["a"]


@pytest.mark.parametrize(
    ("limit", "says"),
    [
        ("batch.workbook.MAX_CELLS", "limit of 9 cells"),
        ("batch.documents.archive.MAX_ENTRIES", "limit is 2"),
    ],
)
def test_a_workbook_is_bounded(tmp_path, monkeypatch, limit, says):
    monkeypatch.setattr(f"omni_serve.{limit}", 9 if "CELLS" in limit else 2)
    with pytest.raises(ConfigError, match=says):
        read_prompts(workbook(tmp_path, ROWS))


def test_a_zip_that_is_no_workbook_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "p.xlsx", "w") as archive:
        archive.writestr("a", "b")
    with pytest.raises(ConfigError, match="cannot be read as a workbook"):
        read_prompts(tmp_path / "p.xlsx")
