"""What the tests that train on images have in common."""

from tests import vision
from tests.runs import grpo, hashed


class Recorder:
    """A reward that keeps each rollout, with the prompts as the processor itself makes them."""

    def __init__(self, processor):
        self.processor, self.rollouts = processor, []

    def __call__(self, prompts, completion_ids, images):
        texts = self.processor.tokenizer.apply_chat_template(prompts, tokenize=False, add_generation_prompt=True)
        inputs = [
            self.processor(text=[text], images=[own] if own else None, add_special_tokens=False, return_tensors="pt")
            for text, own in zip(texts, images, strict=True)
        ]
        self.rollouts.append((inputs, completion_ids, hashed(completion_ids)))
        return self.rollouts[-1][2]


def seeing(family="idefics3", model=None, **options):
    processor = vision.processor(family)
    recorder = Recorder(processor)
    return grpo(model or vision.model(family), [recorder], tokenizer=processor, **options), recorder
