from pathlib import Path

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
