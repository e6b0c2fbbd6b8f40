"""Prompts with images, against an oracle that feeds one sequence with its pixels at a time."""

import gc
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForImageTextToText

from grpo_lightning import GRPOModule, Objective, RewardModel, Sampling
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.engines import TorchEngine
from grpo_lightning.policy.paths import FAST
from grpo_lightning.rewards.reward_set import RewardSet
from tests import tiny, vision
from tests.image_runs import seeing
from tests.oracle import Oracle
from tests.ranks import SHARDED
from tests.runs import (
    LEARNING_RATE,
    TOLERANCE,
    assert_identical,
    fit,
    grpo,
    hashed,
    prompts,
    saving,
    update_error,
    weights,
)
from tests.test_layouts import check_same_as_one_process

OFF_POLICY = Objective(beta=0.1, num_iterations=2, epsilon=0.05, epsilon_high=0.1)


def watch_tower(module, monkeypatch):
    """How many images Gemma 3's tower gets in each call. The reference's is of the same class."""
    kind, seen = type(module.model.model.vision_tower), []
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *x, **y: seen.append(len(y["pixel_values"])) or forward(*x, **y))
    return seen


def check_against_oracle(family="idefics3", **options):
    module, recorder = seeing(family, objective=OFF_POLICY, **options)
    oracle, start = Oracle(module.model, module.objective, module.sampling, LEARNING_RATE), weights(module.model)
    fit(module, prompts(vision.rows(), prompts_per_step=4))
    oracle.train(*recorder.rollouts[0])
    assert update_error(start, weights(module.model), weights(oracle.policy)) < TOLERANCE
    return module, start


@pytest.mark.parametrize("trains_tower", [False, True])
@pytest.mark.parametrize("family", vision.FAMILIES)
def test_every_family_equals_the_oracle_on_the_fast_path(family, trains_tower, caplog):
    module, start = check_against_oracle(family, train_vision_tower=trains_tower, gradient_checkpointing=trains_tower)
    assert module._policy.path is FAST
    assert [record for record in caplog.records if record.name.startswith("grpo_lightning")] == []
    moved = [name for name, weight in weights(module.model).items() if not torch.equal(weight, start[name])]
    assert any("vis" in name for name in moved) == trains_tower


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_and_on_the_plain_path(family):
    check_against_oracle(family, fast_path=False)


@pytest.mark.parametrize("trains_tower", [False, True])
@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_lora_leaves_the_base_and_a_frozen_tower_alone(family, trains_tower):
    module, start = check_against_oracle(family, peft_config=tiny.lora(), train_vision_tower=trains_tower)
    assert any("vis" in name for name in start) == trains_tower
    frozen = weights(module.model, trainable=False)
    base = [weight for name, weight in frozen.items() if "lora_" not in name]
    assert all(map(torch.equal, base, vision.model(family).parameters()))


@pytest.mark.parametrize(("trains_tower", "passes"), [(False, 1), (True, 3)])
def test_the_tower_sees_an_image_once_a_pass_or_once_a_rollout(trains_tower, passes, monkeypatch):
    sampling = Sampling(num_generations=4, max_completion_length=4)
    module, _ = seeing("gemma3", objective=Objective(beta=0.1), sampling=sampling, train_vision_tower=trains_tower)
    seen = watch_tower(module, monkeypatch)
    fit(module, prompts(vision.rows()[2:], prompts_per_step=2), max_steps=1, accumulate_grad_batches=1)
    in_probe = 3 if trains_tower else 2
    assert sum(seen) == in_probe + 3 * passes


def test_a_frozen_towers_features_go_with_their_rollout():
    module, _ = seeing(train_vision_tower=False)
    module._parts.rewards = RewardSet([hashed])
    fit(module, prompts(vision.rows()[:1], prompts_per_step=1), max_steps=6)
    gc.collect()
    assert len(module._policy.tower._kept) == 1


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_a_model_that_is_given_by_name_brings_its_processor_and_a_frozen_tower(family):
    module = grpo(vision.saved(family, "base"))
    fit(module, prompts(vision.rows()))
    assert not [name for name in weights(module.model) if "vis" in name or "projector" in name or "connector" in name]


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_a_processor_with_a_part_for_videos_loads_without_torchvision(family):
    log = fit(grpo(vision.saved(family, "base")), prompts(vision.rows()), max_steps=1).logger
    assert len(log["loss"]) == 1


def test_processor_kwargs_reach_the_processor():
    def image_tokens(**options):
        module = grpo(vision.saved("idefics3", "base"), processor_kwargs=options)
        fit(module, prompts(vision.rows()[:1]), max_steps=1)
        return module._queue.current.samples[0].prompt_ids.count(vision.IMAGE)

    assert (image_tokens(), image_tokens(do_image_splitting=False)) == (20, 4)
    with pytest.raises(ValueError, match=r"`processor_kwargs` has \['do_splitting'\], but .* 'do_image_splitting'"):
        image_tokens(do_splitting=False)


def test_suppressed_tokens_are_checked_against_the_vocabulary():
    with pytest.raises(ValueError, match="`suppress_tokens` has the id 24, but the model has 24 tokens"):
        fit(grpo(sampling=Sampling(max_completion_length=4, suppress_tokens=(1, 24))))


@pytest.mark.parametrize("bias", [9, 1000])
def test_placeholders_are_never_sampled(bias):
    model, reserved = vision.model("qwen3_vl"), [vision.IMAGE, vision.VIDEO]
    biases = torch.zeros(len(vision.VOCABULARY)).index_fill(0, torch.tensor(reserved), bias)
    model.lm_head.bias = torch.nn.Parameter(biases)
    module, recorder = seeing("qwen3_vl", model)
    fit(module, prompts(vision.rows()))
    written = {token for _, completions, _ in recorder.rollouts for own in completions for token in own}
    assert len(written) > 10
    assert not written & set(reserved)


@pytest.mark.parametrize("strategy", ["ddp", *SHARDED])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", {}),
        ("qwen3_vl", {"train_vision_tower": True, "gradient_checkpointing": True}),
        ("gemma3", {"train_vision_tower": True, "peft_config": tiny.lora(target_modules=["v_proj"])}),
        ("idefics3", {"train_vision_tower": True, "fast_path": False}),
    ],
    ids=["frozen", "trained", "lora", "plain"],
)
def test_ranks_of_which_one_has_no_image(strategy, family, options):
    folder, sampling = vision.saved(family, "base"), Sampling(num_generations=2, max_completion_length=4)
    engine = {"engine": TorchEngine(ds3_gather_for_generation=bool(options))}
    check_same_as_one_process(
        strategy,
        lambda: grpo(folder, objective=Objective(beta=0.1), sampling=sampling, **options | engine),
        lambda: prompts([vision.rows()[at] for at in (2, 1, 1, 1, 0, 2)], prompts_per_step=2, shuffle=False),
        steps=3,
        case=(family, str(options)),
        accumulate_grad_batches=1,
    )


@pytest.mark.parametrize("trains_tower", [False, True])
def test_a_run_resumes_exactly_from_inside_a_reused_rollout(trains_tower):
    folder = vision.saved("qwen3_5", "base")

    def run(**options):
        module = grpo(folder, objective=OFF_POLICY, train_vision_tower=trains_tower)
        fit(module, prompts(vision.rows()), max_steps=3, **options)
        return weights(module.model)

    whole = run(**saving(every_n_train_steps=1))
    assert_identical(run(ckpt_path="saved/1.ckpt"), whole)
    assert_identical(weights(GRPOModule.load_from_checkpoint("saved/3.ckpt", rewards=[hashed]).model), whole)


def test_an_environment_adds_its_text_to_a_prompt_with_images():
    class Environment:
        def reset(self, **_):
            return "42"

    module, recorder = seeing(environment_factory=Environment)
    oracle, start = Oracle(module.model, module.objective, module.sampling, LEARNING_RATE), weights(module.model)
    fit(module, prompts(vision.rows(), prompts_per_step=4), max_steps=1)
    inputs = recorder.rollouts[0][0]
    assert all("42<end>" in module.tokenizer.decode(one["input_ids"][0]) for one in inputs)
    oracle.train(*recorder.rollouts[0])
    assert update_error(start, weights(module.model), weights(oracle.policy)) < TOLERANCE


def test_a_reward_that_edits_its_images_changes_nothing():
    def shrinking(completion_ids, images):
        for image in (image for own in images for image in own):
            image.thumbnail((16, 16))
        return hashed(completion_ids)

    modules = [grpo(vision.model(), [one], tokenizer=vision.processor("idefics3")) for one in (shrinking, hashed)]
    for module in modules:
        fit(module, prompts(vision.rows()), max_steps=1)
    assert_identical(*(weights(module.model) for module in modules))


@pytest.mark.parametrize(("accumulation", "most"), [(2, 12), (4, 15)])
def test_a_reference_sees_an_image_once_however_its_group_is_cut(accumulation, most, monkeypatch):
    sampling = Sampling(num_generations=4, max_completion_length=4)
    module, _ = seeing("gemma3", objective=Objective(beta=0.1), sampling=sampling)
    seen = watch_tower(module, monkeypatch)
    fit(module, prompts(vision.rows()[2:], prompts_per_step=2), max_steps=1, accumulate_grad_batches=accumulation)
    assert 12 <= sum(seen) <= most


def test_a_streams_first_image_may_come_late(monkeypatch):
    monkeypatch.setattr("grpo_lightning.data.stream.BLOCK_ROWS", 2)
    vision.picture(0).save("a.png")
    rows = [{"prompt": "1+2", "image": image} for image in (None, None, "a.png", "a.png")]
    module = grpo(vision.saved("idefics3", "base"), max_logprob_gap=1e-4)
    fit(module, prompts(Dataset.from_list(rows).to_iterable_dataset(), prompts_per_step=2, shuffle=False, chat=True))
    assert vision.IMAGE in module._queue.current.samples[0].prompt_ids


def test_a_built_model_whose_tower_was_trained_is_loaded_and_resumed_by_name():
    folder, options = vision.saved("gemma3", "base"), {"peft_config": tiny.lora()}
    module = grpo(AutoModelForImageTextToText.from_pretrained(folder), tokenizer=folder, **options)
    fit(module, prompts(vision.rows()), max_steps=3, **saving(every_n_train_steps=1))
    trained = weights(module.model)
    assert any("vision" in name for name in trained)
    assert_identical(weights(GRPOModule.load_from_checkpoint("saved/3.ckpt", rewards=[hashed]).model), trained)
    for step in (1, 2):  # The second checkpoint is written again, by a run that was given a name.
        resumed = grpo(folder, **options)
        fit(
            resumed,
            prompts(vision.rows()),
            f"saved/{step}.ckpt",
            max_steps=3,
            **saving(every_n_train_steps=1, enable_version_counter=False),
        )
        assert_identical(weights(resumed.model), trained)


def test_a_resumed_run_cannot_change_whether_the_tower_trains():
    folder = vision.saved("idefics3", "base")
    fit(grpo(folder), prompts(vision.rows()), max_steps=1, **saving(every_n_train_steps=1))
    with pytest.raises(ValueError, match="had `train_vision_tower=False`, and that cannot change"):
        fit(grpo(folder, train_vision_tower=True), prompts(vision.rows()), "saved/1.ckpt")


def test_a_reward_model_scores_the_text():
    reward = RewardModel(tiny.classifier(), tokenizer=tiny.tokenizer())
    answers = [[{"role": "assistant", "content": "3"}]] * 2
    chats = [tiny.chat([{"type": "image"}, {"type": "text", "text": "1+2"}]), tiny.chat("1+2")]
    with pytest.warns(UserWarning, match="and not its images"):
        with_image, without = reward.score({"prompts": chats, "completions": answers}, Ranks())
    assert with_image == pytest.approx(without)


def test_a_url_is_fetched_when_its_step_comes_and_measured_then(monkeypatch):
    vision.picture(0).save("a.png")
    fetched = []
    monkeypatch.setattr(
        "grpo_lightning.data.pictures.download", lambda url: fetched.append(url) or Path("a.png").read_bytes()
    )
    rows = [{"prompt": "1+2", "image": f"http://127.0.0.1/{number}.png"} for number in range(20)]
    options = {"prompts_per_step": 2, "chat": True, "fetch_image_urls": True}
    fit(grpo(folder := vision.saved("idefics3", "base")), prompts(rows, **options), max_steps=1)
    assert len(fetched) == 2
    with pytest.raises(ValueError, match=r"A prompt with its images has \d+ tokens, and `max_prompt_length` is 20"):
        fit(grpo(folder), prompts(rows, max_prompt_length=20, **options))


def test_a_truncated_prompt_trains_with_the_images_that_are_left():
    module, _ = seeing("gemma3")
    fit(module, prompts(vision.rows()[2:3], max_prompt_length=14, long_prompts="truncate"), max_steps=1)
    prompt = module.tokenizer.decode(module._queue.current.samples[0].prompt_ids)
    assert prompt == "\n\n\n\n<boi><image><image><image><image><eoi>\n\n7<end><assistant>"


class TextEngine(TorchEngine):
    takes_images = False


@pytest.mark.parametrize(
    ("build", "rows", "message"),
    [
        (grpo, vision.rows(), "row 0 .* a llama model takes only text"),
        (lambda: grpo(vision.model()), vision.rows(), "no processor is saved with the model"),
        (lambda: seeing(engine=TextEngine())[0], vision.rows(), "which TextEngine does not take"),
        (lambda: seeing()[0], [*vision.rows(), {"prompt": tiny.chat("<image>")}], "row 4 .* its text holds <image>"),
        (lambda: grpo(vision.saved("idefics3", "base"), train_vision_tower=True), ["1"], "no prompt has an image"),
        (lambda: grpo(train_vision_tower=True), ["1"], "no weight of a vision tower is trainable"),
    ],
)
def test_what_cannot_work_is_refused(build, rows, message):
    with pytest.raises(ValueError, match=message):
        fit(build(), prompts(rows))
