"""vLLM in the trainer's own process."""

import copy
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from typing_extensions import override

from grpo_lightning._common.arguments import require_integer, require_number
from grpo_lightning._common.models import causal_lm, class_name, quantization_of
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.engines import vllm_images as images
from grpo_lightning.engines import vllm_rules as rules
from grpo_lightning.engines.ending import Ending
from grpo_lightning.engines.protocol import Completion, Engine, Request
from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.engines.vllm_launch import launch
from grpo_lightning.engines.vllm_weights import WeightLoader
from grpo_lightning.weight_sync.adapter import MERGE_INSTEAD, Adapter, adapter_rank_limit
from grpo_lightning.weight_sync.buckets import Buckets, keeps_head_tied
from grpo_lightning.weight_sync.receiver import WeightReceiver
from grpo_lightning.weight_sync.towers import towers

# Users may not set these options, because with other values vLLM would not sample from the policy.
FIXED_OPTIONS = ("logprobs_mode", "generation_config", "distributed_executor_backend", "pipeline_parallel_size")
# A process can run only one vLLM, so starting an engine shuts down the vLLM of every engine in this set.
_RUNNING: "WeakSet[VLLMEngine]" = WeakSet()


class VLLMEngine(Engine, WeightReceiver):
    """Generates with vLLM inside the trainer's process, on the GPUs that train ("colocated").

    Each rank, or each tensor-parallel group of ranks, runs one vLLM. `GRPOModule` keeps vLLM's weights up to date. In
    another LightningModule, add the `VLLMWeightSync` callback for that.

    ```python
    engine = VLLMEngine(gpu_memory_utilization=0.4)
    module = GRPOModule("Qwen/Qwen2.5-7B-Instruct", rewards=[my_reward], engine=engine)
    ```

    Args:
        model: A hub id or folder for vLLM to load at the start. By default vLLM is built from the policy's config. In
            both cases it gets the policy's weights before it generates.
        gpu_memory_utilization: The fraction of each GPU's memory that vLLM takes.
        tensor_parallel_size: How many consecutive ranks share one vLLM. It must divide the number of ranks.
        max_model_len: The most tokens in a prompt and its completion together. The default is what the run needs.
        enable_sleep_mode: Free vLLM's GPU memory between generations, and keep its weights in CPU memory meanwhile.
        llm_options: Other keyword arguments, which are passed to `vllm.LLM`. In YAML they go under `dict_kwargs`.

    Attributes:
        llm: The `vllm.LLM`. It is None until a Trainer has started.
    """

    is_the_policy = False
    renormalises = takes_images = True
    _stays_awake = False

    def __init__(
        self,
        model: str | None = None,
        gpu_memory_utilization: float = 0.3,
        tensor_parallel_size: int = 1,
        max_model_len: int | None = None,
        enable_sleep_mode: bool = False,
        **llm_options: Any,
    ) -> None:
        require_number("gpu_memory_utilization", gpu_memory_utilization, above=0, maximum=1)
        require_integer("tensor_parallel_size", tensor_parallel_size, minimum=1)
        if fixed := [name for name in FIXED_OPTIONS if name in llm_options]:
            raise ValueError(
                f"VLLMEngine sets the options {fixed} itself, so that vLLM samples from the policy. Leave them out."
            )
        self._name, self._group_size, self._sleeps = model, tensor_parallel_size, enable_sleep_mode
        self._max_model_len, self._memory_share = max_model_len, gpu_memory_utilization
        self._llm_options = dict(llm_options)
        self._needed_length: int | None = None
        self._base_options: Mapping[str, Any] = {}
        self._asleep: set[str] = set()
        self._adapter: Any = None
        self._model: nn.Module | None = None
        self._ranks = Ranks()
        self.llm: Any = None

    @override
    def expect(self, sampling: Sampling, longest_sequence: int) -> None:
        self._needed_length = longest_sequence
        rules.check_can_suppress(sampling)
        rules.check_length(longest_sequence, self._max_model_len or longest_sequence)

    @override
    def locate_base(self, options: Mapping[str, Any]) -> None:
        self._base_options = options

    @override
    def generate(self, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int]) -> list[Completion]:
        self.refresh()
        # The ranks of a group run one engine in lockstep, so each submits all of the group's requests.
        place = self._ranks.rank % self._group_size
        first = self._ranks.rank - place
        shares = self._ranks.gather(list(requests))[first:][: self._group_size] if self._group_size > 1 else [requests]
        completions = self._complete([request for share in shares for request in share], sampling, stop_ids)
        if not self._stays_awake:
            self._sleep()
        counts = [sum(len(request.seeds) for request in share) for share in shares]
        return list(islice(completions, sum(counts[:place]), sum(counts[: place + 1])))

    @override
    @contextmanager
    def multi_turn(self) -> Iterator[None]:
        """Keep vLLM awake between turns, because sleeping empties the prefix cache that holds the earlier turns."""
        self._stays_awake = True
        try:
            yield
        finally:
            self._stays_awake = False
        if "weights" not in self._asleep:
            self._sleep()

    def _sleep(self) -> None:
        if self._sleeps:
            self.llm.sleep(level=1)
            self._asleep = {"weights", "kv_cache"}

    def _complete(self, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int]) -> list[Completion]:
        from vllm import SamplingParams

        if not requests:
            return []
        rules.check_length(rules.longest(requests, sampling), self.llm.model_config.max_model_len)
        ending = Ending(stop_ids, sampling, self.tokenizer)
        pairs = [(request, seed) for request in requests for seed in request.seeds]
        prompts = [dict(own) for request in requests for own in [self._prompt(request)] * len(request.seeds)]
        options = [
            SamplingParams(**rules.sampling_parameters(*pair, sampling, ending), detokenize=bool(ending.strings))
            for pair in pairs
        ]
        with self._awake("weights", "kv_cache"):
            answers = self.llm.generate(prompts, options, lora_request=self._adapter, use_tqdm=False)

        completions = []
        for (request, _), answer in zip(pairs, answers, strict=True):
            images.check_same_prompt(request, answer.prompt_token_ids)
            (output,) = answer.outputs
            logprobs = [top[token].logprob for token, top in zip(output.token_ids, output.logprobs, strict=True)]
            completions.append(rules.completion(request, list(output.token_ids), logprobs, sampling, ending))
        return completions

    def _prompt(self, request: Request) -> dict[str, Any]:
        token_ids, pictures = images.vllm_prompt(request, self.vision)
        return {"prompt_token_ids": token_ids} | ({"multi_modal_data": {"image": pictures}} if pictures else {})

    @override
    def start(self, model: nn.Module, dtype: torch.dtype, ranks: Ranks) -> None:
        if self.llm is not None:
            if model is not self._model or ranks != self._ranks:
                raise ValueError(
                    "This VLLMEngine was started for another model or other ranks. Create a new VLLMEngine for this"
                    " run."
                )
            # If this has changed, vLLM must restart, because it builds a vision tower only for a run with images.
            if self.reads_images == (self.vision is not None):
                return
        if ranks.size % self._group_size:
            raise ValueError(f"`tensor_parallel_size` {self._group_size} must divide the {ranks.size} ranks.")
        rules.check_can_reload(model, on_cpu=causal_lm(model).device.type == "cpu")
        rules.check_can_quantize(model)
        self._model, self._ranks, self._device = model, ranks, causal_lm(model).device
        self._folder = tempfile.TemporaryDirectory(prefix="grpo-lightning-")
        options = self._options(model, dtype)
        if options["enable_lora"] and self._device.type == "cuda":
            rules.check_lora_dtype(options["dtype"])
        if ranks.size > 1:
            os.environ.update(RANK=str(ranks.rank), WORLD_SIZE=str(ranks.size))
            os.environ.setdefault("LOCAL_RANK", str(self._device.index or 0))
        if self._device.type == "cuda" and self._device.index != int(os.environ["LOCAL_RANK"] if ranks.size > 1 else 0):
            raise ValueError(
                "Colocated vLLM always takes the first visible GPUs. Choose GPUs with CUDA_VISIBLE_DEVICES, not with"
                " a list in the Trainer's `devices`."
            )
        # For example after a notebook's cell is run again. The other engine restarts if it is used again.
        for other in _RUNNING:
            other.llm, other._adapter, other._asleep = None, None, set()
        self.llm = launch(options, self._device)
        _RUNNING.add(self)
        config = self.llm.model_config
        self.dtype, self.ties_head = config.dtype, getattr(config.hf_config, "tie_word_embeddings", False)
        self.takes_adapter = options["enable_lora"] and adapter_rank_limit(model) is not None
        self.has_base, is_blank = False, options.get("load_format") == "dummy"
        if config.multimodal_config is not None:
            self.modalities = images.modalities(config.multimodal_config.get_limit_per_prompt)
        self.reads_images = self.vision is not None
        # Only a probe with an image shows whether the tower's weights were copied.
        self._copy_probe = rules.PROBE if self.vision is None else images.probe(self.vision)
        can_probe = (
            self.vision is None or rules.longest([self._copy_probe], rules.PROBE_SAMPLING) <= config.max_model_len
        )
        self._loader = WeightLoader(ranks, may_copy=is_blank and can_probe and not options["enable_lora"])

    def _options(self, model: nn.Module, dtype: torch.dtype) -> dict[str, Any]:
        base, rank_limit = causal_lm(model), adapter_rank_limit(model)
        with_lora = self._llm_options.get("enable_lora", rank_limit is not None)
        options: dict[str, Any] = {
            "dtype": rules.engine_dtype(model, dtype, self._device.type == "cuda", with_lora),
            "gpu_memory_utilization": self._memory_share,
            "tensor_parallel_size": self._group_size,
            "max_model_len": self._max_model_len or self._needed_length,
            # On a CPU, sleeping only writes a log line.
            "enable_sleep_mode": self._sleeps and self._device.type != "cpu",
            "enable_lora": with_lora,
            "max_lora_rank": rank_limit or 16,
            "enable_extensible_kv_cache": False,  # That option would cap torch's allocator for the trainer too.
            "skip_tokenizer_init": True,
            "logprobs_mode": "processed_logprobs",
            "generation_config": "vllm",
            "distributed_executor_backend": "external_launcher" if self._ranks.size > 1 else "uni",
        }
        if (tokenizer := self.vision.processor.tokenizer if self.vision else self.tokenizer) is not None:
            (self.tokenizer or tokenizer).save_pretrained(folder := f"{self._folder.name}/tokenizer")
            options |= {"skip_tokenizer_init": False, "tokenizer": folder}
        if self.vision is not None:
            options |= {"limit_mm_per_prompt": dict(images.ONLY_IMAGES), "mm_processor_kwargs": self.vision.options}
        elif towers(model) or self._name:  # The files may hold a tower that the policy's class leaves out.
            options["language_model_only"] = True
        if method := quantization_of(model).get("quant_method"):
            options["quantization"] = method
        elif self._name is None and not _needs_its_files(base, has_processor=self.vision is not None):
            # Start with dummy weights. The first push replaces them, so a model that exists only in memory works too.
            config = copy.deepcopy(base.config)
            config.architectures = [class_name(base)]
            config.tie_word_embeddings = keeps_head_tied(model)
            if self.vision is not None:
                self.vision.processor.save_pretrained(self._folder.name)
            config.save_pretrained(self._folder.name)
            return options | {"model": self._folder.name, "load_format": "dummy"} | self._llm_options
        options |= rules.format_options(model)
        if not keeps_head_tied(model) and getattr(base.config, "tie_word_embeddings", False):
            options |= {"hf_overrides": {"tie_word_embeddings": False}, "load_format": "dummy"}
        if self._name is None:
            options |= rules.file_options(self._base_options)
        name = self._name or base.name_or_path
        if self.vision is not None:
            changed = images.changed_settings(self.vision.processor, name, {} if self._name else self._base_options)
            options["mm_processor_kwargs"] = changed | self.vision.options
        return options | {"model": name} | self._llm_options

    @override
    def load_weights(self, stream: Buckets) -> None:
        with self._awake("weights"):
            self._loader.load(self.llm, stream, partial(self._probe, self._copy_probe))
            # A reload drops the cached image features, but vLLM's scheduler would still expect them.
            self.llm.llm_engine.reset_encoder_cache()

    def _probe(self, request: Request = rules.PROBE) -> list[Completion]:
        self.reset_prefix_cache()
        self.llm.llm_engine.reset_encoder_cache()
        return self._complete([request], rules.PROBE_SAMPLING, frozenset())

    @override
    def load_adapter(self, adapter: Adapter) -> None:
        if self._adapter is None:
            rules.check_adapter_applied(adapter, self._swap_adapter, self._probe)
        self._swap_adapter(adapter)

    def _swap_adapter(self, adapter: Adapter) -> None:
        """Load the adapter under a new id, because vLLM keeps the old weights for an id that it has seen."""
        from vllm.lora.request import LoRARequest

        previous = self._adapter
        number = previous.lora_int_id + 1 if previous else 1
        folder = Path(self._folder.name, f"adapter-{number}")
        adapter.save(folder)
        self._adapter = LoRARequest(f"{rules.ADAPTER_NAME}-{number}", number, str(folder))
        with self._awake("weights"):
            try:
                self.llm.llm_engine.add_lora(self._adapter)
            except ValueError as error:
                raise ValueError(f"vLLM cannot apply this adapter: {error!s:.600}. {MERGE_INSTEAD}") from error
        if previous:
            shutil.rmtree(previous.lora_path)

    @override
    def reset_prefix_cache(self) -> None:
        if not self.llm.reset_prefix_cache():
            raise RuntimeError(
                "vLLM could not clear its prefix cache. Let other requests to `engine.llm` finish first."
            )

    @contextmanager
    def _awake(self, *parts: str) -> Iterator[None]:
        """Wake the given parts of vLLM, and turn off the trainer's autocast, which would change vLLM's dtypes."""
        if tags := sorted(self._asleep.intersection(parts)):
            torch.cuda.empty_cache()
            self.llm.wake_up(tags=tags)
            self._asleep -= set(tags)
        with torch.autocast(self._device.type, enabled=False):
            yield


def _needs_its_files(model: Any, has_processor: bool) -> bool:
    """Whether vLLM must load from the model's original files, to find remote code or a vision processor."""
    lacks_processor = hasattr(model.config, "vision_config") and not has_processor
    return hasattr(model.config, "auto_map") or (lacks_processor and bool(model.name_or_path))
