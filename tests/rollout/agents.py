"""Agents for tiny models, and an oracle that computes each call separately, without joining calls into sequences."""

import copy
import zlib

import torch

from grpo_lightning import Sampling
from tests import tiny
from tests.oracle import advantages, logprobs
from tests.runs import LEARNING_RATE, grpo

SAMPLING = Sampling(num_generations=3, max_completion_length=24)
SPACE = tiny.VOCABULARY.index(" ")


def playing(agent, model=None, rewards=(), **options):
    return grpo(model, rewards, **{"agent": agent, "sampling": SAMPLING} | options)


async def wander(policy, prompt):
    """The model's text decides how many calls follow, and whether each call extends a sequence or starts one."""
    replies = [await policy.generate(prompt, max_tokens=4)]
    for _ in range(replies[0].token_ids[0] % 4):
        last = replies[-1]
        context = last.prompt_ids if last.token_ids[-1] % 2 else [tiny.BOS, SPACE]
        replies.append(await policy.generate([*context, *last.token_ids, SPACE], max_tokens=3))
    return replies


def score_of(replies):
    return zlib.crc32(bytes(token for reply in replies for token in reply.token_ids)) / 2**32


async def wanderer(policy, prompt):
    return score_of(await wander(policy, prompt))


class Diary:
    """An agent that keeps each episode's replies by its group's seed."""

    def __init__(self, play=wander):
        self._play, self.groups = play, {}

    async def __call__(self, policy, prompt, seed):
        replies = await self._play(policy, prompt)
        self.groups.setdefault(seed, []).append(replies)
        return score_of(replies)

    def rollouts(self, sizes):
        """The episodes of each rollout, given the number of prompts in each rollout."""
        groups = iter(self.groups.values())
        return [[episode for _ in range(size) for episode in next(groups)] for size in sizes]


class EpisodeOracle:
    """GRPO from the formulas in fp64, with a forward pass for each call."""

    def __init__(self, module, teacher=None):
        self.policy = copy.deepcopy(module.model).double().eval()
        self._reference = copy.deepcopy(self.policy)
        self._teacher = teacher and copy.deepcopy(teacher).double().eval()
        self._objective, self._sampling, self.gaps = module.objective, module.sampling, []

    def train(self, episodes, rewards):
        options, gains = self._objective, advantages(rewards, self._sampling.num_generations, self._objective)
        with torch.no_grad():
            old = [self._logprobs(self.policy, episode) for episode in episodes]
        tokens = sum(map(len, old))
        for _ in range(options.num_iterations):
            self.policy.zero_grad()
            self.gaps.append(0.0)
            for episode, gain, before in zip(episodes, gains, old, strict=True):
                now = self._logprobs(self.policy, episode)
                if self._teacher:
                    gap = (now - self._logprobs(self._teacher, episode)).detach()
                    gain = gain - options.distillation_coef * gap
                    self.gaps[-1] += gap.sum().item() / tokens
                log_ratio = now - before
                ratio = (log_ratio if options.importance_sampling_level == "token" else log_ratio.mean()).exp()
                clipped = ratio.clamp(1 - options.epsilon, 1 + options.epsilon)
                drift = self._logprobs(self._reference, episode).detach() - now
                kl = (drift.exp() - drift - 1) * log_ratio.exp()
                losses = -torch.minimum(ratio * gain, clipped * gain) + options.beta * kl
                denominators = {
                    "dapo": tokens,
                    "grpo": len(episodes) * len(now),
                    "dr_grpo": len(episodes) * self._sampling.max_completion_length,
                    "luspo": len(episodes),
                }
                (losses.sum() / denominators[options.loss_type]).backward()
            torch.optim.SGD([one for one in self.policy.parameters() if one.requires_grad], LEARNING_RATE).step()

    def _logprobs(self, model, replies):
        temperature = self._sampling.temperature
        return torch.cat([logprobs(model, reply.prompt_ids, reply.token_ids, temperature) for reply in replies])
