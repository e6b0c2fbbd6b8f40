"""`grpo-lightning report`: one HTML page with the curves, settings and completions of one or more runs."""

import base64
import hashlib
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from grpo_lightning._common.tables import visible
from grpo_lightning.cli import report_charts, report_completions
from grpo_lightning.cli.parser import EPILOG, Parser
from grpo_lightning.cli.report_completions import CompletionFile, first_and_last_steps, follow_prompts
from grpo_lightning.cli.report_runs import read_runs
from grpo_lightning.cli.report_settings import differing_settings


def report(run: Path, *other_runs: Path, output: Path | None = None, prompt: str | None = None) -> None:
    """Write one HTML page with the curves and completions of a run, or of several runs to compare.

    Args:
        run: A run's folder. The run may still be going.
        other_runs: The folders of runs to compare with the first.
        output: The file to write. The default is report.html in the run's folder, or comparison.html in the current
            folder for several runs.
        prompt: Follow only the prompts that contain this text. Case is ignored.
    """
    runs = read_runs([run, *other_runs])
    default = runs[0].folder.path / "report.html" if len(runs) == 1 else Path("comparison.html")
    output = (output or default).expanduser()
    if output.is_dir():
        raise ValueError(f"{output} is a folder. Give --output the name of a file, such as {output / default.name}.")

    with ExitStack() as stack:
        logs = [stack.enter_context(CompletionFile(each.folder.completions)) for each in runs]
        followed, ends = follow_prompts(logs, prompt), [first_and_last_steps(log) for log in logs]
    images = {image for one in followed.prompts for image in one.images}
    images |= {image for steps in ends for step in steps for one in step.best + step.worst for image in one.images}
    settings = differing_settings([each.config for each in runs])
    page = _render(
        runs=runs,
        colours=report_charts.colours(len(runs)),
        rewards_differ=len({each.reward_names for each in runs}) > 1
        or any(name.startswith("model.rewards") for name in settings),
        settings=settings,
        charts=report_charts.charts(runs),
        logs=logs,
        followed=followed,
        wanted_text=prompt,
        ends=ends,
        thumbnails=report_completions.read_thumbnails(logs, images),
        limits=report_completions.LIMITS,
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page, encoding="utf-8")
    print(f"Wrote {output}")


def report_command(arguments: Sequence[str]) -> None:
    """Call `report` with the command line's arguments. `auto_cli` cannot, because it ignores `*other_runs`."""
    parser = Parser(prog="grpo-lightning report", description=(report.__doc__ or "").partition("\n")[0], epilog=EPILOG)
    parser.add_argument("--config", action="config", help="A YAML file with these options.")
    parser.add_argument("run", type=Path, help="A run's folder. The run may still be going.")
    parser.add_argument("other_runs", nargs="*", type=Path, help="The folders of runs to compare with the first.")
    text = "The file to write. The default is report.html in the run's folder, or comparison.html for several runs."
    parser.add_argument("--output", type=Path | None, help=text)
    parser.add_argument("--prompt", type=str, help="Follow only the prompts that contain this text.")
    options = parser.parse_args(arguments)
    report(options.run, *options.other_runs or (), output=options.output, prompt=options.prompt)


def _render(**values: Any) -> str:
    """Every value is escaped for HTML, and its control characters are spelled out."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    environment.filters["number"] = _number
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["sha256"] = lambda text: hashlib.sha256(text.encode()).digest()
    template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(values)


def _number(value: float | None, sign: str = "") -> str:
    if value is None:
        return "n/a"
    return f"{value:{sign}.3f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:{sign}.2e}"
