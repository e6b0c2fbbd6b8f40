"""`grpo-lightning report`."""

import base64
import io
import json
import math
import re
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from grpo_lightning._common.stopwatch import PHASES
from grpo_lightning._common.tables import visible
from grpo_lightning.cli.metrics_file import MetricsFile
from grpo_lightning.cli.run_folder import RunFolder

Curve = tuple[list[int], list[float]]
SHOWN_COMPLETIONS = 3
# Fewer points than this are marked one by one.
FEW_POINTS = 40
# As CompletionLogger names them. No other file is read, whatever the completions' file says.
THUMBNAIL = re.compile(r"completions_images/([0-9a-f]{20})\.jpg")


def report(run: Path, output: Path | None = None) -> None:
    """Write one HTML page with a run's curves and completions. The run may still be going.

    Args:
        run: The run's folder.
        output: The file to write. By default report.html in that folder.
    """
    folder = RunFolder(run.expanduser())
    if not (curves := read_curves(folder.metrics)):
        raise SystemExit(f"There are no metrics in {folder.metrics}. Give the folder of a run that has begun to train.")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["visible"] = lambda value: visible(str(value))
    environment.filters["thumbnail_ids"] = _thumbnail_ids
    samples = _early_and_late(folder.completions)
    page = environment.from_string(files(__package__).joinpath("report.html").read_text(encoding="utf-8")).render(
        name=folder.path.resolve().name,
        steps=1 + max(curves.get("reward", curves.get("completions/mean_length", ([-1], [])))[0]),
        held_out=curves.get("val/reward", ([], []))[1],
        charts={title: base64.b64encode(chart(lines)).decode() for title, lines in _charts(curves) if lines},
        samples=samples,
        thumbnails=_thumbnails(folder.path, [row for ends in samples.values() for own in ends.values() for row in own]),
    )
    output = (output or folder.path / "report.html").expanduser()
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page, encoding="utf-8")
    print(f"Wrote {output}")


def read_curves(path: Path) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for row in MetricsFile(path).rows():
        if None not in row.values():  # A row that is being written is short.
            for name, value in row.items():
                if value and math.isfinite(float(value)):
                    steps, values = curves.setdefault(name, ([], []))
                    steps.append(int(row["step"]))
                    values.append(float(value))
    return curves


def _charts(curves: dict[str, Curve]) -> Iterator[tuple[str, dict[str, Curve]]]:
    def lines(**labelled: str) -> dict[str, Curve]:
        return {label: curves[name] for label, name in labelled.items() if name in curves}

    def both(name: str) -> dict[str, Curve]:
        sets = [key[4 : -len(name) - 1] for key in curves if key.startswith("val/") and key.endswith(f"/{name}")]
        return lines(**{"training": name, "held out": f"val/{name}"} | {own: f"val/{own}/{name}" for own in sets})

    yield "Reward", both("reward")
    for name in curves:
        if name.startswith("rewards/") and name.endswith("/mean"):
            yield f"Reward: {name.removeprefix('rewards/').removesuffix('/mean')}", both(name)
    yield "KL from the reference", lines(training="kl")
    yield "KL from the teacher", both("distillation/kl")
    yield "Turns in an episode", both("episodes/mean_turns")
    yield "Episodes that failed", both("episodes/failure_frequency")
    yield "Entropy", lines(training="entropy")
    yield "Tokens per completion", both("completions/mean_length")
    yield (
        "Shares that teach little",
        lines(**{"tied groups": "frac_reward_zero_std", "cut off": "completions/clipped_ratio"}),
    )
    phases = lines(**{phase: f"time/{phase}" for phase in (*PHASES, "teacher")})
    yield "Seconds per phase", {phase: curve for phase, curve in phases.items() if any(curve[1])}


def chart(lines: dict[str, Curve]) -> bytes:
    """As SVG."""
    from matplotlib.figure import Figure  # It takes a second, which other commands need not wait.

    axes = Figure((5, 3), layout="constrained").subplots()
    drawn = [axes.plot(*curve, marker="o" if len(curve[0]) < FEW_POINTS else "", ms=3)[0] for curve in lines.values()]
    for label in axes.legend(drawn, list(lines), frameon=False).get_texts():
        label.set_parse_math(False)
    axes.set_xlabel("step")
    axes.locator_params("x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    image = io.BytesIO()
    axes.figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})  # type: ignore[union-attr]
    return image.getvalue()


def _thumbnail_ids(row: dict[str, Any]) -> list[str]:
    paths = row["images"] if isinstance(row.get("images"), list) else []
    return [found[1] for path in paths if (found := THUMBNAIL.fullmatch(str(path)))]


def _thumbnails(run: Path, rows: Sequence[dict[str, Any]]) -> dict[str, str]:
    """Those that are still there, in base64, by their ids."""
    paths = {one: run / f"completions_images/{one}.jpg" for row in rows for one in _thumbnail_ids(row)}
    return {one: base64.b64encode(path.read_bytes()).decode() for one, path in paths.items() if path.is_file()}


def _early_and_late(path: Path) -> dict[str, dict[str, Sequence[dict[str, Any]]]]:
    """The best and worst of the first and the last step that were logged."""
    steps: dict[int, list[dict[str, Any]]] = {}
    with path.open("rb") if path.exists() else io.BytesIO() as lines:
        for row in (json.loads(line) for line in lines if line.endswith(b"\n")):
            if row["split"] == "train" and row.get("reward") is not None:
                steps.setdefault(row["step"], []).append(row)
                steps = {step: steps[step] for step in (min(steps), max(steps))}
    samples: dict[str, dict[str, Sequence[dict[str, Any]]]] = {}
    for when, (step, rows) in zip(("Early", "Late"), steps.items(), strict=False):
        ranked, count = sorted(rows, key=lambda row: -row["reward"]), min(SHOWN_COMPLETIONS, math.ceil(len(rows) / 2))
        samples[f"{when}: step {step}"] = {"Best": ranked[:count], "Worst": ranked[::-1][:count]}
    return samples
