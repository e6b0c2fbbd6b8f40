"""Ready-made prompts, for trying the trainer with no data at hand."""

import random
from abc import ABC, abstractmethod
from typing import Any, Literal

from PIL import Image, ImageDraw
from typing_extensions import override

from grpo_lightning._common.arguments import require_choice
from grpo_lightning._common.lazy import datasets


class Task(ABC):
    """Prompts that need no file."""

    @abstractmethod
    def rows(self) -> list[dict[str, Any]]:
        """The same rows on every call."""


class Addition(Task):
    """Chat prompts that ask for a small sum, with the sum in the column `answer`.

    Args:
        split: "train" has 128 sums. "val" has 24 others, none of which is a training sum in reverse.
    """

    HELD_OUT = 24

    def __init__(self, split: Literal["train", "val"] = "train") -> None:
        require_choice("split", split, ("train", "val"))
        self.split = split

    @override
    def rows(self) -> list[dict[str, Any]]:
        pairs = [(first, second) for first in range(2, 21) for second in range(2, 10)]
        held_out = random.Random(0).sample([pair for pair in pairs if pair[0] >= 10], self.HELD_OUT)
        return [
            {
                "prompt": [{"role": "user", "content": f"What is {first} + {second}? Reply with only the number."}],
                "answer": first + second,
            }
            for first, second in pairs
            if ((first, second) in held_out) == (self.split == "val")
        ]


class CountDots(Task):
    """Chat prompts with a generated picture of one to six dots, and their number in the column `answer`.

    Args:
        split: "train" has 240 pictures, and "val" has 48 others.
    """

    MOST_DOTS = 6
    COLOURS = ("red", "green", "blue", "black", "orange", "purple")

    def __init__(self, split: Literal["train", "val"] = "train") -> None:
        require_choice("split", split, ("train", "val"))
        self.split = split

    @override
    def rows(self) -> list[dict[str, Any]]:
        generator = random.Random(self.split)
        counts = list(range(1, self.MOST_DOTS + 1)) * (40 if self.split == "train" else 8)
        return [
            {
                "prompt": [{"role": "user", "content": "How many dots are there? Reply with only the number."}],
                "image": self._picture(count, generator),
                "answer": count,
            }
            for count in counts
        ]

    def _picture(self, count: int, generator: random.Random) -> Image.Image:
        """Each dot has a cell of a 4 by 4 grid to itself."""
        picture = Image.new("RGB", (128, 128), "white")
        for cell in generator.sample(range(16), count):
            left, top = (32 * place + generator.randint(2, 12) for place in divmod(cell, 4))
            ImageDraw.Draw(picture).ellipse((left, top, left + 18, top + 18), generator.choice(self.COLOURS))
        return picture


class GSM8K(Task):
    """OpenAI's grade-school maths problems (MIT licence) from the hub, as chat prompts with a worked `answer`.

    Args:
        split: "train" has 7,473 problems, and "test" has 1,319.
    """

    def __init__(self, split: Literal["train", "test"] = "train") -> None:
        require_choice("split", split, ("train", "test"))
        self.split = split

    @override
    def rows(self) -> list[dict[str, Any]]:
        return [
            {
                "prompt": [
                    {"role": "user", "content": f"{problem['question']}\nEnd with the number that answers this."}
                ],
                "answer": problem["answer"],
            }
            for problem in datasets.load_dataset("openai/gsm8k", "main", split=self.split)
        ]
