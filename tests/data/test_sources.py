"""Several files, tables in memory, workbooks and Arrow's formats give the rows that they hold."""

import datetime
import json
import os
import resource
import zipfile
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from grpo_lightning.data import Addition, HubDataset
from grpo_lightning.data.prompt_format import PromptFormat
from grpo_lightning.data.sources import open_source
from tests.data.reading import read

ROWS = [{"prompt": "1", "answer": "007"}, {"prompt": "2", "answer": "NA"}]
CHAT = [{"role": "user", "content": "a"}]


def prompts(source):
    return [row["prompt"] for row in read(source)]


def write(name, *texts):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"prompt": list(texts)}), path)
    else:
        path.write_text("\n".join(["prompt", *texts] if path.suffix == ".csv" else map(json.dumps, texts)))
    return name


def workbook(*rows, formats=(), **other_sheets):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell, number_format in dict(formats).items():
        book.active[cell].number_format = number_format
    for title, more in other_sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in more:
            sheet.append(row)
    book.save("book.xlsx")
    return "book.xlsx"


def test_a_list_of_sources_is_their_rows_in_order():
    write("folder/train.parquet", "f")
    datasets.Dataset.from_dict({"prompt": ["s"]}).save_to_disk("saved")
    sources = [write("b.csv", "b1", "b2"), Path(write("my a.jsonl", "a")), "my a.jsonl", "*.csv", "folder", "saved"]
    sources += [HubDataset("folder"), datasets.Dataset.from_list(ROWS), pd.DataFrame(ROWS)]
    assert prompts(sources) == ["b1", "b2", "a", "a", "b1", "b2", "f", "s", "f", "1", "2", "1", "2"]
    assert prompts(["saved", "folder"]) == ["s", "f"]
    assert len(open_source([Addition("val"), "b.csv"], "train", PromptFormat(), None)) == 26


def test_each_row_knows_its_own_file():
    sources = [write("a.csv", "a"), write("b.parquet", "b"), workbook(["prompt"], [], ["c"]), pd.DataFrame(ROWS)]
    rows = open_source(sources, "val", PromptFormat(), None)
    assert [rows.place(index) for index in range(4)] == [
        "a.csv, line 2",
        "b.parquet, row 0 (counting from 0)",
        "book.xlsx, row 3",
        "`val[3]`, row 0 (counting from 0)",
    ]


@pytest.mark.parametrize(
    "texts", [["1/2", "x/y"], ["Explain a.csv", "2 + 2"], ["km/h", "*"], ["~", "x" * 5000, "a\0b"], ["[1]*2?"]]
)
def test_prompts_stay_prompts(texts):
    write("a.csv", "a")
    assert open_source(texts, "train", PromptFormat(), None) == texts


@pytest.mark.parametrize(
    ("sources", "error", "message"),
    [
        (["a.csv", "b.csv"], FileNotFoundError, "names the file b.csv"),
        (["b.csv", "c.csv"], FileNotFoundError, "names the file b.csv"),
        (["data/my b.csv"], FileNotFoundError, "names the file data/my b.csv"),
        (["a.csv", "my b.csv"], FileNotFoundError, "there is no 'my b.csv'"),
        (["./one", "./two"], FileNotFoundError, "names the file one"),
        (["a.csv", "2 + 2 ="], ValueError, r"lists a.csv beside '2 \+ 2 ='"),
        ([{"prompt": "1"}, Path("a.csv")], ValueError, "lists a.csv beside"),
        (["a.csv", "*.jsonl"], FileNotFoundError, r"glob \*.jsonl, which matches nothing"),
        (["a.csv", "empty.csv"], ValueError, "empty.csv has no prompts"),
    ],
)
def test_names_are_never_trained_on(sources, error, message):
    write("a.csv", "a"), write("empty.csv"), Path("data").mkdir()
    with pytest.raises(error, match=message):
        read(sources)


def test_what_may_be_either_is_pointed_out():
    with pytest.warns(UserWarning, match="read as prompts, because there is no file called 'my a.csv'"):
        assert prompts(["my a.csv", "my b.csv"]) == ["my a.csv", "my b.csv"]


def test_a_stream_cannot_be_one_of_a_list():
    with pytest.raises(TypeError, match=r"`train\[1\]` is a stream"):
        read([write("a.csv", "a"), datasets.Dataset.from_list(ROWS).to_iterable_dataset()])


def test_globs_are_sorted():
    for name in ("data/c.jsonl", "data/b/x.jsonl", "data/a.jsonl", "data/.hidden.jsonl"):
        write(name, Path(name).stem)
    assert prompts("data/*.jsonl") == prompts(Path("data/?.jsonl").resolve()) == ["a", "c"]
    assert prompts("data/**/*.jsonl") == prompts("data/**") == ["a", "x", "c"]


def test_a_glob_may_match_more_files_than_can_be_open():
    limits, spare = resource.getrlimit(resource.RLIMIT_NOFILE), len(list(Path("/dev/fd").iterdir())) + 30
    for number in range(spare):
        write(f"data/{number}.jsonl", "a"), write(f"data/{number}.parquet", "a")
    resource.setrlimit(resource.RLIMIT_NOFILE, (spare, limits[1]))
    try:
        assert len(open_source("data/*", "train", PromptFormat(), None)) == 2 * spare
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_a_files_name_is_no_pattern(suffix):
    write(f"train1{suffix}", "w2")
    assert prompts(write(f"train[1]{suffix}", "w1")) == prompts([f"train[1]{suffix}"]) == ["w1"]


def test_a_folders_name_is_no_pattern():
    write("data1/train.parquet", "w2"), write("data[1]/train.parquet", "w1")
    with pytest.raises(ValueError, match=r"data\[1\] has brackets in its name.* list its files"):
        read("data[1]")
    assert prompts(["data[1]/train.parquet"]) == ["w1"]


@pytest.mark.parametrize("source", ["data/train.parquet", "data"])
def test_replaced_parquet_is_read_anew_and_leaves_a_run_alone(source):
    opened = []
    for text in "ab":
        os.utime(write("data/train.parquet", text), (1, 1))
        opened.append(open_source(source, "train", PromptFormat(), None))
    assert [rows[0]["prompt"] for rows in opened] == ["a", "b"]


@pytest.mark.parametrize("name", ["rows.arrow", "rows.feather"])
@pytest.mark.parametrize("form", [pa.ipc.new_file, pa.ipc.new_stream])
def test_both_forms_of_arrow(name, form):
    table = pa.Table.from_pylist(ROWS)
    with form(name, table.schema) as writer:
        writer.write_table(table, max_chunksize=1)
    assert read(name) == ROWS


def test_a_data_frame_and_what_pandas_saves_give_plain_values():
    frame = pd.DataFrame(
        {
            "prompt": [np.array(CHAT), CHAT],
            "number": [1.5, np.nan],
            "count": pd.array([None, 2], dtype="Int64"),
            "kind": pd.Categorical(["x", None]),
            "tests": [{"in": np.array([1, 2])}, {"in": np.array([3])}],
            "day": pd.to_datetime(["2024-01-02", None]),
        }
    )
    rows = [
        {"number": 1.5, "count": None, "kind": "x", "tests": {"in": [1, 2]}, "day": datetime.datetime(2024, 1, 2)},
        {"number": None, "count": 2, "kind": None, "tests": {"in": [3]}, "day": None},
    ]
    rows = [{"prompt": CHAT} | row for row in rows]
    frame.to_feather("rows.feather"), frame.to_parquet("rows.parquet")
    assert repr(read(frame.set_axis([7, 7]))) == repr(rows)
    assert read("rows.feather") == read("rows.parquet") == rows


def test_a_data_frames_index_and_titles():
    assert read(pd.DataFrame(ROWS).set_index("prompt")) == ROWS
    assert read(pd.DataFrame(ROWS).iloc[::-1]) == ROWS[::-1]
    with pytest.raises(ValueError, match="two columns called `prompt`"):
        read(pd.DataFrame([["a", "b"]], columns=["prompt", "prompt"]))


def test_a_torch_dataset():
    class Sums(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return {"prompt": str(index), "answer": torch.tensor([index])}

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from ROWS

    assert repr(read(torch.utils.data.Subset(Sums(), [1]))) == "[{'prompt': '1', 'answer': [1]}]"
    assert prompts(Sums()) == ["0", "1"]
    with pytest.raises(TypeError, match=r"from_generator\(dataset.__iter__\)"):
        read(Endless())
    assert list(datasets.IterableDataset.from_generator(Endless().__iter__)) == ROWS


def test_titles_are_named_alike_in_every_format():
    titled = [{"Prompt": "1", "Final Answer": "2"}]
    frame = pd.DataFrame(titled)
    frame.to_csv("a.csv", index=False), frame.to_excel("a.xlsx", index=False), frame.to_parquet("a.parquet")
    frame.to_feather("a.feather"), frame.to_json("a.json", orient="records")
    Path("wrapped.json").write_text(json.dumps({"data": titled}))
    for source in (titled, frame, "a.csv", "a.xlsx", "a.parquet", "a.feather", "a.json", "wrapped.json"):
        assert read(source) == [{"prompt": "1", "final_answer": "2"}]


def test_keys_that_give_a_prompt_as_they_are_keep_their_names():
    rows = [{"prompt": "1", "testCases": "2"}]
    pd.DataFrame(rows).to_parquet("a.parquet")
    assert read("a.parquet") == read(pd.DataFrame(rows)) == rows


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (4.0, "General", "4"),
        (0.1 + 0.2, "General", "0.3"),
        (1e-05, "General", "0.00001"),
        ("007", "General", "007"),
        (7, "000", "007"),
        (-0.125, "0.00", "-0.13"),
        (0.25, "0%", "25%"),
        (1234, "#,##0", "1,234"),
        (1.5, '"$"#,##0.00', "1.5"),
        (True, "General", "TRUE"),
        (None, "General", ""),
        ("a_x000D_\nb", "General", "a\nb"),
        (datetime.date(2024, 1, 2), "d-mmm", "2024-01-02"),
    ],
)
def test_a_workbooks_cells_are_the_text_that_it_shows(value, number_format, text):
    name = workbook(["prompt", "answer"], ["a", value], formats={"B2": number_format, "D9": "0"})
    assert read(name) == [{"prompt": "a", "answer": text}]


def test_the_sheet_and_the_header_are_found_by_the_prompts_column():
    name = workbook(["Notes"], hidden=[["prompt"], ["old"]], sums=[["Prompt"], [], [None, "Prompt", "A\nB"], [0, 1, 2]])
    with pytest.warns(UserWarning, match="header on row 3"):
        assert read(name) == [{"column_1": "0", "prompt": "1", "a_b": "2"}]
    with pytest.raises(ValueError, match="several sheets: 'Sheet', 'more'"):
        read(workbook(["prompt"], ["a"], more=[["prompt"], ["b"]]))


def test_a_formula_is_its_stored_value():
    with zipfile.ZipFile(workbook(["prompt", "a", "b"], ["x", "=1+1", '=""'])) as old:
        parts = {
            name: old.read(name).replace(b"<v></v>", b"<v />").replace(b"<v/>", b"<v />") for name in old.namelist()
        }
    with zipfile.ZipFile("book.xlsx", "w") as new:
        for name, part in parts.items():
            new.writestr(name, part.replace(b"1</f><v />", b"1</f><v>2</v>").replace(b'r="C2"', b'r="C2" t="str"'))
    assert read("book.xlsx") == [{"prompt": "x", "a": "2", "b": ""}]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["prompt", "answer"], ["a", "#DIV/0!"]], "row 2, has the error #DIV/0! in B2"),
        ([["prompt", "answer"], ["a", "=1+1"]], "row 2, has a formula with no stored value in B2"),
        ([["prompt"], ["a", "a note"]], "row 2, has 2 cells, and the header has 1"),
        ([["prompt", "Prompt"], ["a", "b"]], "row 1, has two columns called `prompt`"),
        ([["question"], ["a"]], "row 1, has no `prompt` column"),
    ],
)
def test_a_broken_workbook_is_named_with_its_row(rows, message):
    with pytest.raises(ValueError, match=f"book.xlsx,? {message}"):
        read(workbook(*rows))
