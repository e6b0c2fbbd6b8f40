"""Ready-made prompts, for trying the trainer with no data at hand."""

import random
from abc import ABC, abstractmethod
from typing import Any, Literal

from PIL import Image, ImageDraw
from typing_extensions import override

from grpo_lightning._common.arguments import require_choice
from grpo_lightning._common.lazy import datasets


class Task(ABC):
    """The base class of the built-in data sets, which need no data file."""

    @abstractmethod
    def rows(self) -> list[dict[str, Any]]:
        """Returns the task's rows, which are the same on every call."""


class Addition(Task):
    """A built-in data set of small sums, for trying the trainer without any data.

    Each row has a chat prompt such as "What is 12 + 7? Reply with only the number.", and the sum in the column
    `answer`. The reward `last_number` can score it.

    ```python
    data = PromptDataModule(Addition("train"), val=Addition("val"))
    ```

    Args:
        split: "train" has 128 sums. "val" has 24 other sums, which are not in "train" in either order.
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
    """A built-in data set of generated pictures, for trying a vision-language model without any data.

    Each row has a picture of one to six dots in the column `image`, a chat prompt that asks how many dots there are,
    and the count in the column `answer`. The reward `last_number` can score it.

    ```python
    data = PromptDataModule(CountDots("train"), val=CountDots("val"))
    ```

    Args:
        split: "train" has 240 pictures, and "val" has 48 other pictures.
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
        """Each dot is drawn in a different cell of a 4 by 4 grid, so that no dots overlap."""
        picture = Image.new("RGB", (128, 128), "white")
        for cell in generator.sample(range(16), count):
            left, top = (32 * place + generator.randint(2, 12) for place in divmod(cell, 4))
            ImageDraw.Draw(picture).ellipse((left, top, left + 18, top + 18), generator.choice(self.COLOURS))
        return picture


class GSM8K(Task):
    """OpenAI's grade-school maths problems (MIT licence), downloaded from `openai/gsm8k` on the Hugging Face Hub.

    Each row has the problem as a chat prompt, and the worked solution in the column `answer`. The rewards `math_answer`
    and `last_number` read the final number from that solution.

    ```python
    data = PromptDataModule(GSM8K("train"), val=GSM8K("test"))
    ```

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
