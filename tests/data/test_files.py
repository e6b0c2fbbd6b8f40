"""Files as people save them give the prompts of clean ones, and broken ones are named with their line."""

import csv
import gzip
import io
import json
import random
from pathlib import Path

import datasets
import pytest

from grpo_lightning.data import json_rows
from grpo_lightning.data.text_files import LARGEST_ROW
from tests.data.reading import read

ROWS = [
    {"prompt": 'Café, "crème"; 2 €\n=1+1', "final_answer": "007"},
    {"prompt": " [2]", "final_answer": "NA"},
    {"prompt": "3", "final_answer": ""},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, titles=("prompt", "final_answer"), delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([titles, *(row.values() for row in rows)])
    return text.getvalue()


def read_file(name, content, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read(name, **options)


CLEAN = {
    "rows.jsonl": LINES,
    "lines.json": LINES,
    "array.jsonl": json.dumps(ROWS, ensure_ascii=False),
    "array.json": json.dumps(ROWS, ensure_ascii=False, indent=2),
    "rows.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "rows.tsv": table(delimiter="\t"),
    "titles.CSV": table(titles=(" Prompt", "Final Answer ")),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_formats_encodings_and_line_ends(name, encoding):
    for line_end in ("\n", "\r\n", "\r"):
        assert read_file(name, CLEAN[name].replace("\n", line_end).encode(encoding)) == ROWS
    assert read_file(f"{name}.gz", gzip.compress(f"\n{CLEAN[name]}\n \n".encode(encoding))) == ROWS


def test_what_is_assumed_or_passed_over_is_said():
    with pytest.warns(UserWarning, match="line 2, is not UTF-8, so the file is read as Windows-1252"):
        read_file("rows.csv", table().encode("cp1252"))
    with pytest.warns(UserWarning, match="header on line 4"):
        assert read_file("rows.csv", "sep=;\nMy prompts;\n;\n" + table(delimiter=";") + ";\n") == ROWS


def test_another_script_is_not_taken_for_western_without_a_word():
    content = "prompt\nШляпы\n".encode("cp1251")
    with pytest.warns(UserWarning, match=r"rows.csv, line 2, is not UTF-8.* Windows-1252.* `encoding=`"):
        read_file("rows.csv", content)
    assert read_file("rows.csv", content, encoding="cp1251") == [{"prompt": "Шляпы"}]


@pytest.mark.parametrize(
    ("text", "encoding"), [("日本語、の質問", "shift_jis"), ("Ã©\né", "latin-1"), ("é", "latin-1"), ("¿é?", "cp437")]
)
def test_an_encoding_is_followed(text, encoding):
    rows = read_file("rows.csv", f"prompt\n{text}".encode(encoding), encoding=encoding)
    assert [row["prompt"] for row in rows] == text.split("\n")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
@pytest.mark.parametrize("before", [0, 500_000, 2**20 - 12, 2**21 - 12, 3_000_000])
@pytest.mark.parametrize("end", ["", "\n"])
def test_one_accent_at_the_very_end(encoding, before, end):
    text = "prompt\n" + ("x" * 9999 + "\n") * (before // 10_000) + "x" * (before % 10_000) + " café" + end
    assert read_file("rows.csv", text.encode(encoding))[-1]["prompt"].endswith(" café")


@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        ("a.csv", 'prompt\na;b\n"c, d"\n e|f\n', [{"prompt": "a;b"}, {"prompt": "c, d"}, {"prompt": " e|f"}]),
        ("a.tsv", "prompt\na, b\n", [{"prompt": "a, b"}]),
        ("a.tsv", "\tprompt\n0\ta\n", [{"column_1": "0", "prompt": "a"}]),
        ("a.csv", "prompt;Price, net\n'a';1,5\n", [{"prompt": "'a'", "price,_net": "1,5"}]),
        ("a.csv", 'prompt,"Answer\n(number)",level\na,1,2\n', [{"prompt": "a", "answer_(number)": "1", "level": "2"}]),
        ("a.csv", 'Title\n"Answer\n(a, b)",prompt\n1,a\n', [{"prompt": "a", "answer_(a,_b)": "1"}]),
    ],
)
def test_the_header_alone_decides_the_delimiter(name, text, rows):
    assert read_file(name, text) == rows


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("largest_row", [300, LARGEST_ROW])
def test_an_object_of_any_size_that_wraps_the_rows(indent, largest_row, monkeypatch):
    monkeypatch.setattr(json_rows, "LARGEST_ROW", largest_row)
    chat = [{"role": "user", "content": "a"}]
    for wrapper, rows in [
        ({"data": ROWS * 30}, ROWS * 30),
        ({"tags": ["a"], "authors": [{"name": "b"}], "examples": ROWS * 30, "version": 2}, ROWS * 30),
        ({"prompts": ["a", "b"] * 99}, [{"prompt": "a"}, {"prompt": "b"}] * 99),
        ({"chats": [chat] * 30}, [{"prompt": chat}] * 30),
    ]:
        assert read_file("rows.json", json.dumps(wrapper, indent=indent)) == rows


def test_a_single_row_with_a_list_stays_that_row():
    assert read_file("a.json", json.dumps({"prompt": "a", "data": ROWS})) == [{"prompt": "a", "data": ROWS}]


def test_latex_with_one_backslash_is_read_as_json_says_and_pointed_out_once():
    with pytest.warns(UserWarning, match=r"a.jsonl, line 2, has \\boxed with one backslash") as caught:
        rows = read_file("a.jsonl", "\n".join([r'"\\frac\nthe\tend"', r'"\boxed{}"', r'"\times"']))
    assert [row["prompt"] for row in rows] == ["\\frac\nthe\tend", "\boxed{}", "\times"]
    assert sum("backslash" in str(warning.message) for warning in caught) == 1


def test_an_encoding_leaves_unicode_files_alone():
    assert read_file("rows.csv", table(), encoding="cp1251") == ROWS


@pytest.mark.parametrize("text", ['"prompt", "answer"\n"2+5", "007"\n', "Prompt\nprompt;answer\n2+5;007\n"])
def test_spaces_after_commas_and_a_title_that_looks_like_a_header(text):
    assert read_file("rows.csv", text) == [{"prompt": "2+5", "answer": "007"}]


def test_stray_quotes_that_join_two_rows_are_pointed_out():
    with pytest.warns(UserWarning, match="line 2, has a quoted cell with tabs and line breaks"):
        read_file("rows.tsv", 'prompt\tanswer\n"To be\t1\nIt is 5"\t2\n')


def test_a_folder_of_tables_is_refused_because_its_cells_would_change():
    Path("sums/data").mkdir(parents=True)
    Path("sums/data/train.csv").write_text(table())
    with pytest.raises(ValueError, match=r"Name one file, or several with a glob such as 'sums/data/\*\.csv'"):
        read("sums")


def test_an_index_column_and_empty_ones():
    assert read_file("rows.csv", ",prompt,,\n0,a,,\n") == [{"column_1": "0", "prompt": "a"}]


def test_a_bare_chat_a_line():
    chats = [[{"role": "user", "content": text}] for text in "ab"]
    assert read_file("rows.jsonl", "\n".join(map(json.dumps, chats))) == [{"prompt": chat} for chat in chats]


def test_parquet_and_saved_folders():
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet("rows.parquet")
    dataset.save_to_disk("one")
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk("both")
    assert read("rows.parquet") == read("one") == read("both") == ROWS


@pytest.mark.parametrize("seed", range(10))
def test_any_text_comes_back_as_it_was_typed(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(json_rows, "LARGEST_ROW", 300)  # So that rows straddle the reads.

    def text():
        return "x" + "".join(draw.choices("a0 ,;\t\n\"'\\[]{}é\u2028🙂", k=draw.randint(0, 12)))

    rows = [{"prompt": text(), "final_answer": text()} for _ in range(40)]
    assert read_file("rows.csv", table(rows, delimiter=draw.choice(",;\t"))) == rows
    assert read_file("rows.json", json.dumps(rows, indent=draw.choice([None, 1]))) == rows
    assert read_file("rows.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "1"}\n\n{"prompt": "2"', "line 3, is not valid JSON"),
        ("a.jsonl", '{"prompt": "1", "prompt": "2"}', "line 1, .*'prompt' appears twice"),
        ("a.jsonl", b'{"prompt": "\xc3\xa9"}\n{"prompt": "\xe9"}', "line 2, is not UTF-8"),
        ("a.jsonl", '{"prompt": "1"}\n{"text": "2"}', "line 2, has no `prompt` column"),
        ("a.jsonl", '{"prompt": ""}', "line 1, has the prompt ''"),
        ("a.jsonl", '{"prompt": 7}', "line 1, has the prompt 7"),
        ("a.jsonl", '{"prompt": [{"content": "no role"}]}', "line 1, has the prompt"),
        ("a.jsonl", '{"prompt": "1"}\n{"prompt": [{"role": "user", "content": "2"}]}', "line 2, mixes chat and plain"),
        ("a.jsonl", "\n", "has no prompts"),
        ("a.json", '[\n{"prompt": "1"},\n{"prompt": "2"}', "line 3, .* ends inside its array"),
        ("a.json", '[\n{"prompt": "1"}\n{"prompt": "2"}]', "line 3, .* ',' is missing"),
        ("a.csv", "question,answer\n1,2\n", "line 1, has no `prompt` column.* `question`, `answer`.* `prompt_column`"),
        ("a.csv", 'prompt,answer\n"1\n1",2\n3, or 4,5\n', "line 4, has 3 cells, and the header has 2"),
        ("a.csv", "prompt,answer\n1\n", "line 2, has 1 cells"),
        ("a.csv", 'prompt,answer\n1,2\n"3,4\n5,6\n', "line 3, has a misplaced double quote"),
        ("a.csv", "prompt,Prompt \n1,2\n", "line 1, has two columns called `prompt`"),
        ("a.csv", "prompt,answer\n1,2\n\ufeffprompt,answer\n", "line 3, repeats the header"),
        ("a.csv", "prompt,answer\n,2\n", "line 2, has the prompt ''"),
        ("a.parquet", "prompt\n1\n", "cannot be read as parquet"),
        ("a.csv.gz", gzip.compress(b"prompt\n1\n", mtime=0)[:-5], "is not a complete gzip file"),
        ("a.ods", "", "is a spreadsheet"),
        ("a.xlsx", "", "cannot be read as a workbook"),
        ("a.feather", "prompt\n1\n", "cannot be read as feather"),
        ("a.csv", 'prompt,"An\nswer"\n1,2\n3\n', "line 4, has 1 cells"),
        ("a.json", '{"data": [\n{"prompt": "1"},\n{"text": "2"}]}', "line 3, has no `prompt` column"),
        ("a.json", '{"train": [{"prompt": "1"}], "test": [{"prompt": "2"}]}', "has two lists of rows"),
        ("a.json", '{"question": "1", "choices": ["a", "b"]}', "line 1, has no `prompt` column"),
    ],
)
def test_a_broken_file_is_named_with_its_line(name, content, message):
    with pytest.raises(ValueError, match=f"{name},? {message}"):
        read_file(name, content)


@pytest.mark.parametrize(
    ("name", "start", "piece"),
    [("a.jsonl", '"1"\n"', "x"), ("a.csv", "prompt\n", "x"), ("a.csv", 'prompt\n"', "xxxx\n")],
)
def test_a_huge_row_is_refused(name, start, piece):
    with pytest.raises(ValueError, match="line 2, starts a row of more than 4,000,000 characters"):
        read_file(name, start + piece * 3 * LARGEST_ROW)
