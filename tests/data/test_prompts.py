import json
from pathlib import Path

import datasets
import pytest

from grpo_lightning.data import Addition
from grpo_lightning.data.prompts import Prompts
from tests import tiny

ROWS = [{"prompt": "é\u2028+1", "answer": "007"}, {"prompt": "2", "answer": "NA"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(content):
    Path("rows.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(Prompts("rows.jsonl", "train"))


@pytest.mark.parametrize("rows", [ROWS, [{"prompt": tiny.chat("1"), "answer": 2}]], ids=["plain", "chat"])
def test_every_source_gives_the_same_rows(rows):
    dataset = datasets.Dataset.from_list(rows)
    for source in (rows, dataset, dataset.with_format("torch")):
        assert list(Prompts(source, "train")) == rows
    assert read("\n".join(map(json.dumps, rows))) == rows


def test_bare_prompts_and_missing_columns():
    assert list(Prompts(["1", {"prompt": "2", "a": 3}], "train")) == [
        {"prompt": "1", "a": None},
        {"prompt": "2", "a": 3},
    ]


def test_a_hub_id_means_the_split_for_its_role(monkeypatch):
    splits = {name: datasets.Dataset.from_dict({"prompt": [name]}) for name in ("train", "test")}
    monkeypatch.setattr(datasets, "load_dataset", lambda name: {"team/sums": splits}[name])
    assert [Prompts("team/sums", role)[0]["prompt"] for role in ("train", "val")] == ["train", "test"]
    with pytest.raises(ValueError, match="'team/typo', which is no file"):
        Prompts("team/typo", "train")
    del splits["test"]
    with pytest.raises(ValueError, match="no validation or test split"):
        Prompts("team/sums", "val")


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.encode("utf-32"),
        LINES.replace("\n", "\r\n"),
        LINES.replace("\n", "\r"),
        "\n" + LINES.replace("\n", "\n \n"),
        LINES.rstrip(),
    ],
)
def test_files_as_people_save_them(content):
    assert read(content) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "1"}\n\n{"prompt": "2"', "line 3, is not valid JSON"),
        ('{"prompt": "1", "prompt": "2"}', "line 1, .*'prompt' appears twice"),
        (b'{"prompt": "1"}\n{"prompt": "\xe9"}', "line 2, is not UTF-8"),
        ('{"prompt": "1"}\n{"text": "2"}', "line 2, has no `prompt` column"),
        ('{"prompt": ""}', "line 1, has the prompt ''"),
        ('{"prompt": 7}', "line 1, has the prompt 7"),
        ('{"prompt": [{"content": "no role"}]}', "line 1, has the prompt"),
        ('{"prompt": "1"}\n{"prompt": [{"role": "user", "content": "2"}]}', "line 2, mixes chat and plain"),
        ("\n", "has no prompts"),
    ],
)
def test_a_broken_file_is_named_with_its_line(content, message):
    with pytest.raises(ValueError, match=f"rows.jsonl,? {message}"):
        read(content)


def test_sources_that_are_not_read():
    with pytest.raises(FileNotFoundError, match=r"absent\.jsonl"):
        Prompts("absent.jsonl", "train")
    with pytest.raises(TypeError, match="Pass one of them: 'train'"):
        Prompts(datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), "train")


def test_the_built_in_task_holds_its_validation_sums_out():
    def pairs(split):
        words = [
            (row["prompt"][0]["content"].replace("?", "").split(), row["answer"]) for row in Addition(split).rows()
        ]
        assert all(int(word[2]) + int(word[4]) == answer for word, answer in words)
        return [frozenset((word[2], word[4])) for word, _ in words]

    assert (len(pairs("train")), len(pairs("val"))) == (128, 24)
    assert not set(pairs("train")) & set(pairs("val"))
