"""GRPO written straight from the formulas: one completion at a time, in fp64, with none of the package's code."""

import copy
import statistics

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from tests.tiny import END, EOS


def logprobs(model, prompt, completion, temperature=1.0):
    """A prompt is its ids, or what a processor made of it and its images."""
    inputs = (
        {}
        if isinstance(prompt, list)
        else {name: x.double() if x.is_floating_point() else x for name, x in prompt.items()}
    )
    if inputs:
        prompt = inputs.pop("input_ids")[0].tolist()
        del inputs["attention_mask"]
        inputs |= {
            name: F.pad(x, (0, len(completion))) for name, x in inputs.items() if name.endswith("token_type_ids")
        }
    logits = model(input_ids=torch.tensor([prompt + completion]), use_cache=False, **inputs).logits[
        0, len(prompt) - 1 : -1
    ]
    return (logits.double() / temperature).log_softmax(-1)[range(len(completion)), completion]


def advantages(rewards, group_size, objective):
    everything = [reward for reward in rewards if reward is not None]
    result = []
    for index, reward in enumerate(rewards):
        start = index - index % group_size
        group = [other for other in rewards[start : start + group_size] if other is not None]
        if reward is None or len(group) < 2:
            result.append(0.0)
            continue
        deviation = {"group": statistics.stdev(group), "batch": statistics.stdev(everything)}.get(
            objective.scale_rewards
        )
        if objective.baseline == "leave_one_out":
            group.remove(reward)
        result.append((reward - statistics.mean(group)) / (1 if deviation is None else deviation + 1e-4))
    return result


class Oracle:
    """Trains a copy of `model` by SGD. `history` has each step's loss, KL and share of clipped tokens."""

    def __init__(self, model, objective, sampling, learning_rate):
        self.policy = copy.deepcopy(model).double().eval()
        self.reference = copy.deepcopy(self.policy).requires_grad_(False)
        self.objective, self.sampling = objective, sampling
        self.optimizer = torch.optim.SGD([p for p in self.policy.parameters() if p.requires_grad], learning_rate)
        self.history = []

    def train(self, prompts, completions, rewards, sampler_logprobs=None, written=None, gains=None):
        """All of the steps on one rollout. Each argument has an entry per completion. `written` marks its tokens."""
        pairs = list(zip(prompts, completions, strict=True))
        written = written or [[True] * len(completion) for completion in completions]
        gains = gains or advantages(rewards, self.sampling.num_generations, self.objective)
        with torch.no_grad():
            old = [logprobs(self.policy, *pair, self.sampling.temperature) for pair in pairs]
        if sampler_logprobs is not None:
            # A weight is positive, so weighing the clipped term is the same as weighing its advantage.
            gains = [
                gain * self._weight(own - torch.tensor(other))
                for gain, own, other in zip(gains, old, sampler_logprobs, strict=True)
            ]
        for _ in range(self.objective.num_iterations):
            self._step(pairs, gains, old, written)

    def extra_loss(self, prompt, completion, gain):
        return 0

    def _weight(self, mismatch):
        options = self.objective
        low, high = options.vllm_importance_sampling_clip_min or 0, options.vllm_importance_sampling_clip_max
        ratio = (mismatch.sum() if options.vllm_importance_sampling_mode.startswith("sequence") else mismatch).exp()
        if options.vllm_importance_sampling_mode.endswith("truncate"):
            return ratio.clamp(low, high)
        return ratio * ((low <= ratio) & (ratio <= high))

    def _step(self, pairs, gains, old, written):
        options, temperature = self.objective, self.sampling.temperature
        low = 1 - options.epsilon
        high = 1 + (options.epsilon if options.epsilon_high is None else options.epsilon_high)
        kept = [not options.mask_truncated_completions or completion[-1] in (EOS, END) for _, completion in pairs]
        tokens = sum(sum(marks) for marks, keep in zip(written, kept, strict=True) if keep)
        record = {"loss": 0.0, "kl": 0.0, "clip_ratio/region_mean": 0.0}

        self.optimizer.zero_grad()
        for (prompt, completion), gain, before, keep, marks in zip(pairs, gains, old, kept, written, strict=True):
            if not keep:
                continue
            now = logprobs(self.policy, prompt, completion, temperature)[marks]
            ratio = (now - before[marks]).exp()
            gap = logprobs(self.reference, prompt, completion, temperature)[marks] - now
            kl = (gap.exp() - gap - 1) * (ratio if options.use_bias_correction_kl else 1)
            per_token = -torch.minimum(ratio * gain, ratio.clamp(low, high) * gain) + options.beta * kl
            per_token = per_token + self.extra_loss(prompt, completion, gain)
            denominator = {
                "dapo": tokens,
                "grpo": len(pairs) * sum(marks),
                "dr_grpo": len(pairs) * self.sampling.max_completion_length,
            }[options.loss_type]
            loss = per_token.sum() / denominator
            loss.backward()
            record["loss"] += loss.item()
            record["kl"] += kl.sum().item() / tokens
            record["clip_ratio/region_mean"] += (ratio.clamp(low, high) * gain < ratio * gain).sum().item() / tokens
        if coefficient := getattr(self.policy.config, "router_aux_loss_coef", 0):
            (coefficient * self._balance([pair for pair, keep in zip(pairs, kept, strict=True) if keep])).backward()
        self.optimizer.step()
        self.history.append(record)

    def _balance(self, pairs):
        """The model's own load-balancing loss, of the whole step as one batch."""
        rows = [torch.tensor(prompt + completion) for prompt, completion in pairs]
        token_ids, mask = (pad_sequence(part, batch_first=True) for part in (rows, list(map(torch.ones_like, rows))))
        return self.policy(input_ids=token_ids, attention_mask=mask, output_router_logits=True).aux_loss
