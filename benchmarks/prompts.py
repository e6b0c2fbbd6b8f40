"""How long a million prompts delay the first step. Run `python -m benchmarks.prompts` on an idle machine."""

import json
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.meter import Meter, in_new_process, now, print_header, print_row
from benchmarks.workloads import MODEL
from grpo_lightning import PromptDataModule

QUESTION = (
    "A shop sells {} apples on Monday, and twice as many on each later day. How many has it sold by Friday night?"
)


def admit(path: Path) -> Meter:
    data = PromptDataModule(path, prompt_column="question", chat=True)
    encoder, start = data.encoder(AutoTokenizer.from_pretrained(MODEL), 8192, 512), now()
    data.admit("train", encoder, seed=0)
    return Meter(seconds=[now() - start])


def main() -> None:
    print_header("prompts", "file, MB", "seconds", "peak GB")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "prompts.jsonl")
        for count in (1000, 1_000_000):
            with path.open("w", encoding="utf-8") as file:
                rows = ({"question": QUESTION.format(first), "answer": 31 * first} for first in range(count))
                file.writelines(json.dumps(row) + "\n" for row in rows)
            meter = in_new_process(admit, path)
            print_row(count, path.stat().st_size / 1e6, meter.seconds[0], meter.gigabytes)


if __name__ == "__main__":
    main()
