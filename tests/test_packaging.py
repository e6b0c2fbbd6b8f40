import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_is_whole_and_trains_outside_the_checkout(model_folder, tmp_path):
    leftovers = shutil.ignore_patterns(".*", "*.egg-info", "build", "runs", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=leftovers)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True, timeout=200)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
        shipped = {name for name in wheel.namelist() if name.endswith(".py")}
    written = {path.relative_to(ROOT).as_posix() for path in (ROOT / "grpo_lightning").rglob("*.py")}
    assert shipped == written | {f"grpo_lightning/callbacks/{path.name}" for path in (ROOT / "callbacks").glob("*.py")}

    Path("callbacks.py").write_text("raise ImportError('The project has callbacks of its own.')")
    script = "import grpo_lightning.cli as cli; print(cli.__file__); cli.main()"
    options = ["--model.model", model_folder, "--trainer.max_steps", "1", "--trainer.accelerator", "cpu"]
    result = subprocess.run(
        [sys.executable, "-c", script, "fit", "--config", "quickstart", *options],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(str(tmp_path / "site"))
    assert Path("runs/quickstart/metrics.csv").exists()
