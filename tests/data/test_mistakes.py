"""An ordinary mistake gets a short message with the cause, the nearest right name and the fix."""

import gzip
import re
import warnings
import zipfile
from pathlib import Path

import datasets
import pandas as pd
import pytest

from tests.data.reading import read

FRAME = pd.DataFrame({"Question": ["1+1", "2+2"], "answer": ["2", "4"]})
WRITERS = {
    ".csv": lambda name: FRAME.to_csv(name, index=False),
    ".jsonl": lambda name: FRAME.to_json(name, orient="records", lines=True),
    ".parquet": FRAME.to_parquet,
    ".feather": FRAME.to_feather,
    ".xlsx": lambda name: FRAME.to_excel(name, index=False),
}
FIVE_LINES = 5 * 80


def saved(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    WRITERS[Path(name).suffix](name)
    return name


def refusal(source, **options):
    """The error's message, which is all that the user sees: no warning comes before it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        with pytest.raises((ValueError, FileNotFoundError, KeyError)) as error:
            read(source, **options)
    assert [str(one.message) for one in caught if one.category is UserWarning] == []
    message = error.value.args[0].replace(str(Path.cwd()), "HERE")
    assert len(message) <= FIVE_LINES
    assert "\n" not in message
    return message


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    ("options", "cause", "fix"),
    [
        ({"prompt_column": "qestion"}, "has no `qestion` column.", "Set `prompt_column`"),
        ({}, "has no `prompt` column.", "Set `prompt_column`"),
        ({"prompt_template": "{answer} {qestion}"}, "has no `qestion` column for `prompt_template`.", "Correct the"),
    ],
)
def test_a_missing_column_is_answered_with_the_nearest(suffix, options, cause, fix):
    message = refusal(saved(f"rows{suffix}"), **options)
    assert message.startswith(f"rows{suffix}, ")
    assert f"{cause} Did you mean `Question`? Its columns are `Question`, `answer`. {fix}" in message


def test_the_header_below_a_title_is_the_line_that_is_blamed():
    Path("rows.csv").write_text("My sums\nQuestion;answer\n1+1;2\n")
    message = refusal("rows.csv", prompt_column="qestion")
    assert message.startswith("rows.csv, line 2, has no `qestion` column. Did you mean `Question`?")


def test_a_table_with_no_header_or_no_rows():
    Path("rows.csv").write_text("1+1,2\n2+2,4\n")
    assert re.search(r"column\. Its columns are `1\+1`, `2`.* If the file has no header, add one", refusal("rows.csv"))
    Path("rows.csv").write_text("\n")
    assert refusal("rows.csv").startswith("rows.csv is empty")


def test_a_long_list_of_columns_is_cut():
    assert "`column_10` and 89 more" in refusal([{f"column_{number}": "a" for number in range(100)}])


def test_an_empty_cell_is_not_taken_for_a_misspelt_column():
    assert "has no `q` for `prompt_template`: the cell is empty" in refusal([{"q": ""}], prompt_template="{q}")


def test_a_misspelt_set_in_a_mix():
    assert refusal({"maths": ["1"], "code": ["2"]}, weights={"math": 3, "code": 1}) == (
        "`weights` names the set `math`, which is not in `train`. Did you mean `maths`? The sets in `train` are"
        " `maths`, `code`. Use just those names in `weights`."
    )


def test_a_misspelt_encoding():
    assert "'shift_jjs', which Python does not know. Did you mean `shift_jis`?" in refusal(["1"], encoding="shift_jjs")


def test_a_misspelt_column_in_a_curriculum():
    message = refusal([{"prompt": "1", "level": 1}], curriculum=lambda step, columns: columns["levl"])
    assert "no column 'levl', which the curriculum asks for. Did you mean `level`?" in message


@pytest.mark.parametrize(
    ("source", "cause", "nearest"),
    [
        ("data/problem.csv", "there is nothing at HERE/data/problem.csv", "data/problems.csv"),
        ("data/problems.json", "there is nothing at HERE/data/problems.json", "data/problems.csv"),
        ("dta/problems.csv", "there is no folder HERE/dta", "data/problems.csv"),
        ("dta/Problem.csv", "there is no folder HERE/dta", "data/problems.csv"),
        ("inputs/problems.csv", "there is no folder HERE/inputs", "data/problems.csv"),
        ("problems.csv", "there is nothing at HERE/problems.csv", "data/problems.csv"),
        ("data/my sums.csv", "there is nothing at HERE/data/my sums.csv", "my sums.csv"),
        (["my sums.csv", "my summs.csv"], "there is no 'my summs.csv'", "my sums.csv"),
        ("dta/*.csv", "which matches nothing", "data"),
    ],
)
def test_a_wrong_path_is_answered_with_the_nearest(source, cause, nearest):
    saved("data/problems.csv"), saved("my sums.csv")
    assert f"{cause}. Did you mean `{nearest}`?" in refusal(source, prompt_column="Question")


@pytest.mark.parametrize("name", ["zzz.jsonl", "a.csv/b.csv", "zzz/zzz.jsonl"])
def test_a_path_that_is_near_none_gets_no_suggestion(name):
    saved("a.csv")
    assert re.search(r"there is no.* HERE/\S+ Correct the path\.$", refusal(name))


def test_a_misspelt_suffix_is_not_only_blamed_on_the_hub(monkeypatch):
    def load_dataset(path, *args, **options):
        raise FileNotFoundError(f"Dataset {path!r} doesn't exist on the Hub\nor cannot be accessed.")

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    saved("data/problems.csv")
    assert "cannot be accessed. Did you mean `data/problems.csv`?" in refusal("data/problems.cvs")


@pytest.mark.parametrize("real", WRITERS)
@pytest.mark.parametrize("given", [*WRITERS, ".dat"])
def test_a_wrong_suffix_is_answered_with_one_that_works(real, given):
    name = str(Path(saved(f"rows{real}")).rename(f"rows{given}"))
    if real != given and (real, given) != (".jsonl", ".dat"):
        right = re.search(r"looks like .* Rename it to (\S+)\.$", refusal(name, prompt_column="Question"))[1]
        name = Path(name).rename(right)
    assert [row["prompt"] for row in read(name, prompt_column="Question")] == ["1+1", "2+2"]


def test_other_binary_files_are_not_blamed_on_their_encoding():
    Path("rows.csv").write_bytes(gzip.compress(b"prompt\n1\n"))
    assert refusal("rows.csv").endswith("Rename it to rows.csv.gz.")
    FRAME.to_pickle("rows.pkl")
    assert refusal("rows.pkl").startswith("rows.pkl is a pickle, which is not supported. Save the rows as CSV")


@pytest.mark.parametrize("source", [*(f"rows{suffix}" for suffix in WRITERS), "folder", "drop_down.xlsx"])
def test_reading_prints_nothing(source, capfd):
    for name in (*(f"rows{suffix}" for suffix in WRITERS), "folder/train.parquet"):
        saved(name)
    drop_down = b'<extLst><ext uri="{CCE6A557-97BC-4b89-ADB6-D9C93CAAB3DF}"/></extLst></worksheet>'
    with zipfile.ZipFile("rows.xlsx") as old, zipfile.ZipFile("drop_down.xlsx", "w") as new:
        for part in old.namelist():
            new.writestr(part, old.read(part).replace(b"</worksheet>", drop_down))
    were_disabled = datasets.are_progress_bars_disabled()
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert len(read(source, prompt_column="Question")) == 2
    assert tuple(capfd.readouterr()) == ("", "")
    assert datasets.are_progress_bars_disabled() == were_disabled
