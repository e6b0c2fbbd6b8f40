from grpo_lightning import PromptDataModule
from tests import tiny


def admitted(*sources, positions=None, **options):
    data = PromptDataModule(*sources, **options)
    encoder = data.encoder(tiny.tokenizer(), positions, 8)
    data.longest = data.admit("train", encoder, seed=0)
    if data.has_val:
        data.admit("val", encoder, seed=0)
    return data


def read(source, **options):
    return list(admitted(source, **options).train_prompts)


def held_out(data):
    return [(name, prompts[index]["prompt"]) for name, prompts, indices in data.held_out["val"] for index in indices]
