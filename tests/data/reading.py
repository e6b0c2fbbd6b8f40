from grpo_lightning import PromptDataModule
from tests import tiny


def admitted(*sources, positions=None, **options):
    data = PromptDataModule(*sources, **options)
    encoder = data.encoder(tiny.tokenizer(), positions, 8)
    data.longest = data.admit_train(encoder, seed=0)
    data.admit_val(encoder)
    return data


def read(source, **options):
    return list(admitted(source, **options).train_prompts)


def held_out(data):
    return [(name, prompts[index]["prompt"]) for name, prompts, indices in data.val_batches for index in indices]
