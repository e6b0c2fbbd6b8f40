"""examples/quickstart.ipynb in a real kernel."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[1] / "examples" / "quickstart.ipynb"
# What the stop button does, in the middle of a step.
INTERRUPT = """
import os, signal
def interrupt(*_):
    hook.remove()
    os.kill(os.getpid(), signal.SIGINT)
hook = next(weight for weight in module.parameters() if weight.requires_grad).register_hook(interrupt)
"""


def test_it_runs_and_trains_again_after_its_end_and_after_an_interrupt(model_folder):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    settings, set_up, train, result = (cell.source for cell in notebook.cells if cell.cell_type == "code")
    assert "MODEL" in settings
    show_steps = "print(trainer.global_step, trainer.interrupted)"
    sources = [f"MODEL, STEPS = {model_folder!r}, 2", set_up, train, result, train, show_steps]
    sources += [INTERRUPT, train, show_steps, train, show_steps, result]
    notebook.cells = list(map(nbformat.v4.new_code_cell, sources))
    NotebookClient(notebook, timeout=200, allow_error_names=["SystemExit"]).execute()

    def printed(place):
        return "".join(output.get("text", "") for output in notebook.cells[place].outputs)

    assert [printed(place) for place in (5, 8, 10)] == ["2 False\n", "1 True\n", "2 False\n"]
    assert "Held-out reward" in printed(3)
    assert "Held-out reward" in printed(11)
    assert any("advantage" in output.get("data", {}).get("text/html", "") for output in notebook.cells[2].outputs)
    assert Path("runs/notebook/model/adapter_model.safetensors").exists()
