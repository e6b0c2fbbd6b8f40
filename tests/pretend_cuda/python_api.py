"""The parts of `torch.cuda` that call CUDA directly, and what other libraries remember of there being no GPU."""

import sys
import uuid
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

pretend = torch.ops.pretend

# vLLM's CPU worker replaces these as it is imported, which an earlier test in the same process may have done.
REPLACED_BY_VLLM = {
    torch: ("Event", "Stream"),
    torch.accelerator: ("set_stream", "current_stream", "synchronize"),
    torch.Tensor: ("pin_memory", "record_stream"),
}
ORIGINALS = [(owner, name, getattr(owner, name)) for owner, names in REPLACED_BY_VLLM.items() for name in names]


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **known):
        return super().__new__(cls, **known or {"device": torch.device("cuda", _index(device))})


class Event(torch.Event):
    def __new__(cls, enable_timing=False, **_):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


class Graph:
    def replay(self):
        pretend.replay(self.number)

    def pool(self):
        return 0, 0


@contextmanager
def _capture(graph, *_, **__):
    pretend.empty_cache()
    graph.number = pretend.begin_capture()
    try:
        yield
    finally:
        pretend.end_capture()


@contextmanager
def _on_stream(stream):
    with stream or nullcontext():
        yield


def _index(device=None):
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    return torch.accelerator.current_device_index() if index is None else index


def _exchange_device(index):
    before = _index()
    if index >= 0:
        torch.accelerator.set_device_index(index)
    return before


def _giving(value):
    return lambda *_, **__: value


def replace(devices, gigabytes, capability, generator):
    for owner, name, original in ORIGINALS:
        setattr(owner, name, original)

    def properties(device=None):
        card = {"name": "Pretend GPU", "total_memory": gigabytes * 10**9, "multi_processor_count": 132}
        card |= {"memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
        return SimpleNamespace(**card, major=capability[0], minor=capability[1], uuid=uuid.UUID(int=_index(device)))

    def allocated(*_):
        return pretend.counts()[3]

    def peak(*_):
        return pretend.counts()[4]

    functions = {
        **dict.fromkeys(("is_available", "is_initialized"), _giving(True)),
        "_lazy_init": _giving(None),
        "empty_cache": pretend.empty_cache,
        "device_count": _giving(devices),
        "current_device": _index,
        "set_device": lambda device: _exchange_device(_index(device)),
        **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), _exchange_device),
        "get_device_properties": properties,
        "get_device_name": lambda device=None: properties(device).name,
        "get_device_capability": _giving(capability),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or capability >= (8, 0),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), allocated),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), peak),
        "reset_peak_memory_stats": lambda *_: pretend.reset_peak(),
        "mem_get_info": lambda *_: (gigabytes * 10**9 - allocated(), gigabytes * 10**9),
        "memory_stats": _giving({}),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), generator.manual_seed),
        "get_rng_state": lambda *_, **__: generator.get_state(),
        "set_rng_state": lambda state, *_, **__: generator.set_state(state),
        "get_rng_state_all": lambda: [generator.get_state()],
        "set_rng_state_all": lambda states: generator.set_state(states[0]),
        "Stream": Stream,
        "Event": Event,
        "stream": _on_stream,
        "set_stream": torch.accelerator.set_stream,
        "current_stream": lambda device=None: torch.accelerator.current_stream(_index(device)),
        "default_stream": lambda device=None: Stream(stream_id=0, device_index=_index(device), device_type=1),
        "synchronize": lambda device=None: torch.accelerator.synchronize(_index(device)),
        "CUDAGraph": Graph,
        "graph": _capture,
        "graph_pool_handle": _giving((0, 0)),
        "is_current_stream_capturing": pretend.is_capturing,
    }
    vars(torch.cuda).update(functions)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _giving(0)
    torch.accelerator.empty_cache = _giving(None)
    torch.backends.cuda.is_flash_attention_available = _giving(True)
    # With these off, nothing asks the real device whether it has the fused kernels of `scaled_dot_product_attention`.
    for name in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(False)
    torch._C._get_flash_sdp_enabled = _giving(True)  # What Python code reads. `kernels` has flash attention.
    _replace_storages()
    _tell_other_libraries()


def _replace_storages():
    """Copying a model makes storages, and FSDP2 resizes them."""
    base = torch._C.StorageBase

    def new(cls, *size, device=None, **options):
        if device is None or torch.device(device).type != "cuda":
            return base.__new__(cls, *size, **options | ({"device": device} if device else {}))
        return torch.empty(size or 0, dtype=torch.uint8, device=device).untyped_storage()

    def resize(storage, size):
        (pretend.resize_storage if storage.is_cuda else base.resize_)(storage, size)
        return storage

    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = new, resize


def _tell_other_libraries():
    if accelerator := sys.modules.get("deepspeed.accelerator"):
        from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator

        accelerator.set_accelerator(CUDA_Accelerator())
    if checks := sys.modules.get("transformers.utils.import_utils"):
        checks.is_torch_cuda_available.cache_clear()
