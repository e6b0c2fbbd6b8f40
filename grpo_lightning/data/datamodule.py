"""The prompts of a run, and how many of them make a step."""

import codecs
import warnings
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, Union, get_args

import lightning as L
import numpy as np
from typing_extensions import override

from grpo_lightning.arguments import require_choice, require_instance, require_integer, require_number
from grpo_lightning.data.lengths import LongPrompts, PromptEncoder
from grpo_lightning.data.prompt_format import PromptFormat
from grpo_lightning.data.prompts import Prompts
from grpo_lightning.data.schedule import Schedule, Tickets
from grpo_lightning.data.sources import PlainSource, name_of, open_source
from grpo_lightning.data.stream import ENDLESS, PromptStream
from grpo_lightning.lazy import datasets, is_datasets_instance

# The command line reads this type. Its quoted names are looked up in this file, where the constructor is.
Source: TypeAlias = Union[PlainSource, "datasets.Dataset", "datasets.IterableDataset"]


class ValBatch(NamedTuple):
    """`name` is that of the validation set, or "" if there is only one."""

    name: str
    prompts: Prompts
    indices: range


class PromptDataModule(L.LightningDataModule):
    """Prompts for `GRPOModule`.

    Args:
        train: The training prompts: a JSONL, JSON, CSV, TSV or Parquet file, a folder, a hub id, a `HubDataset`, a
            list, a data set from `datasets` or a built-in task. A prompt is a string or a list of chat messages. A
            row's other columns go to the rewards.
        val: Held-out prompts, in the same forms, or several such sets by name.
        prompts_per_step: Prompts in one optimizer step, over all ranks and whatever the gradient accumulation.
        shuffle: Visit the prompts in a new order each epoch, drawn from the module's seed.
        prompt_column: The column that holds the prompt. By default `prompt`, or else `messages`.
        prompt_template: The prompt as text in which `{name}` stands for a column.
        system_prompt: Make each prompt a chat that opens with this system message.
        chat: Make each string a user's message, so that it goes through the model's chat template.
        chat_template_kwargs: Passed to the chat template, such as `enable_thinking`.
        val_fraction: Hold this share of `train` out for validation: the same rows under every seed.
        max_prompt_length: The most tokens in a prompt. The model's positions set a limit too.
        long_prompts: What becomes of a longer one: "refuse" the data, "drop" the row, or "truncate" its start.
        encoding: That of any text file that is not Unicode, such as "cp1251".
    """

    def __init__(
        self,
        train: Source,
        val: Source | dict[str, Source] | None = None,
        prompts_per_step: int = 4,
        shuffle: bool = True,
        *,
        prompt_column: str | None = None,
        prompt_template: str | None = None,
        system_prompt: str | None = None,
        chat: bool = False,
        chat_template_kwargs: dict | None = None,
        val_fraction: float | None = None,
        max_prompt_length: int | None = None,
        long_prompts: LongPrompts = "refuse",
        encoding: str | None = None,
    ) -> None:
        super().__init__()
        require_integer("prompts_per_step", prompts_per_step, minimum=1)
        require_instance("shuffle", shuffle, bool)
        require_choice("long_prompts", long_prompts, get_args(LongPrompts))
        if max_prompt_length is not None:
            require_integer("max_prompt_length", max_prompt_length, minimum=1)
        if val_fraction is not None:
            require_number("val_fraction", val_fraction, above=0, maximum=1)
            if val is not None:
                raise ValueError("Give either `val` or `val_fraction`, not both.")
        if encoding is not None:
            codecs.lookup(encoding)
        self.prompts_per_step, self.shuffle = prompts_per_step, shuffle
        self._train, self._val, self._val_fraction, self._encoding = train, val, val_fraction, encoding
        self._form = PromptFormat(prompt_column, prompt_template, system_prompt, chat)
        self._chat_template_kwargs = dict(chat_template_kwargs or {})
        self._max_prompt_length, self._long_prompts = max_prompt_length, long_prompts
        self.val_batches: list[ValBatch] = []

    @property
    def has_val(self) -> bool:
        return self._val_fraction is not None or self._val not in (None, {})

    def encoder(self, tokenizer: Any, positions: int | None, max_completion_length: int) -> PromptEncoder:
        limit, why = self._max_prompt_length, f"`max_prompt_length` is {self._max_prompt_length}"
        if positions is not None and (limit is None or limit + max_completion_length > positions):
            limit = positions - max_completion_length
            why = f"the model's {positions} positions leave {limit} beside `max_completion_length`"
            if limit < 1:
                raise ValueError(f"Lower `max_completion_length`: {why}.")
        return PromptEncoder(tokenizer, self._chat_template_kwargs, self._long_prompts, limit, why)

    def admit_train(self, encoder: PromptEncoder, seed: int) -> int:
        """Read and check `train_prompts`. Returns a length that none exceeds, or 0 if that is not known."""
        rows = self._train_and_held_out[0]
        if isinstance(rows, Prompts):
            self.train_prompts, longest = _admitted(rows, encoder)
            return longest
        name = name_of(self._train, "train")
        self.train_prompts = PromptStream(rows, name, self._form, encoder, seed if self.shuffle else None)
        return encoder.limit or 0

    def admit_val(self, encoder: PromptEncoder) -> int:
        """The same for `val_batches`."""
        self.val_batches, longest, size = [], 0, self.prompts_per_step
        for name, rows in self._val_sets.items():
            prompts, own_longest = _admitted(rows, encoder)
            everything, longest = range(len(prompts)), max(longest, own_longest)
            self.val_batches += [ValBatch(name, prompts, everything[at : at + size]) for at in everything[::size]]
        return longest

    @property
    def is_streaming(self) -> bool:
        return not isinstance(self._train_and_held_out[0], Prompts)

    @cached_property
    def train_prompts(self) -> Any:
        """What `admit_train` left. Outside of `fit`, where DeepSpeed and checkpoints ask how many there are, all."""
        return range(ENDLESS) if self.is_streaming else self._train_and_held_out[0]

    @property
    def schedule(self) -> Schedule:
        """The schedule under the module that the Trainer is running."""
        module: Any = self._attached_trainer.lightning_module
        iterations, steps = module.objective.num_iterations, module.objective.steps_per_rollout
        shuffle = self.shuffle and not self.is_streaming
        return Schedule(len(self.train_prompts), self.prompts_per_step, iterations, shuffle, module.seed, steps)

    @override
    def train_dataloader(self) -> Tickets:
        accumulation = self._attached_trainer.accumulate_grad_batches
        return Tickets(self.schedule.steps_per_epoch * accumulation)

    @override
    def val_dataloader(self) -> list[Tickets]:
        if not self.val_batches:
            warnings.filterwarnings("ignore", message="Total length of `list` across ranks is zero")
            return []
        return [Tickets(len(self.val_batches))]

    def __getstate__(self) -> dict[str, Any]:
        """A spawned process reads the files for itself."""
        read = ("_train_and_held_out", "_val_sets", "train_prompts")
        return {name: value for name, value in vars(self).items() if name not in read} | {"val_batches": []}

    @cached_property
    def _train_and_held_out(self) -> tuple[Any, Prompts | None]:
        rows = open_source(self._train, "train", self._form, self._encoding)
        if is_datasets_instance(rows, "IterableDataset"):
            if self._val_fraction is not None:
                raise ValueError("A stream has no length to take `val_fraction` of. Give `val` instead.")
            return rows, None
        prompts = Prompts(rows, name_of(self._train, "train"), self._form)
        if self._val_fraction is None:
            return prompts, None
        count = max(1, round(self._val_fraction * len(prompts)))
        if count == len(prompts):
            raise ValueError(f"`val_fraction` leaves none of the {count} prompts to train on. Lower it.")
        is_held_out = np.random.default_rng(0).permutation(len(prompts)) < count
        return prompts.select(~is_held_out), prompts.select(is_held_out)

    @cached_property
    def _val_sets(self) -> dict[str, Prompts]:
        if self._val is None:
            held_out = self._train_and_held_out[1] if self._val_fraction else None
            return {} if held_out is None else {"": held_out}
        sets = {}
        for name, source in self._val.items() if isinstance(self._val, dict) else [("", self._val)]:
            rows = open_source(source, "val", self._form, self._encoding)
            if is_datasets_instance(rows, "IterableDataset"):
                raise TypeError("`val` cannot be a stream. Give a part of it: `list(stream.take(200))`.")
            sets[str(name)] = Prompts(rows, name_of(source, f"val[{name!r}]" if name else "val"), self._form)
        return sets

    @property
    def _attached_trainer(self) -> L.Trainer:
        if self.trainer is None:
            raise RuntimeError("Give the Trainer the data module itself: `trainer.fit(module, datamodule=data)`.")
        return self.trainer


def _admitted(prompts: Prompts, encoder: PromptEncoder) -> tuple[Prompts, int]:
    kept, longest = encoder.admit(prompts)
    if not len(kept):
        raise ValueError(f"Every prompt of {prompts.name} is too long: {encoder.why}.")
    return kept, longest
