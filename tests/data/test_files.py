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


def test_another_script_is_not_taken_for_western():
    content = "prompt\nШляпы\n".encode("cp1251")
    with pytest.raises(ValueError, match=r"line 2, is not UTF-8 text.* `encoding`"):
        read_file("rows.csv", content)
    assert read_file("rows.csv", content, encoding="cp1251") == [{"prompt": "Шляпы"}]


def test_an_encoding_leaves_unicode_files_alone():
    assert read_file("rows.csv", table(), encoding="cp1251") == ROWS


@pytest.mark.parametrize("text", ['"prompt", "answer"\n"2+5", "007"\n', "Prompt\nprompt;answer\n2+5;007\n"])
def test_spaces_after_commas_and_a_title_that_looks_like_a_header(text):
    assert read_file("rows.csv", text) == [{"prompt": "2+5", "answer": "007"}]


def test_stray_quotes_that_join_two_rows_are_pointed_out():
    with pytest.warns(UserWarning, match="line 2, has a quoted cell with tabs and lines"):
        read_file("rows.tsv", 'prompt\tanswer\n"To be\t1\nIt is 5"\t2\n')


def test_a_folder_of_tables_is_refused_because_its_cells_would_change():
    Path("sums/data").mkdir(parents=True)
    Path("sums/data/train.csv").write_text(table())
    with pytest.raises(ValueError, match="Name one file"):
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
        ("a.csv", "question,answer\n1,2\n", "has no header .* 'question,answer.* `prompt_column`"),
        ("a.csv", 'prompt,answer\n"1\n1",2\n3, or 4,5\n', "line 4, has 3 cells, and the header has 2"),
        ("a.csv", "prompt,answer\n1\n", "line 2, has 1 cells"),
        ("a.csv", 'prompt,answer\n1,2\n"3,4\n5,6\n', "line 3, has a misplaced double quote"),
        ("a.csv", "prompt,Prompt \n1,2\n", "line 1, has two columns called `prompt`"),
        ("a.csv", "prompt,answer\n1,2\n\ufeffprompt,answer\n", "line 3, repeats the header"),
        ("a.csv", "prompt,answer\n,2\n", "line 2, has the prompt ''"),
        ("a.parquet", "prompt\n1\n", "cannot be read as parquet"),
        ("a.csv.gz", gzip.compress(b"prompt\n1\n", mtime=0)[:-5], "is not a whole gzip file"),
        ("a.xlsx", "", "is a spreadsheet"),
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
