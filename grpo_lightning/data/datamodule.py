"""The prompts of a run, and how many of them make a step."""

import codecs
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
from grpo_lightning.data.mix import Mix
from grpo_lightning.data.prompt_format import PromptFormat
from grpo_lightning.data.prompts import Prompts
from grpo_lightning.data.row_views import part_sizes
from grpo_lightning.data.rows import checksum
from grpo_lightning.data.schedule import Schedule, Tickets
from grpo_lightning.data.sources import PlainSource, folder_for, name_of, open_source
from grpo_lightning.data.stream import ENDLESS, PromptStream
from grpo_lightning.policy.chat_template import ChatTemplate

# The command line reads these types. Their quoted names are looked up in this file, where the constructor is.
# Without Path it would read a data file as a config, and with Path any earlier it would write a list as one string.
Source: TypeAlias = Union[PlainSource, "datasets.Dataset", "datasets.IterableDataset", Path]
Sources: TypeAlias = Union[PlainSource, "datasets.Dataset", "datasets.IterableDataset", dict[str, Source], Path, None]
CACHED = ("_train_and_held_out", "_opened", "train_prompts", "_curriculum", "fingerprint")
MOST_ROWS_FINGERPRINTED = 20_000
PURPOSES = {"train": "train", "val": "validate", "test": "test or predict"}


class HeldOutBatch(NamedTuple):
    """`name` is that of the validation or test set, or "" if there is only one."""

    name: str
    prompts: Prompts
    indices: range


@explains_unknown_options
class PromptDataModule(L.LightningDataModule):
    """Prompts for `GRPOModule`.

    Args:
        train: The training prompts: a JSONL, JSON, CSV, TSV, xlsx, Parquet or Feather file, a glob, a folder, a hub id,
            a `HubDataset`, a list of any of those, a list of rows, a DataFrame, a data set from `datasets` or torch, or
            a built-in task. Or several such sets by name, each of which gets its own metrics. A prompt is a string or
            a list of chat messages. Its images are in `images` or `image`. A row's other columns go to the rewards.
        val: Held-out prompts, in the same forms.
        prompts_per_step: Prompts in one optimizer step, over all ranks and whatever the gradient accumulation.
        shuffle: Visit the prompts in a new order each epoch, which follows from the module's seed.
        test: Prompts for `Trainer.test` and `Trainer.predict`, in the same forms as `val`.
        prompt_column: The column that holds the prompt. By default `prompt`, or else `messages`.
        prompt_template: The prompt as text in which `{name}` stands for a column.
        system_prompt: Make each prompt a chat that opens with this system message.
        chat: Make each string a user's message, so that it goes through the model's chat template.
        chat_template_kwargs: Passed to the chat template, such as `enable_thinking`.
        val_fraction: Hold this share of `train` out for validation: the same rows under every seed.
        max_prompt_length: The most tokens in a prompt. The model's positions set a limit too.
        long_prompts: What becomes of a longer one: "refuse" the data, "drop" the row, or "truncate" its start.
        encoding: That of any text file that is not Unicode, such as "cp1251".
        weights: How much of the training each named set in `train` gets. By default, as much as it has prompts.
        curriculum: A function of the step and the training prompts' columns, which returns a weight for each prompt.
        fetch_image_urls: Fetch the images that rows give as http or https URLs. Otherwise such a row is refused.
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
                    "Give either `val`, or `val_fraction` and the `train` that it is a share of, not both."
                )
        if encoding is not None:
            codecs.lookup(encoding)
        for name, weight in (weights or {}).items():
            require_number(f"weights[{name!r}]", weight, above=0)
        if curriculum is not None and not (callable(curriculum) and shuffle):
            raise ValueError("`curriculum` must be a function, and needs `shuffle`, because it chooses at random.")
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
        """A subclass may assign `train`, `val` and `test` later, as in `setup`. They are then read anew."""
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
            why = f"the model's {positions} positions leave {limit} beside `max_completion_length`"
            if limit < 1:
                raise ValueError(f"Lower `max_completion_length`: {why}.")
        template = ChatTemplate(tokenizer, self._chat_template_kwargs)
        return PromptEncoder(template, self._long_prompts, limit, why, vocabulary_size)

    def admit(
        self, split: str, encoder: PromptEncoder, seed: int, check: Callable[[Prompts], None] = lambda _: None
    ) -> int:
        """Read and check `train_prompts`, or a split of `held_out`.

        Each set, or block of a stream, also goes to `check`. Returns a length that no prompt exceeds, or else 0.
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
        """What `admit` left. Outside of `fit`, where DeepSpeed and checkpoints ask how many there are, all."""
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
        # Reading a million rows again would double the time to start. Their lengths are known already.
        sets = rows.sets.values() if isinstance(rows, Mix) else [rows]
        lengths = [{"lengths": zlib.crc32(one.sizes.tobytes()), "images": one.images_checksum} for one in sets]
        return checksum([*lengths, *(rows[at] for at in range(0, len(rows), len(rows) // MOST_ROWS_FINGERPRINTED + 1))])

    @property
    def schedule(self) -> Schedule:
        """The schedule under the module that the Trainer is running."""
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
        """A spawned process reads the files for itself."""
        return {name: x for name, x in vars(self).items() if name not in CACHED} | {"held_out": {"val": [], "test": []}}

    @cached_property
    def _opened(self) -> dict[str, dict[str, Prompts]]:
        return {}

    @cached_property
    def _curriculum(self) -> Curriculum | None:
        return Curriculum(self._curriculum_fn, self.train_prompts) if self._curriculum_fn else None

    @cached_property
    def _train_and_held_out(self) -> tuple[Any, dict[str, Prompts]]:
        """The sets to train on, or else a stream, and what `val_fraction` takes from each."""
        # A DatasetDict is refused as one source. As a mix, it would be trained on with its test split.
        is_split = is_datasets_instance(self.train, "DatasetDict", "IterableDatasetDict")
        sources = {"": self.train} if is_split else _by_name(self.train)
        if self._form.fits(sources):
            raise TypeError("A dict in `train` names several sets. Give columns as `datasets.Dataset.from_dict(...)`.")
        if self._weights and self._weights.keys() != sources.keys():
            raise ValueError(f"`weights` names {list(self._weights)}. Give `train` as a dict with just those names.")
        rows = {name: open_source(source, "train", self._form, self._encoding) for name, source in sources.items()}
        if is_datasets_instance(rows.get(""), "IterableDataset"):
            if self._val_fraction is not None:
                raise ValueError("A stream has no length to take `val_fraction` of. Give `val` instead.")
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
        """By name, which is "" if there is only one."""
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
            raise TypeError(f"`{argument}` cannot be a stream. Give a part of it: `list(stream.take(200))`.")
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
