import os
import subprocess
import sys

from tests.ranks import LOOPBACK

# The main thread keeps Python's lock from the collective to the exit, as it may by chance on a busy machine.
SCRIPT = """
import atexit, sys, types, torch, torch.distributed as dist
from grpo_lightning.distributed.ranks import Ranks

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
sys.setswitchinterval(60)
atexit._clear()
Ranks.of(types.SimpleNamespace(global_rank=0, world_size=2))
dist.all_reduce(torch.ones(2_000_000), async_op=True)
sum(range(10_000_000))
"""


def test_a_collective_just_before_the_exit_does_not_abort_the_process():
    ended = subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | LOOPBACK, capture_output=True, timeout=200)
    assert ended.returncode == 0, ended.stderr
