"""ReferencePolicy in a project that is not ours."""

import lightning as L
import pytest
import torch
from peft import get_peft_model

from grpo_lightning.callbacks import ReferencePolicy
from tests import tiny
from tests.runs import trainer

TOKENS = torch.tensor([[1, 7, 8, 9, 10]])
MODELS = {
    "full": tiny.model,
    "fresh": lambda: get_peft_model(tiny.model(), tiny.lora()),
    "fresh with a saved head": lambda: get_peft_model(tiny.model(), tiny.lora(modules_to_save=["lm_head"])),
    "fresh with biases": lambda: get_peft_model(tiny.model("qwen2"), tiny.lora(bias="all")),
    "trained": tiny.trained_adapter,
}


class FineTuning(L.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def training_step(self, batch):
        return self.network(input_ids=batch, labels=batch).loss

    def train_dataloader(self):
        return torch.utils.data.DataLoader([TOKENS[0]] * 4)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def logits(model):
    return model(input_ids=TOKENS).logits


def train(model, ckpt_path=None, max_steps=4):
    reference = ReferencePolicy("network")
    run = trainer(max_steps=max_steps, callbacks=[reference])
    run.fit(FineTuning(model.train()), ckpt_path=ckpt_path)
    return reference, run


@pytest.mark.parametrize("kind", MODELS)
def test_it_is_the_starting_policy_before_and_after_a_resume(kind):
    model = MODELS[kind]()
    start = logits(model.eval())
    reference, run = train(model)
    run.save_checkpoint("stopped.ckpt")
    resumed, _ = train(MODELS[kind](), "stopped.ckpt", max_steps=8)

    assert not torch.allclose(logits(model.eval()), start, atol=0.01)
    for callback in (reference, resumed):
        with callback.use() as frozen:
            assert torch.equal(logits(frozen), start)
            assert not logits(frozen).requires_grad


@pytest.mark.parametrize(("kind", "copied"), [("fresh", False), ("fresh with a saved head", False), ("trained", True)])
def test_base_weights_are_never_copied(kind, copied):
    model = MODELS[kind]()
    reference, _ = train(model)
    with reference.use() as frozen:
        new = {p.data_ptr() for p in frozen.parameters()} - {p.data_ptr() for p in model.parameters()}
    assert len(new) == copied * sum(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("kind", MODELS)
def test_modes_and_flags_come_back_after_an_exception(kind):
    model = MODELS[kind]()
    next(parameter for parameter in model.parameters() if parameter.requires_grad).requires_grad_(False)
    reference, _ = train(model)
    list(model.modules())[5].eval()

    def state():
        return [module.training for module in model.modules()], [p.requires_grad for p in model.parameters()]

    before = state()
    with pytest.raises(KeyError), reference.use():
        raise KeyError
    assert state() == before
    assert torch.is_grad_enabled()


def test_misuse_is_explained():
    with pytest.raises(RuntimeError, match="Pass it to `Trainer"), ReferencePolicy().use():
        pass
    with pytest.raises(AttributeError, match=r"no model at `model`.*\['network'\]"):
        trainer(max_steps=1, callbacks=[ReferencePolicy()]).fit(FineTuning(tiny.model()))

    model = MODELS["fresh"]()
    reference, _ = train(model)
    model.requires_grad_(True)
    with pytest.raises(RuntimeError, match="unfrozen after the reference was taken"), reference.use():
        pass


def test_weights_loaded_between_validate_and_fit_are_the_start():
    class Validating(FineTuning):
        def validation_step(self, batch):
            pass

    module, reference = Validating(tiny.model()), ReferencePolicy("network")
    trainer(callbacks=[reference]).validate(module, module.train_dataloader(), verbose=False)
    module.network.load_state_dict(tiny.model(seed=1).state_dict())
    trainer(max_steps=1, limit_val_batches=0, callbacks=[reference]).fit(module)
    with reference.use() as frozen:
        assert torch.equal(logits(frozen), logits(tiny.model(seed=1).eval()))
