"""Images and suppressed tokens, in both engines, on real vLLM."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from lightning.pytorch.callbacks import LambdaCallback
from transformers import AutoModelForImageTextToText

from grpo_lightning import Sampling
from grpo_lightning.engines import VLLMEngine, VLLMServerEngine
from grpo_lightning.engines.server.client import ServerError
from tests import real_vllm, tiny, vision
from tests.ranks import RankFailure, on_ranks, spread
from tests.real_vllm import GAP, SMALL, SMALL_FLAGS, Server, assert_agrees, free_port, needs_vllm
from tests.rollout import talking
from tests.runs import hashed, prompts

pytestmark = needs_vllm

TRAIN = Path(__file__).parents[2] / "train.py"
UNSPLIT = {"do_image_splitting": False}
CONTENT = (
    "{% if m.content is string %}{{ m.content[:10] }}{% else %}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text[:10] }}{% endfor %}{% endif %}"
)
WHOLE_TOWER = {"train_vision_tower": True}
TOWER_ADAPTER = WHOLE_TOWER | {"peft_config": tiny.lora()}


@pytest.fixture(autouse=True, scope="module")
def _import_once():
    os.environ.update(real_vllm.ON_CPU)
    import vllm.model_executor.models.idefics3
    import vllm.v1.worker.cpu_worker  # noqa: F401
    from vllm import LLM  # noqa: F401


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    real_vllm.seeing_model().save_pretrained(folder)
    vision.processor("idefics3").save_pretrained(folder)
    return str(folder)


def train(source, engine, options=None, rows=None, **trainer_options):
    """Every step has the same images, so features that outlived a push would show."""
    data = prompts(rows or vision.rows(), prompts_per_step=4)
    return real_vllm.train(source, engine, options, data, **trainer_options)


def alone(work):
    return on_ranks(work, 1)[0]


def brighter():
    """A setting that changes the pixels and no token."""
    processor = vision.processor("idefics3")
    processor.image_processor.image_mean = (0.1, 0.1, 0.1)
    return processor


@pytest.mark.parametrize(
    ("options", "llm_options", "takes_adapter"),
    [
        (WHOLE_TOWER, {}, False),
        ({"peft_config": tiny.lora(), "processor_kwargs": UNSPLIT}, {}, True),
        (TOWER_ADAPTER, {"enable_lora": False}, False),
    ],
    ids=["trained tower", "adapter", "merged"],
)
def test_rows_with_none_one_and_several_images(folder, options, llm_options, takes_adapter):
    def run():
        engine = VLLMEngine(**SMALL, **llm_options)
        return *train(folder, engine, options), engine.takes_adapter, engine._loader.copies

    *outcome, adapter_only, copies = alone(run)
    assert_agrees(*outcome)
    assert (adapter_only, copies) == (takes_adapter, not takes_adapter)


def test_a_sharded_model_on_ranks_that_share_one_engine(folder):
    def run():
        return train(folder, VLLMEngine(tensor_parallel_size=2, **SMALL), WHOLE_TOWER, **spread("fsdp2"), max_steps=2)

    assert_agrees(*on_ranks(run)[0], expected_pushes=2)


@pytest.mark.parametrize("from_files", [False, True])
def test_a_processor_that_was_changed_in_memory(folder, from_files):
    def run():
        model = AutoModelForImageTextToText.from_pretrained(folder) if from_files else real_vllm.seeing_model()
        return train(model, VLLMEngine(folder if from_files else None, **SMALL), {"tokenizer": brighter()}, max_steps=1)

    assert_agrees(*alone(run), expected_pushes=1)


def test_the_checks_here_would_notice_stale_features(folder):
    def run():
        from vllm.v1.engine.llm_engine import LLMEngine

        def after_the_first_step(*_):
            LLMEngine.reset_encoder_cache = lambda self: None

        forgetting = [LambdaCallback(on_train_batch_end=after_the_first_step)]
        return train(folder, VLLMEngine(**SMALL), WHOLE_TOWER | {"max_logprob_gap": None}, callbacks=forgetting)[0][GAP]

    first, *later = alone(run)
    assert first < 1e-3 < 0.02 < min(later)


def test_a_vllm_that_makes_other_tokens_of_an_image_is_refused(folder):
    with pytest.raises(RankFailure, match=r"vLLM made 11 tokens of a prompt with images, and the trainer 37\. They"):
        alone(lambda: train(folder, VLLMEngine(mm_processor_kwargs=UNSPLIT, **SMALL)))


def test_an_adapter_that_changes_the_tower_is_refused_whether_it_is_trained_or_frozen(folder):
    message = "changes the vision tower, as in `model.vision_model.* `enable_lora=False`"
    with pytest.raises(RankFailure, match=message):
        alone(lambda: train(folder, VLLMEngine(**SMALL), TOWER_ADAPTER))
    tiny.trained_adapter(AutoModelForImageTextToText.from_pretrained(folder)).save_pretrained("adapter")
    with pytest.raises(RankFailure, match=message):
        alone(lambda: train("adapter", VLLMEngine(**SMALL)))


@pytest.mark.parametrize("lora", [None, tiny.lora()], ids=["full", "lora"])
def test_a_run_on_text_has_no_tower_in_vllm_and_suppresses_tokens(folder, lora):
    suppressed, seen = list(range(6, 30)), set()

    def recorded(completion_ids):
        seen.update(*completion_ids)
        return hashed(completion_ids)

    def run():
        engine = VLLMEngine(**SMALL)
        sampling = Sampling(num_generations=3, max_completion_length=6, temperature=1.5, suppress_tokens=suppressed)
        options = {"peft_config": lora, "sampling": sampling, "rewards": [recorded]}
        outcome = train(folder, engine, options, [tiny.chat(text) for text in tiny.PROMPTS[:4]])
        [names] = engine.llm.apply_model(lambda model: [name for name, _ in model.named_parameters()])
        return outcome, names, seen

    outcome, names, sampled = alone(run)
    assert_agrees(*outcome)
    assert {name.split(".")[1] for name in names if name.startswith("model.")} == {"text_model"}
    assert len(sampled) > 10
    assert not sampled & set(suppressed)


def episodes(engine, model):
    """A random model calls tools, because the vocabulary has whole calls as single tokens."""
    processor = vision.processor("idefics3")
    processor.tokenizer = vision.tokenizer(vocabulary=[talking.SWAPS.get(token, token) for token in vision.VOCABULARY])
    processor.tokenizer.chat_template = talking.TEMPLATE.replace("{{ m.content[:10] }}", CONTENT)
    likely = {tiny.END, *map(vision.VOCABULARY.index, "12ab")}
    others = sorted(set(range(len(vision.VOCABULARY))) - likely)
    sampling = replace(talking.SAMPLING, max_completion_length=40, stop_strings=["12"], suppress_tokens=others)
    processor.image_processor.do_image_splitting = False
    options = {"tokenizer": processor, "tools": [talking.double], "sampling": sampling}
    rows = [{"prompt": tiny.chat(str(seed)), "images": [vision.picture(seed)]} for seed in range(4)]
    return train(model, engine, options, rows, max_steps=1)[0]


def test_episodes_of_several_turns():
    log = alone(lambda: episodes(VLLMEngine(**SMALL), real_vllm.seeing_model()))
    assert max(log[GAP]) < 1e-3 < min(log["tools/call_frequency"])


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    """What `grpo-lightning serve` starts for a LoRA run with settings for the processor."""
    own, port = tmp_path_factory.mktemp("server"), free_port()
    engine = {"url": f"http://127.0.0.1:{port}", "max_model_len": 200, "serve_args": SMALL_FLAGS}
    options = {
        "model": folder,
        "rewards": ["grpo_lightning.rewards.last_number"],
        "peft_config": {"target_modules": "all-linear"},
        "processor_kwargs": UNSPLIT,
        "engine": {"class_path": "grpo_lightning.engines.VLLMServerEngine", "init_args": engine},
    }
    (own / "run.yaml").write_text(yaml.safe_dump({"model": options, "data": {"train": "elsewhere.jsonl"}}))
    started = Server([TRAIN, "serve", "--config", own / "run.yaml"], port, own / "server.log")
    try:
        yield started.wait()
    finally:
        started.kill()


@pytest.mark.parametrize("options", [WHOLE_TOWER, {"peft_config": tiny.lora()}], ids=["trained tower", "adapter"])
def test_a_server_takes_the_images(folder, server, options):
    engine = VLLMServerEngine(server.url)
    assert_agrees(*train(folder, engine, options | {"processor_kwargs": UNSPLIT}))
    assert engine.takes_adapter == ("peft_config" in options)


def test_a_server_takes_episodes_of_several_turns(folder, server):
    log = episodes(VLLMServerEngine(server.url), folder)
    assert max(log[GAP]) < 1e-3 < min(log["tools/call_frequency"])


def test_the_same_server_takes_a_run_on_text_with_suppressed_tokens(folder, server):
    sampling = Sampling(num_generations=3, max_completion_length=6, suppress_tokens=list(range(6, 30)))
    rows = [tiny.chat(text) for text in tiny.PROMPTS[:4]]
    assert_agrees(*train(folder, VLLMServerEngine(server.url), {"sampling": sampling}, rows))


def test_a_server_whose_processor_has_other_settings_is_refused_with_the_right_command(folder, server):
    with pytest.raises(ServerError, match=r"other values of \['do_image_splitting', 'image_mean'\]") as raised:
        train(folder, VLLMServerEngine(server.url), {"tokenizer": brighter()})
    assert """--mm-processor-kwargs '{"image_mean": [0.1, 0.1, 0.1]}'""" in str(raised.value)
