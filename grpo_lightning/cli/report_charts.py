"""Draws the charts of a report."""

import colorsys
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from grpo_lightning._common.stopwatch import PHASES
from grpo_lightning.cli.report_runs import Curve, RunResults

# Okabe and Ito's palette, which readers with colour blindness can tell apart, without its yellow.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
TRAINING, HELD_OUT = "training", "held out"
# A curve with fewer points gets a marker on each. A longer curve is smoothed.
FEW_POINTS = 50
# The moving average spans this share of the curve.
SMOOTHED_SHARE = 0.05
# A long curve is drawn with about this many points, to keep the page small.
DRAWN_POINTS = 200


@dataclass(frozen=True)
class Line:
    label: str
    curve: Curve
    colour: str
    is_dashed: bool

    @property
    def is_smoothed(self) -> bool:
        return len(self.curve.steps) >= FEW_POINTS


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]

    def svg(self) -> bytes:
        """The page itself shows the title and the legend, so the picture has no text from the user."""
        import matplotlib  # The import takes a second, which other commands should not have to wait for.
        from matplotlib.figure import Figure

        figure, image = Figure((4.6, 2.7)), io.BytesIO()
        draw(figure.add_axes((0.13, 0.17, 0.85, 0.77)), self.lines)
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
            figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
        return image.getvalue()


def colours(count: int) -> list[str]:
    extra = (colorsys.hls_to_rgb(0.77 + 0.382 * index, 0.4, 0.6) for index in range(count - len(PALETTE)))
    return [*PALETTE[:count], *(f"#{bytes(int(255 * part) for part in rgb).hex()}" for rgb in extra)]


def charts(runs: Sequence[RunResults]) -> list[Chart]:
    """With one run, each metric of a chart has a colour. With several runs, each run has a colour."""
    found = []
    for title, metrics in _layout(runs):
        if len(runs) == 1:
            logged = {label: runs[0].curves[name] for label, name in metrics.items() if name in runs[0].curves}
            styled = zip(logged.items(), colours(len(logged)), strict=True)
            found.append(Chart(title, [Line(label, curve, hue, label == HELD_OUT) for (label, curve), hue in styled]))
            continue
        # Training curves are solid, and held-out curves are dashed. Any other metric gets a separate chart.
        parts: dict[str, list[Line]] = {}
        for label, name in metrics.items():
            lines = parts.setdefault(title if label in (TRAINING, HELD_OUT) else f"{title}: {label}", [])
            for run, colour in zip(runs, colours(len(runs)), strict=True):
                if name in run.curves:
                    text = f"{run.name}, {label}" if label == HELD_OUT else run.name
                    lines.append(Line(text, run.curves[name], colour, name.startswith("val/")))
        found += [Chart(part, lines) for part, lines in parts.items()]
    return [chart for chart in found if chart.lines]


def _layout(runs: Sequence[RunResults]) -> Iterator[tuple[str, dict[str, str]]]:
    """The title of each chart, and its metrics by their labels."""
    names = dict.fromkeys(name for run in runs for name in run.curves)

    def with_validation(name: str) -> dict[str, str]:
        sets = [key for key in names if key.startswith("val/") and key.endswith(f"/{name}") and key != f"val/{name}"]
        labels = {f"set {key.removeprefix('val/').removesuffix(f'/{name}')}": key for key in sets}
        return {TRAINING: name, HELD_OUT: f"val/{name}"} | labels

    yield "Reward", with_validation("reward")
    for reward in dict.fromkeys(reward for run in runs for reward in sorted(run.reward_names)):
        yield f"Reward: {reward}", with_validation(f"rewards/{reward}/mean")
    yield "KL from the reference", {TRAINING: "kl"}
    yield "KL from the teacher", with_validation("distillation/kl")
    yield "Turns in an episode", with_validation("episodes/mean_turns")
    yield "Share of episodes that failed", with_validation("episodes/failure_frequency")
    yield "Entropy", {TRAINING: "entropy"}
    yield "Tokens per completion", with_validation("completions/mean_length")
    yield "Share of completions that were cut off", {TRAINING: "completions/clipped_ratio"}
    yield "Share of groups whose rewards all tie", {TRAINING: "frac_reward_zero_std"}
    yield "Gradient norm", {TRAINING: "grad_norm"}
    timed = {name for run in runs for name, curve in run.curves.items() if any(curve.values)}
    yield "Seconds per phase", {phase: f"time/{phase}" for phase in (*PHASES, "teacher") if f"time/{phase}" in timed}


def draw(axes: Any, lines: Sequence[Line]) -> None:
    """A long curve is drawn as a moving average, over a faint line that keeps the highs and lows of the values."""
    import pandas as pd  # The import is slow, like matplotlib's.

    for line in lines:
        steps, values = map(np.array, line.curve)
        style = {"color": line.colour, "linestyle": "--" if line.is_dashed else "-", "label": line.label}
        if not line.is_smoothed:
            axes.plot(steps, values, marker="o", markersize=3, linewidth=1.3, **style)
            continue
        spans = np.array_split(np.arange(len(values)), min(DRAWN_POINTS, len(values)))
        extremes = np.unique([[span[values[span].argmin()], span[values[span].argmax()]] for span in spans])
        axes.plot(steps[extremes], values[extremes], color=line.colour, alpha=0.18, linewidth=0.8, zorder=1)
        window = int(SMOOTHED_SHARE * len(values)) // 2 * 2 + 1
        average = pd.Series(values).rolling(window, center=True, min_periods=1).mean().to_numpy()
        drawn = np.unique([0, *(span[-1] for span in spans)])
        axes.plot(steps[drawn], average[drawn], linewidth=1.6, **style)
    axes.set_xlabel("step")
    axes.locator_params("x", integer=True, min_n_ticks=1, nbins=6)
    axes.ticklabel_format(axis="y", scilimits=(-3, 4), useOffset=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
