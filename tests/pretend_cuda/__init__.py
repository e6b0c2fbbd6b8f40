"""A pretend GPU, on which the code for CUDA runs with real numbers and under CUDA's rules.

    pretend_cuda.switch_on()  # For the rest of this process, so tests do it in one that they have forked.
    L.Trainer(accelerator="cuda", precision="bf16-mixed").fit(...)
    pretend_cuda.counts().launches

To torch, its tensors are ordinary CUDA tensors. Their memory is the host's, and the CPU's kernels compute them. It
works with torch's CPU and CUDA builds alike.

It refuses what CUDA refuses: tensors of two devices in one operator, a tensor on the host or on another rank's GPU in
a collective, and a wait for the device while a graph is captured. A graph holds addresses, and reads NaN from memory
that has been freed. It counts launches, waits and allocated bytes. It shows nothing of speed, of races between streams,
or of a real kernel's rounding and limits.
"""

import hashlib
import os
import shutil
import subprocess
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock

from tests.pretend_cuda import kernels, python_api

with suppress(ImportError):
    import bitsandbytes  # noqa: F401 (If it saw a GPU as it is imported, it would load its real CUDA kernels.)

# A process group with this backend takes CUDA tensors and no others, as one with NCCL does.
BACKEND = "cuda:gloo"
OBSTACLE = None if shutil.which("g++") else "The pretend GPU is compiled with g++, which is not installed."


class Counts(NamedTuple):
    """Since `switch_on`. `replayed` are the kernels inside graphs, each replay of which is one launch."""

    launches: int
    waits: int
    replayed: int
    allocated_bytes: int
    peak_bytes: int


def counts():
    return Counts(*torch.ops.pretend.counts())


@cache
def build():
    """Compile it, once for each torch, into the user's cache."""
    here, home = Path(__file__).parent, Path(torch.__file__).parent
    sources = b"".join((here / name).read_bytes() for name in ("operators.cpp", "runtime.h"))
    folder = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "grpo-lightning-tests").expanduser()
    library = folder / f"pretend-cuda-{torch.__version__}-{hashlib.sha256(sources).hexdigest()[:12]}.so"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not library.exists():
            draft = library.with_suffix(".partial")
            flags = ["-std=c++20", "-shared", "-fPIC", "-O1", f"-I{home}/include", f"-L{home}/lib"]
            subprocess.run(["g++", *flags, here / "operators.cpp", "-lc10", "-ltorch_cpu", "-o", draft], check=True)
            draft.replace(library)
    return library


def switch_on(devices=1, gigabytes=80, capability=(9, 0)):
    """Give this process `devices` GPUs. As a rank, it owns the one that LOCAL_RANK names."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Still no real GPU, and no name that ours could be taken for.
    torch.ops.load_library(build())
    generator = torch.Generator()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        kernels.register()
    torch.ops.pretend.switch_on(devices, int(os.environ.get("LOCAL_RANK", 0)), generator)
    python_api.replace(devices, gigabytes, capability, generator)
    torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its stand-ins for CUDA kernels.
    # Autograd may have counted the GPUs already, and found none. Leaving inference mode switches its threads on again.
    torch.autograd.grad = torch.autograd.set_multithreading_enabled(False)(torch.autograd.grad)
    torch.autograd.set_multithreading_enabled(False)
