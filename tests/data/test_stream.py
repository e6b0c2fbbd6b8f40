from pathlib import Path

import datasets
import pytest

from grpo_lightning import Objective
from grpo_lightning.engines import TorchEngine
from tests import tiny
from tests.data.reading import admitted
from tests.ranks import on_ranks, spread
from tests.runs import Recorder, assert_identical, fit, grpo, prompts, saving, weights


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr("grpo_lightning.data.stream.BLOCK_ROWS", 4)


def stream(texts=tiny.PROMPTS):
    return datasets.Dataset.from_dict({"prompt": texts}).to_iterable_dataset()


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_pass_has_every_prompt_that_fits_once(shuffle):
    with pytest.warns(UserWarning, match="2 of 4 prompts are dropped"):
        rows = admitted(stream(), shuffle=shuffle, max_prompt_length=10, long_prompts="drop").train_prompts
    seen, short = [rows[at]["prompt"] for at in range(15)], [text for text in tiny.PROMPTS if len(text) < 10]
    assert all(sorted(seen[at : at + 5]) == sorted(short) for at in (0, 5, 10))
    assert (seen == short * 3) != shuffle
    assert [rows[at]["prompt"] for at in (12, 3, 7)] == [seen[12], seen[3], seen[7]]


@pytest.mark.parametrize("step", range(1, 6))
def test_resume_is_exact(step):
    def run(**options):
        module = grpo(objective=Objective(num_iterations=2))
        fit(module, prompts(stream()), max_steps=7, **options)
        return weights(module.model)

    assert_identical(run(**saving(every_n_train_steps=1)), run(ckpt_path=f"saved/{step}.ckpt"))


def test_two_ranks_see_the_prompts_that_one_does():
    def run(**options):
        return fit(grpo(rewards=[Recorder()]), prompts(stream()), max_steps=3, **options).logger["reward"]

    assert on_ranks(lambda: run(**spread("ddp")))[0] == pytest.approx(run())


def test_what_a_stream_cannot_do():
    with pytest.raises(ValueError, match="Set `max_steps`"):
        fit(grpo(), prompts(stream()), max_epochs=1)
    with pytest.raises(ValueError, match="Give `val` instead"):
        admitted(stream(), val_fraction=0.1)
    with pytest.raises(TypeError, match="`val` cannot be a stream"):
        admitted(["1"], stream())
    with pytest.raises(ValueError, match=r"row 5 .* has the prompt ''"):
        admitted(stream(["1"] * 5 + [""])).train_prompts[5]


def test_an_engine_that_overlaps_reads_a_stream_once(monkeypatch):
    def rows():
        starts.write_text(starts.read_text() + "x")
        yield from ({"prompt": str(number)} for number in range(99))

    monkeypatch.setattr("grpo_lightning.data.stream.BLOCK_ROWS", 4)
    starts, engine = Path("starts").resolve(), TorchEngine()
    starts.touch()
    engine.overlap = True
    fit(grpo(engine=engine, max_logprob_gap=None), prompts(datasets.IterableDataset.from_generator(rows)), max_steps=8)
    assert starts.read_text() == "x"
