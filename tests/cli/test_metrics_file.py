import csv
import random
from pathlib import Path

import pytest

from grpo_lightning.cli.metrics_file import MetricsFile


def test_new_columns_and_a_resume_after_a_kill():
    path = Path("run/metrics.csv")
    metrics = MetricsFile(path)
    metrics.log_metrics({"a": 1}, 0)
    metrics.log_metrics({"a": 2, "b,c": 3}, 1)
    metrics.log_metrics({"a": 4}, 2)
    with path.open("a") as file:
        file.write("3,0.")

    resumed = MetricsFile(path)
    resumed.rewind(2)
    resumed.log_metrics({"a": 5}, 2)
    assert path.read_text().splitlines() == ['step,a,"b,c"', "0,1,", "1,2,3", "2,5,"]


@pytest.mark.parametrize("marks", [",.", ".,"], ids=["1,744.5", "1.744,5"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_thousands_separators_are_told_from_decimal_marks(marks, delimiter):
    generator = random.Random(0)
    rows = [
        [step, generator.randrange(-(10**7), 10**7) // 10 ** generator.randrange(7), generator.randrange(10**5) / 8]
        for step in range(990, 1010)
    ]
    rows += [[1010, 1744, 0.25], [1011, 7, 12.375]]
    with Path("metrics.csv").open("w", newline="") as file:
        spelled = [[f"{number:,}".translate(str.maketrans(",.", marks)) for number in row] for row in rows]
        csv.writer(file, delimiter=delimiter).writerows([["step", "tokens", "length"], *spelled])

    metrics = MetricsFile(Path("metrics.csv"))
    assert [list(map(float, row.values())) for row in metrics.rows()] == rows
    metrics.rewind(1005)
    assert [list(map(float, row.values())) for row in metrics.rows()] == rows[:15]


def test_a_spreadsheet_that_respelled_only_some_numbers():
    Path("metrics.csv").write_text("step;length;reward;lr\n0;12.375;0.25;1,00E-05\n")
    [row] = MetricsFile(Path("metrics.csv")).rows()
    assert list(map(float, row.values())) == [0, 12.375, 0.25, 1e-5]
