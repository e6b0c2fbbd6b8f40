"""Loads the policy and the frozen models as late as possible, when the Trainer's precision and strategy are known."""

import re
import warnings
from typing import Any, Self

import lightning as L
from lightning.pytorch.utilities import rank_zero_warn
from peft import PeftConfig
from torch import nn
from typing_extensions import override

from grpo_lightning._common.arguments import require_instance
from grpo_lightning._common.seeds import Stream, derive_seed
from grpo_lightning._compat.lightning import trainer_of
from grpo_lightning.checkpoint_io.schema import Saved
from grpo_lightning.checkpoint_io.weights import FROZEN_MODELS
from grpo_lightning.distributed import zero
from grpo_lightning.policy.loading import ModelSource, load_policy
from grpo_lightning.policy.longrope import short_limit
from grpo_lightning.policy.policy import Policy
from grpo_lightning.teachers import Teacher
from grpo_lightning.training.parts import Parts


class Models:
    """Holds the policy's source, and loads the policy on demand. `policy_options` are passed to `Policy`."""

    def __init__(
        self, source: ModelSource, peft_config: PeftConfig | None, trains_tower: bool | None, **policy_options: bool
    ) -> None:
        if trains_tower is not None:
            require_instance("train_vision_tower", trains_tower, bool)
            source.trains_tower = trains_tower
        if peft_config is not None:
            require_instance("peft_config", peft_config, PeftConfig)
        self.source, self.peft_config, self._policy_options = source, peft_config, policy_options
        self._policy: Policy | None = None
        self._trains_tower = trains_tower
        targets = str(getattr(peft_config, "target_modules", ""))
        source.is_language_model_alone = bool(re.search(r"(?<!language_)model\\?\.layers", targets))

    def continue_from(self, saved: Saved) -> None:
        """Adopt the model settings of a checkpoint. Call this before the model is loaded."""
        self.source.continue_from(saved["model_class"])
        if self._trains_tower is None:
            self.source.trains_tower = saved["trains_tower"] if self.source.built is None else None
        elif saved["trains_tower"] not in (None, self._trains_tower):
            raise ValueError(
                f"The checkpoint's run had `train_vision_tower={saved['trains_tower']}`, and that cannot change on"
                " resume. Set it back, or run `grpo-lightning export` and start a new run from the exported model."
            )
        self.source.has_long_rope |= bool(saved["text"] and saved["text"]["long_rope"])

    def expect(self, longest_sequence: int, is_fitting: bool) -> None:
        if is_fitting and self._trains_tower and self.source.vision is None:
            raise ValueError(
                "`train_vision_tower` is on, but no prompt has an image. Remove the option, or add prompts with"
                " images. In a stream, an image must appear among the first rows."
            )
        if (limit := short_limit(self.source.config)) and longest_sequence > limit:
            self.source.has_long_rope = True
            rank_zero_warn(
                f"A prompt and its completion may take {longest_sequence} tokens, so every sequence uses LongRoPE's"
                " long-context frequencies, as in vLLM. To use the short-context frequencies, keep the sum of"
                f" `max_prompt_length` and `max_completion_length` within {limit}."
            )

    def policy_of(self, module: Any) -> Policy:
        """The `Policy` around `module.model`, which is loaded first if needed.

        A user may replace `model` at any time.
        """
        if "model" not in dict(module.named_children()):
            with zero.loading_partitioned(trainer_of(module)):
                model = load_policy(self.source, self.peft_config, derive_seed(module.seed, Stream.ADAPTER))
            module.model = model
        if self._policy is None or self._policy.model is not module.model:
            self._policy = Policy(module.model, **self._policy_options)
        self._policy.is_long = self.source.has_long_rope
        if self.source.vision is not None:
            self._policy.expect_images(self.source.vision)
        return self._policy


def add_frozen_models(module: L.LightningModule, parts: Parts) -> list[nn.Module]:
    """Load the reward models and the teacher as submodules, so that every strategy moves and shards them."""
    teachers = [parts.teacher] if isinstance(parts.teacher, Teacher) and module.trainer.state.fn != "predict" else []
    with zero.loading_partitioned(module.trainer):
        models = [[one.load() for one in kind] for kind in (parts.rewards.models, teachers)]
    for name, own in zip(FROZEN_MODELS, models, strict=True):
        if own:
            setattr(module, name, _AlwaysEvaluating(own).eval())
            warnings.filterwarnings("ignore", message=r"Found \d+ module\(s\) in eval mode")
    return [model for own in models for model in own]


class _AlwaysEvaluating(nn.ModuleList):
    @override
    def train(self, mode: bool = True) -> Self:
        return super().train(False)
