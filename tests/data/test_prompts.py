import json
import pickle
import random
from pathlib import Path

import datasets
import pandas
import pytest
import torch

from grpo_lightning import PromptDataModule
from grpo_lightning.checkpoint_io import schema
from grpo_lightning.data import Addition, HubDataset, lengths
from grpo_lightning.data.held_out import BY_STRETCHES, is_held_out
from tests import tiny
from tests.data.reading import admitted, held_out, read
from tests.runs import fit, grpo, prompts

ROWS = [{"prompt": "é+1", "answer": "007"}, {"prompt": "2", "answer": "NA"}]
ANSWER = {"role": "assistant", "content": "3"}


@pytest.mark.parametrize("rows", [ROWS, [{"prompt": tiny.chat("1"), "answer": 2}]], ids=["plain", "chat"])
def test_every_source_gives_the_same_rows(rows):
    dataset = datasets.Dataset.from_list(rows)
    for source in (rows, dataset, dataset.with_format("torch")):
        assert read(source) == rows


def test_bare_prompts_and_missing_columns():
    assert read(["1", {"prompt": "2", "a": 3}]) == [{"prompt": "1", "a": None}, {"prompt": "2", "a": 3}]


def test_a_hub_data_set_by_role_configuration_and_split():
    Path("sums").mkdir()
    for name in ("train", "test"):
        datasets.Dataset.from_dict({"prompt": [f"{name} 1", f"{name} 2"]}).to_parquet(f"sums/{name}.parquet")
    files = "[{split: train, path: train.parquet}, {split: test, path: test.parquet}]"
    configs = (
        f"- {{config_name: main, default: true, data_files: {files}}}\n- {{config_name: b, data_files: test.parquet}}"
    )
    Path("sums/README.md").write_text(f"---\nconfigs:\n{configs}\n---\n")

    assert read("sums")[0] == {"prompt": "train 1"}
    assert held_out(admitted("sums", "sums")) == [("", "test 1"), ("", "test 2")]
    assert read(HubDataset("sums", "b", "train[1:]")) == [{"prompt": "test 2"}]
    assert admitted(HubDataset("sums", streaming=True), shuffle=False).train_prompts[2] == {"prompt": "train 1"}
    with pytest.raises(ValueError, match="no validation or test split"):
        admitted("sums", HubDataset("sums", "b"))
    with pytest.raises(ValueError, match="loading it as a data set failed"):
        read(HubDataset("sums", "typo"))


def test_sources_that_are_not_read():
    with pytest.raises(FileNotFoundError, match=r"absent\.jsonl"):
        read("absent.jsonl")
    with pytest.raises(TypeError, match="Pass one of them: 'train'"):
        read(datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)))


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"q": "1"}, {"prompt_column": "q"}, "1"),
        ({"q": "1"}, {"prompt_column": "q", "chat": True}, tiny.chat("1")),
        ({"prompt": "1"}, {"system_prompt": "a"}, [{"role": "system", "content": "a"}, *tiny.chat("1")]),
        ({"q": "{a}", "a": 0}, {"prompt_template": r'{q}+{a} \boxed{} {"k": 1} {{a}}'}, r'{a}+0 \boxed{} {"k": 1} {a}'),
        ({"messages": [*tiny.chat("1"), ANSWER] * 2}, {}, [*tiny.chat("1"), ANSWER, *tiny.chat("1")]),
        ({"chat": json.dumps([*tiny.chat("1"), ANSWER])}, {"prompt_column": "chat"}, tiny.chat("1")),
        ({"prompt": "[1, 2]"}, {}, "[1, 2]"),
        ({"prompt": "[]"}, {}, "[]"),
        ({"messages": '[{"role": "user", "content": "1"}]'}, {}, tiny.chat("1")),
    ],
)
def test_a_row_becomes_a_prompt(row, options, expected):
    assert read([row], **options)[0]["prompt"] == expected


def test_a_trimmed_answer_goes_to_the_rewards_unless_the_row_has_one():
    messages = [*tiny.chat("1"), ANSWER]
    assert [row["answer"] for row in read([{"messages": messages}, {"messages": messages, "answer": 4}])] == ["3", 4]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"q": "1"}, {"prompt_template": r"{q} \boxed{x}"}, r"row 0 .* has no `x` .* write \{\{x\}\}"),
        ({"q": "1"}, {"prompt_template": "no field"}, "names no column"),
        ({"q": "1"}, {"prompt_template": "{q}", "prompt_column": "q"}, "not both"),
        ({"prompt": [{"role": "system", "content": "a"}]}, {"system_prompt": "b"}, "system message already"),
        ({"messages": [ANSWER]}, {}, "has the prompt"),
        ("1", {"val_fraction": 0.5}, "leaves none"),
        ("1", {"val_fraction": 0.5, "val": ["2"]}, "not both"),
        ("12", {"max_prompt_length": 2, "long_prompts": "drop"}, "Every prompt .* is too long"),
    ],
)
def test_what_gives_no_prompt(row, options, message):
    with pytest.raises(ValueError, match=message):
        read([row], **options)


def test_a_held_out_fraction_is_always_the_same_and_never_trained_on():
    texts = list(map(str, range(50)))
    data = admitted(texts, val_fraction=0.2)
    held = [text for _, text in held_out(data)]
    assert len(held) == 10
    assert sorted(held + [row["prompt"] for row in data.train_prompts]) == sorted(texts)
    assert held_out(admitted(texts, val_fraction=0.2)) == held_out(data)


def test_appending_rows_moves_none_into_or_out_of_the_held_out_set():
    chance = random.Random(0)
    for _ in range(300):
        size, fraction = chance.randint(20, 500), chance.uniform(0.001, 0.9)
        before, after = (is_held_out([rows], fraction, BY_STRETCHES) for rows in (size, size + chance.randint(1, 50)))
        assert before.tolist() == after[:size].tolist()
        assert abs(before.sum() - fraction * size) <= 1


def test_a_run_that_began_with_format_1_keeps_its_split():
    def continued(path):
        data = prompts(list(map(str, range(10))), val_fraction=0.3)
        fit(grpo(), data, ckpt_path=path).save_checkpoint("again.ckpt")
        return [text for _, text in held_out(data)]

    assert continued(None) != (of_format_1 := ["2", "7", "9"])
    checkpoint = torch.load("again.ckpt")
    del checkpoint[schema.KEY]["held_out_rule"], checkpoint[schema.KEY]["data_fingerprint"]
    checkpoint[schema.KEY]["format_version"] = 1
    torch.save(checkpoint, "old.ckpt")
    assert continued("old.ckpt") == continued("again.ckpt") == of_format_1


@pytest.mark.parametrize("most_measured", [0, 100])
@pytest.mark.parametrize("chat", [False, True])
def test_long_prompts_are_all_found_whether_or_not_all_are_tokenized(most_measured, chat, monkeypatch):
    monkeypatch.setattr(lengths, "MOST_PROMPTS_ALL_MEASURED", most_measured)
    texts, options = ["1" * size for size in range(1, 31)], {"chat": chat, "max_prompt_length": 24 if chat else 21}
    with pytest.raises(ValueError, match=r"row 20 .* too long.* 10 of 30 prompts"):
        read(texts, **options)
    with pytest.warns(UserWarning, match="10 of 30 prompts are dropped"):
        data = admitted(texts, long_prompts="drop", **options)
    assert (len(data.train_prompts), data.longest) == (20, options["max_prompt_length"])


def test_truncation_and_template_options_reach_the_model():
    tokenizer = tiny.tokenizer(chat_template="{{ messages[0].content }}{{ ending }}")
    data = prompts(
        ["12345"], chat=True, chat_template_kwargs={"ending": "+a"}, max_prompt_length=4, long_prompts="truncate"
    )
    module = grpo(tokenizer=tokenizer)
    with pytest.warns(UserWarning, match="1 of 1 prompts lose their start"):
        fit(module, data, max_steps=1)
    assert tokenizer.decode(module._queue.current.samples[0].prompt_ids) == "45+a"


def test_a_run_is_safe_from_edits_to_its_file_and_can_be_spawned():
    Path("rows.jsonl").write_text('"1"')
    data = admitted("rows.jsonl")
    Path("rows.jsonl").write_text('"22"')
    assert list(data.train_prompts) == [{"prompt": "1"}]
    assert isinstance(pickle.loads(pickle.dumps(data)), PromptDataModule)


def test_the_built_in_task_holds_its_validation_sums_out():
    def pairs(split):
        words = [
            (row["prompt"][0]["content"].replace("?", "").split(), row["answer"]) for row in Addition(split).rows()
        ]
        assert all(int(word[2]) + int(word[4]) == answer for word, answer in words)
        return [frozenset((word[2], word[4])) for word, _ in words]

    assert (len(pairs("train")), len(pairs("val"))) == (128, 24)
    assert not set(pairs("train")) & set(pairs("val"))


@pytest.mark.parametrize("library", ["pandas", "datasets"])
@pytest.mark.parametrize("in_parts", [False, True])
def test_chats_that_were_written_to_csv(library, in_parts):
    texts = ["Be 'brief'", 'It\'s "}\n {" array(1, dtype=object)\\ é']
    contents = [[{"text": text, "type": "text"}] * 2 for text in texts] if in_parts else texts
    chat = [{"content": content, "role": role} for content, role in zip(contents, ["system", "user"], strict=True)]
    table = datasets.Dataset.from_list if library == "datasets" else pandas.DataFrame
    table([{"prompt": chat}]).to_csv("chats.csv", index=False)
    assert read("chats.csv", chat=True) == [{"prompt": chat}]


def test_a_chat_that_was_cut_short_is_no_plain_prompt():
    with pytest.raises(ValueError, match="looks like a chat"):
        read(["[{'role': 'user', 'content': 'Half of ...]"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{Question} {Answer Choices}", "1 a b"),
        ("{Question}_{Answer Choices} x_{a b}", "1_a b x_{a b}"),
        ("{ question }: {Price ($)} {{Answer Choices}}", "1: 2 {Answer Choices}"),
        (
            r"{question} \boxed{Answer Choices} \frac{a b}{c d} {1, 2}",
            r"1 \boxed{Answer Choices} \frac{a b}{c d} {1, 2}",
        ),
        ('{question} {"a": {"b": 1}} {x | x > 0}', '1 {"a": {"b": 1}} {x | x > 0}'),
    ],
)
def test_template_fields_are_written_as_the_titles_are(text, expected):
    row = {"question": 1, "answer_choices": "a b", "price_($)": 2}
    assert read([row], prompt_template=text)[0]["prompt"] == expected


@pytest.mark.parametrize(
    "field",
    ["{Answer Options}", "{q.text}", "{q[0]}", "{q:.2f}", "{sub-topic}", "{Question #}", "{2nd part}", "{{ q }}"],
)
def test_a_field_that_is_not_filled_is_an_error(field):
    with pytest.raises(ValueError, match=r"has no `.*` column for `prompt_template`|is not Jinja"):
        read([{"q": 1}], prompt_template="{q} " + field)


def test_a_row_that_is_appended_to_the_first_of_two_files_moves_no_other():
    def held_out(first_size):
        for name, size in (("a", first_size), ("b", 80)):
            Path(f"{name}.csv").write_text("\n".join(["prompt", *(f"{name}{row}" for row in range(size))]))
        [prompts] = PromptDataModule(["a.csv", "b.csv"], val_fraction=0.1)._sets("val").values()
        return {row["prompt"] for row in prompts} - {"a20"}

    assert len(held_out(20)) == 10
    assert held_out(21) == held_out(20)


@pytest.mark.parametrize("is_mix", [False, True])
def test_the_fingerprint_of_many_rows_notices_a_longer_prompt_anywhere(is_mix, monkeypatch):
    monkeypatch.setattr("grpo_lightning.data.datamodule.MOST_ROWS_FINGERPRINTED", 3)

    def fingerprint(edited=None):
        rows = [f"{number}{'?' * (number == edited)}" for number in range(10)]
        return PromptDataModule({"a": rows[:4], "b": rows[4:]} if is_mix else rows).fingerprint

    assert fingerprint() == fingerprint()
    assert len({fingerprint(), *map(fingerprint, range(10))}) == 11
