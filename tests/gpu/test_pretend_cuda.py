"""The pretend GPU refuses what a real one refuses. Otherwise the other tests here would prove nothing."""

import pytest
import torch
import torch.distributed as dist

from tests import pretend_cuda
from tests.ranks import RankFailure


def ones(*size, device="cuda"):
    return torch.ones(size, device=device)


@pytest.mark.parametrize(
    "mixed",
    [
        lambda: ones(2) + torch.ones(2),
        lambda: torch.stack([ones(), torch.ones(())]),
        lambda: torch.ones(()).add_(ones()),
        lambda: torch.ones(2)[ones(1).long()],
        lambda: ones(2).gather(0, torch.zeros(1, dtype=torch.long)),
    ],
    ids=["sum", "stack", "written", "indexed", "gather"],
)
def test_devices_do_not_mix(gpu, mixed):
    def attempt():
        with pytest.raises(RuntimeError, match=r"same device|different from other tensors"):
            mixed()
        # A number and indices may come from the host.
        return (ones(3) * torch.tensor(2.0))[torch.tensor([0, 2])]

    assert gpu.run(attempt).tolist() == [2, 2]


def test_a_collective_takes_only_tensors_on_its_own_gpu(pretend):
    def reduce(device):
        torch.cuda.set_device(dist.get_rank())
        dist.all_reduce(total := ones(2, device=device))
        return total

    assert [total.tolist() for total in pretend.on_ranks(lambda: reduce("cuda"))] == [[2, 2], [2, 2]]
    with pytest.raises(RankFailure, match="No backend type associated with device type cpu"):
        pretend.on_ranks(lambda: reduce("cpu"))
    with pytest.raises(RankFailure, match="only tensors on this rank's own GPU"):
        pretend.on_ranks(lambda: reduce(f"cuda:{1 - dist.get_rank()}"))


def test_launches_waits_and_memory_are_counted(pretend):
    def count():
        values = ones(256)
        before = pretend_cuda.counts()
        (values.view(16, 16).T + 1).sum().item()
        after = pretend_cuda.counts()
        return [now - then for now, then in zip(after, before, strict=True)]

    counts = pretend_cuda.Counts(*pretend.run(count))
    assert counts == pretend_cuda.Counts(launches=3, waits=1, replayed=0, allocated_bytes=0, peak_bytes=4 * 257)


def test_a_graph_replays_its_addresses_and_numbers(gpu):
    def replay():
        values, factor, graph = ones(2), 2, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = values.add_(1) * factor
        after_capture, factor = values.tolist(), 100
        values.fill_(5)
        graph.replay()
        return after_capture, result.tolist()

    assert gpu.run(replay) == ([1, 1], [12, 12])


def test_a_capture_cannot_wait_for_the_device(pretend):
    def capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            ones().item()

    with pytest.raises(RankFailure, match="not permitted when stream is capturing"):
        pretend.run(capture)


def test_a_graph_does_not_keep_its_inputs_allocated(pretend):
    def replay():
        values, graph = ones(2**18), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = values.mul_(2)[0].clone()
        address, before = values.data_ptr(), torch.cuda.memory_allocated()
        values.untyped_storage().resize_(0)
        freed = before - torch.cuda.memory_allocated()
        graph.replay()
        values.untyped_storage().resize_(2**20)
        return freed, bool(result.isnan()), values.data_ptr() == address

    assert pretend.run(replay) == (2**20, True, True)
