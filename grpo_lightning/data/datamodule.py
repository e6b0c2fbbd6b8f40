"""The data module, which reads a run's prompts and decides how many prompts make a step."""

import sys
import warnings
import zlib
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, Union, get_args

import lightning as L
from typing_extensions import override

from grpo_lightning._common.arguments import require_choice, require_instance, require_integer, require_number
from grpo_lightning._common.lazy import datasets, is_datasets_instance
from grpo_lightning._common.unknown_options import explains_unknown_options
from grpo_lightning.data.curriculum import Curriculum, CurriculumFn
from grpo_lightning.data.held_out import BY_STRETCHES, is_held_out
from grpo_lightning.data.lengths import LongPrompts, PromptEncoder
from grpo_lightning.data.mix import Mix, require_a_weight_for_each_set
from grpo_lightning.data.prompt_format import PromptFormat
from grpo_lightning.data.prompts import Prompts
from grpo_lightning.data.row_views import part_sizes
from grpo_lightning.data.rows import checksum
from grpo_lightning.data.schedule import Schedule, Tickets
from grpo_lightning.data.sources import PlainSource, folder_for, name_of, open_source
from grpo_lightning.data.stream import ENDLESS, PromptStream
from grpo_lightning.data.text_files import require_known_encoding
from grpo_lightning.policy.chat_template import ChatTemplate

# The command line parses values by these types, and resolves the quoted names in the constructor's file. Path must be
# in the union, or a data file would be read as a config. It must come last, or a list would be saved as one string.
Source: TypeAlias = Union[PlainSource, "datasets.Dataset", "datasets.IterableDataset", Path]
Sources: TypeAlias = Union[PlainSource, "datasets.Dataset", "datasets.IterableDataset", dict[str, Source], Path, None]
CACHED = ("_train_and_held_out", "_opened", "train_prompts", "_curriculum", "fingerprint")
MOST_ROWS_FINGERPRINTED = 20_000
PURPOSES = {"train": "train", "val": "validate", "test": "test or predict"}


class HeldOutBatch(NamedTuple):
    """A batch of a validation or test set. `name` is the set's name, or "" if the set has no name."""

    name: str
    prompts: Prompts
    indices: range


@explains_unknown_options
class PromptDataModule(L.LightningDataModule):
    """Reads rows from files, the Hub or memory, and gives them to `GRPOModule` as prompts.

    A prompt is a string or a list of chat messages. A row's images go in the column `image` or `images`. Rewards get
    all the other columns as keyword arguments.

    ```python
    data = PromptDataModule("problems.csv", prompt_column="question", chat=True, val_fraction=0.05)
    trainer.fit(module, datamodule=data)
    ```

    Args:
        train: The training data. It can be a file (CSV, TSV, JSON, JSON Lines, Excel, Parquet, Feather or Arrow), a
            glob, a folder, a Hub id, a `HubDataset`, a pandas DataFrame, a data set from `datasets` or torch, or a
            built-in task. It can also be a list of such sources, or a list of rows or prompts. A dict of named sources
            trains on all of them, and logs separate metrics for each name.
        val: The validation data, in the same forms as `train`. It cannot be a stream.
        prompts_per_step: The number of prompts in one optimizer step, summed over all ranks and accumulated batches.
        shuffle: Use the prompts in a new order in each epoch. The module's `seed` decides the order.
        test: The data for `Trainer.test` and `Trainer.predict`, in the same forms as `val`.
        prompt_column: The column that holds the prompt. The default is `prompt`, or `messages` if there is no `prompt`.
        prompt_template: Text from which each prompt is built, in place of `prompt_column`. `{name}` stands for the
            value of the column `name`.
        system_prompt: A system message to put at the start of every prompt. It implies `chat=True`.
        chat: Turn each plain string into a user message, so that it goes through the model's chat template.
            Instruction-tuned models need this.
        chat_template_kwargs: Arguments for the chat template, such as `{"enable_thinking": False}`.
        val_fraction: The fraction of `train` to hold out for validation, in place of `val`. The held-out rows do not
            depend on the seed.
        max_prompt_length: The maximum number of tokens in a prompt. A prompt plus `max_completion_length` must also fit
            into the model's context length.
        long_prompts: What happens to a prompt that is too long. "refuse" stops with an error, "drop" leaves the row
            out, and "truncate" removes tokens from the start of the prompt.
        encoding: The encoding of text files that are not Unicode, such as "cp1251".
        weights: The proportion of training prompts to draw from each named set in `train`, such as
            `{"maths": 3, "code": 1}`. By default, each set's proportion follows its size.
        curriculum: A function `(step, columns)` that returns a sampling weight for each training prompt. `columns` maps
            each column's name to a NumPy array. A prompt with the weight 0 is not used in that step.
        fetch_image_urls: Download the images that rows give as http or https URLs. By default, such a row is an error.
    """

    def __init__(
        self,
        train: Sources = None,
        val: Sources = None,
        prompts_per_step: int = 4,
        shuffle: bool = True,
        *,
        test: Sources = None,
        prompt_column: str | None = None,
        prompt_template: str | None = None,
        system_prompt: str | None = None,
        chat: bool = False,
        chat_template_kwargs: dict | None = None,
        val_fraction: float | None = None,
        max_prompt_length: int | None = None,
        long_prompts: LongPrompts = "refuse",
        encoding: str | None = None,
        weights: dict[str, float] | None = None,
        curriculum: CurriculumFn | None = None,
        fetch_image_urls: bool = False,
    ) -> None:
        super().__init__()
        require_integer("prompts_per_step", prompts_per_step, minimum=1)
        require_instance("shuffle", shuffle, bool)
        require_choice("long_prompts", long_prompts, get_args(LongPrompts))
        if max_prompt_length is not None:
            require_integer("max_prompt_length", max_prompt_length, minimum=1)
        if val_fraction is not None:
            require_number("val_fraction", val_fraction, above=0, maximum=1)
            if val is not None or train is None:
                raise ValueError(
                    "`val_fraction` holds out a part of `train`, so it needs `train`. Give either `val` or"
                    " `val_fraction`, not both."
                )
        if encoding is not None:
            require_known_encoding(encoding)
        for name, weight in (weights or {}).items():
            require_number(f"weights[{name!r}]", weight, above=0)
        if curriculum is not None and not (callable(curriculum) and shuffle):
            raise ValueError("`curriculum` must be a function, and needs `shuffle` on, because it samples at random.")
        self._weights, self._curriculum_fn = weights and {str(name): x for name, x in weights.items()}, curriculum
        self.prompts_per_step, self.shuffle = prompts_per_step, shuffle
        self.train, self.val, self.test = train, val, test
        self._val_fraction, self._encoding = val_fraction, encoding
        self._form = PromptFormat(prompt_column, prompt_template, system_prompt, chat, fetch_image_urls)
        self._chat_template_kwargs = dict(chat_template_kwargs or {})
        self._max_prompt_length, self._long_prompts = max_prompt_length, long_prompts
        self.held_out: dict[str, list[HeldOutBatch]] = {"val": [], "test": []}
        self.has_chats, self.held_out_rule = False, BY_STRETCHES

    def __setattr__(self, name: str, value: Any) -> None:
        """A subclass may assign `train`, `val` and `test` later, as in `setup`. That clears the cached rows."""
        if name in PURPOSES or (name == "held_out_rule" and value != vars(self).get(name)):
            for read in CACHED:
                vars(self).pop(read, None)
        super().__setattr__(name, value)

    @property
    def has_val(self) -> bool:
        return self._val_fraction is not None or self.val not in (None, {})

    def encoder(
        self, tokenizer: Any, positions: int | None, max_completion_length: int, vocabulary_size: int = sys.maxsize
    ) -> PromptEncoder:
        limit, why = self._max_prompt_length, f"`max_prompt_length` is {self._max_prompt_length}"
        if positions is not None and (limit is None or limit + max_completion_length > positions):
            limit = positions - max_completion_length
            why = f"the model's {positions} positions leave {limit} for the prompt after `max_completion_length`"
            if limit < 1:
                raise ValueError(
                    f"`max_completion_length` is {max_completion_length}, so the model's {positions} positions leave no"
                    " tokens for the prompt. Lower `max_completion_length`."
                )
        template = ChatTemplate(tokenizer, self._chat_template_kwargs)
        return PromptEncoder(template, self._long_prompts, limit, why, vocabulary_size)

    def admit(
        self, split: str, encoder: PromptEncoder, seed: int, check: Callable[[Prompts], None] = lambda _: None
    ) -> int:
        """Reads and checks one split, and stores its prompts in `train_prompts` or `held_out`.

        `check` is called on each set, or on each block of a stream. Returns an upper bound on the prompts' length in
        tokens, or 0 if no bound is known.
        """
        if split == "train" and self.is_streaming:

            def admit_block(block: Prompts) -> Prompts:
                self.has_chats |= block.are_chats
                check(kept := encoder.admit(block)[0])
                return kept

            rows, name = self._train_and_held_out[0], name_of(self.train, "train")
            order = seed if self.shuffle else None
            self.train_prompts = PromptStream(rows, name, self._form, admit_block, order, folder_for(self.train))
            return encoder.limit or 0
        if not (admitted := {name: _admitted(prompts, encoder) for name, prompts in self._sets(split).items()}):
            raise ValueError(f"There is nothing to {PURPOSES[split]} on. Give PromptDataModule prompts as `{split}`.")
        sets = {name: prompts for name, (prompts, _) in admitted.items()}
        if split == "train":
            self.train_prompts = _as_one(sets)
            for stale in ("_curriculum", "fingerprint"):
                vars(self).pop(stale, None)
        else:
            self.held_out[split] = [
                HeldOutBatch(name, prompts, range(len(prompts))[start : start + self.prompts_per_step])
                for name, prompts in sets.items()
                for start in range(0, len(prompts), self.prompts_per_step)
            ]
        for prompts in sets.values():
            self.has_chats |= prompts.are_chats
            check(prompts)
        if split == "train" and self._curriculum:
            self._curriculum.weights(0)
        return max(longest for _, longest in admitted.values())

    @property
    def is_streaming(self) -> bool:
        return self.train is not None and not isinstance(self._train_and_held_out[0], dict)

    @cached_property
    def train_prompts(self) -> Any:
        """All training prompts, until `admit` sets the checked ones. DeepSpeed and checkpoints count them early."""
        return range(ENDLESS) if self.train is None or self.is_streaming else _as_one(self._train_and_held_out[0])

    @cached_property
    def fingerprint(self) -> int | None:
        """A checksum of the training prompts with their columns, or of a stream's first block."""
        prompts = self.train_prompts
        if isinstance(prompts, range):
            return None
        rows = prompts.first_block if self.is_streaming else prompts
        if len(rows) <= MOST_ROWS_FINGERPRINTED:
            return checksum(rows)
        # Reading a million rows again would double the startup time. So hash the known lengths, and a sample of rows.
        sets = rows.sets.values() if isinstance(rows, Mix) else [rows]
        lengths = [{"lengths": zlib.crc32(one.sizes.tobytes()), "images": one.images_checksum} for one in sets]
        return checksum([*lengths, *(rows[at] for at in range(0, len(rows), len(rows) // MOST_ROWS_FINGERPRINTED + 1))])

    @property
    def schedule(self) -> Schedule:
        """The prompt schedule. It depends on the seed and the objective of the module that the Trainer is running."""
        module: Any = self._attached_trainer.lightning_module
        iterations, steps = module.objective.num_iterations, module.objective.steps_per_rollout
        prompts, shuffle = self.train_prompts, self.shuffle and not self.is_streaming
        shares = []
        if self._weights and isinstance(prompts, Mix):
            total = sum(self._weights.values())
            shares = [(len(own), self._weights[name] / total) for name, own in prompts.sets.items()]
        options = self.prompts_per_step, iterations, shuffle, module.seed, steps
        return Schedule(len(prompts), *options, shares, self._curriculum)

    @override
    def train_dataloader(self) -> Tickets:
        accumulation = self._attached_trainer.accumulate_grad_batches
        return Tickets(self.schedule.steps_per_epoch * accumulation)

    @override
    def val_dataloader(self) -> list[Tickets]:
        if not self.held_out["val"]:
            warnings.filterwarnings("ignore", message="Total length of `list` across ranks is zero")
            return []
        return [self._tickets("val")]

    @override
    def test_dataloader(self) -> Tickets:
        return self._tickets("test")

    @override
    def predict_dataloader(self) -> Tickets:
        return self._tickets("test")

    def _tickets(self, split: str) -> Tickets:
        return Tickets(len(self.held_out[split]), [len(batch.indices) for batch in self.held_out[split]])

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the cached rows, so that a spawned process reads the files itself."""
        return {name: x for name, x in vars(self).items() if name not in CACHED} | {"held_out": {"val": [], "test": []}}

    @cached_property
    def _opened(self) -> dict[str, dict[str, Prompts]]:
        return {}

    @cached_property
    def _curriculum(self) -> Curriculum | None:
        return Curriculum(self._curriculum_fn, self.train_prompts) if self._curriculum_fn else None

    @cached_property
    def _train_and_held_out(self) -> tuple[Any, dict[str, Prompts]]:
        """The training sets by name (or a stream), and the rows that `val_fraction` holds out from each set."""
        # A DatasetDict counts as one source, which is refused later. Read as a mix, it would train on its test split.
        is_split = is_datasets_instance(self.train, "DatasetDict", "IterableDatasetDict")
        sources = {"": self.train} if is_split else _by_name(self.train)
        if self._form.fits(sources):
            raise TypeError(
                "`train` looks like a dict of columns, but a dict in `train` names several sets. To pass columns, use"
                " `datasets.Dataset.from_dict(...)`."
            )
        if self._weights:
            require_a_weight_for_each_set(self._weights, sources)
        rows = {name: open_source(source, "train", self._form, self._encoding) for name, source in sources.items()}
        if is_datasets_instance(rows.get(""), "IterableDataset"):
            if self._val_fraction is not None:
                raise ValueError(
                    "`val_fraction` does not work with a stream, whose length is unknown. Give `val` instead."
                )
            if self._curriculum_fn is not None:
                raise ValueError("A stream can only be read in order, so it cannot have a `curriculum`.")
            return rows[""], {}
        sets = {name: self._checked(rows[name], source, "train", name) for name, source in sources.items()}
        columns = list(dict.fromkeys(name for prompts in sets.values() for name in prompts.columns))
        for prompts in sets.values():
            prompts.columns = columns  # So that a reward gets None for a set that lacks its column.
        if self._val_fraction is None:
            return sets, {}
        held_out = {
            name: is_held_out(part_sizes(own), self._val_fraction, self.held_out_rule) for name, own in rows.items()
        }
        return (
            {name: prompts.select(~held_out[name]) for name, prompts in sets.items()},
            {name: prompts.select(held_out[name]) for name, prompts in sets.items()},
        )

    def _sets(self, split: str) -> dict[str, Prompts]:
        """The split's sets by name. A source that was not given in a dict has the name ""."""
        if split == "train":
            return self._train_and_held_out[0]
        if split == "val" and self._val_fraction:
            return self._train_and_held_out[1]
        if split not in self._opened:
            self._opened[split] = {
                name: self._checked(open_source(source, split, self._form, self._encoding), source, split, name)
                for name, source in _by_name(getattr(self, split)).items()
            }
        return self._opened[split]

    def _checked(self, rows: Any, source: Source, split: str, name: str) -> Prompts:
        argument = f"{split}[{name!r}]" if name else split
        if is_datasets_instance(rows, "IterableDataset"):
            raise TypeError(f"`{argument}` cannot be a stream. Pass some of its rows: `list(stream.take(200))`.")
        return Prompts(rows, name_of(source, argument), self._form)

    @property
    def _attached_trainer(self) -> L.Trainer:
        if self.trainer is None:
            raise RuntimeError("Give the Trainer the data module itself: `trainer.fit(module, datamodule=data)`.")
        return self.trainer


def _by_name(sources: Any) -> dict[str, Source]:
    if not isinstance(sources, dict):
        return {} if sources is None else {"": sources}
    return {str(name): source for name, source in sources.items()}


def _as_one(sets: Mapping[str, Prompts]) -> Prompts | Mix:
    return sets[""] if list(sets) == [""] else Mix(sets)


def _admitted(prompts: Prompts, encoder: PromptEncoder) -> tuple[Prompts, int]:
    kept, longest = encoder.admit(prompts)
    if not len(kept):
        raise ValueError(f"Every prompt of {prompts.name} is too long: {encoder.why}.")
    return kept, longest
