import pytest
import torch
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForSequenceClassification

from grpo_lightning import RewardModel
from grpo_lightning.distributed.ranks import Ranks
from tests import tiny
from tests.runs import assert_identical, fit, grpo, weights

COMPLETIONS = ["1", "", "abc abc abc", "22", "9 8", "e", "dd"]


def scores(reward, prompts=tiny.PROMPTS, completions=COMPLETIONS):
    return reward.score({"prompts": prompts, "completions": completions}, Ranks())


def one_by_one(model, texts, label=0, **options):
    rows = [torch.tensor([tiny.tokenizer().encode(text, **options)]) for text in texts]
    return pytest.approx([model.eval()(input_ids=row).logits[0, label].item() for row in rows], abs=1e-5)


def encoder():
    config = AutoConfig.for_model("bert", vocab_size=24, intermediate_size=8, initializer_range=0.3, **tiny.SHAPE)
    return AutoModelForSequenceClassification.from_config(config)


@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny.classifier(2, "gpt2"),
        lambda: tiny.classifier(2, pad_token_id=None),
        lambda: tiny.classifier(2, pad_token_id=tiny.EOS),
        encoder,
    ],
    ids=["absolute positions", "no pad id", "pad is eos", "encoder"],
)
def test_batches_give_the_models_own_scores(build):
    model = build()
    texts = [prompt + completion for prompt, completion in zip(tiny.PROMPTS, COMPLETIONS, strict=True)]
    assert scores(RewardModel(model, tiny.tokenizer(), "LABEL_1", batch_size=3)) == one_by_one(model, texts, label=1)


def test_a_chat_goes_through_its_own_template_or_else_is_joined():
    model, chat = tiny.classifier(), ([tiny.chat("1+2")], [[{"role": "assistant", "content": "3"}]])
    rendered = "<bos><user>1+2<end><assistant>3<end>"
    assert scores(RewardModel(model, tiny.tokenizer()), *chat) == one_by_one(
        model, [rendered], add_special_tokens=False
    )
    assert scores(RewardModel(model, tiny.tokenizer(chat_template=None)), *chat) == one_by_one(model, ["1+2\n\n3"])


def test_a_text_that_is_too_long_keeps_its_end():
    model = tiny.classifier(max_position_embeddings=5)
    with pytest.warns(UserWarning, match="takes 5 tokens"):
        assert scores(RewardModel(model, tiny.tokenizer()), ["abcde"], ["123"]) == one_by_one(model, ["e123"])


def test_an_adapter_brings_its_own_head(model_folder):
    base = AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=1)
    adapted = get_peft_model(base, tiny.lora(task_type="SEQ_CLS", init_lora_weights=False))
    assert scores(RewardModel(tiny.saved(adapted, "adapter")), ["1+2"], ["3"]) == one_by_one(adapted, ["1+23"])


def test_it_stays_frozen_and_in_eval_mode():
    model = tiny.classifier()
    before, module = weights(model), grpo(rewards=[RewardModel(model, tiny.tokenizer(), name="judge")])
    assert len(fit(module).logger["rewards/judge/mean"]) == 2
    assert not any(part.training for part in module.train().reward_models.modules())
    assert_identical(weights(model, trainable=False), before)


def test_misuse_is_explained(model_folder):
    for label in (None, "good", 2):
        with pytest.raises(ValueError, match=r"`label` to be one of \{0: 'LABEL_0', 1: 'LABEL_1'\}"):
            fit(grpo(rewards=[RewardModel(tiny.classifier(2), tiny.tokenizer(), label)]))
    with pytest.raises(ValueError, match="random scores"):
        fit(grpo(rewards=[RewardModel(model_folder, label=0)]))
    with pytest.raises(TypeError, match="AutoModelForSequenceClassification"):
        RewardModel(tiny.model(), tiny.tokenizer())
    with pytest.raises(TypeError, match=r"RewardModel\(model\)"):
        grpo(rewards=[model_folder])
