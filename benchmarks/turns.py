"""Compares grpo-lightning and TRL on episodes of several turns, and shows how the cost grows with the turns.

Run `python -m benchmarks.turns` on an idle machine.
"""

import json
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.meter import Meter, in_new_process, print_header, print_row
from benchmarks.trainers import TRAINERS
from benchmarks.workloads import MODEL, Rows, Workload, gsm8k, option_parser

TURNS = {"grpo-lightning": [2, 4, 8, 16], "TRL": [8]}
# TRL needs 10 GB even with a gradient accumulation of 8.
ACCUMULATIONS = {"grpo-lightning": 4, "TRL": 8}
# Enough for a tool call and the tool's answer, so that no episode is cut off.
TOKENS_PER_TURN = 160
LESSONS, TURNS_IN_A_LESSON = 24, 4
CALL = {"type": "function", "function": {"name": "next_problem", "arguments": {}}}


def reader(questions: list[str]) -> Callable[[], str]:
    """A tool that never gives the same answer twice, so that episodes share nothing but their prompt."""
    remaining = iter(questions)

    def next_problem() -> str:
        """Gives the next problem of the exercise book."""
        return next(remaining)

    return next_problem


def prompt_about(question: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": f"Read the exercise book until you find a problem like this one: {question}"}]


def save_a_model_that_calls(folder: str, questions: list[str]) -> None:
    """Saves SmolLM2 with Qwen's chat template, fine-tuned to call the tool in every turn, so no episode ends early."""
    from trl.chat_template_utils import add_response_schema, qwen2_5_chat_template

    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
    )
    tokenizer.chat_template = qwen2_5_chat_template
    tool, optimizer = reader(questions), torch.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(LESSONS):
        chat, spans = prompt_about(tool()), list[int]()
        for _ in range(TURNS_IN_A_LESSON):
            start = len(tokenizer.apply_chat_template(chat, [tool], add_generation_prompt=True, return_dict=False))
            chat.append({"role": "assistant", "content": "", "tool_calls": [CALL]})
            token_ids = tokenizer.apply_chat_template(chat, [tool], return_dict=False)
            spans += range(start, len(token_ids) - 1)
            chat.append({"role": "tool", "content": tool()})
        inputs, written = torch.tensor([token_ids]), torch.tensor(spans)
        logits = model(inputs, logits_to_keep=written - 1).logits
        torch.nn.functional.cross_entropy(logits[0], inputs[0, written]).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    add_response_schema(tokenizer).save_pretrained(folder)


class TurnMeter(Meter):
    turns: float = 0.0

    def score(self, completion_ids: list[list[int]], columns: dict[str, Any]) -> list[float | None]:
        roles = [message["role"] for completion in columns["completions"] for message in completion]
        self.turns += roles.count("assistant") / len(completion_ids)
        return super().score(completion_ids, columns)


def run(trainer: str, workload: Workload, rows: Rows, questions: list[str]) -> Meter:
    return TRAINERS[trainer](replace(workload, tools=[reader(questions)]), rows, TurnMeter())


def main() -> None:
    parser = option_parser(__doc__, steps=2)
    parser.add_argument("--turns", type=json.loads, default=TURNS, help="JSON: the turn counts for each trainer.")
    parser.add_argument("--examples", type=int, default=0, help="Worked examples in the system prompt.")
    parser.add_argument("--words", type=int, help="Cuts each answer of the tool to this many words.")
    options = parser.parse_args()
    problems = gsm8k(options.gsm8k)
    questions = [problem["question"] for problem in problems]
    answers = [" ".join(text.split(" ")[: options.words]) for text in questions]
    examples = "\n\n".join(
        f"{problem['question']}\n{problem['answer']}" for problem in problems[::-1][: options.examples]
    )
    system = [{"role": "system", "content": examples}] if examples else []
    base = Workload(worked_examples=0, max_completion_length=0, beta=0.0, lora=True)
    rows = [{"prompt": system + prompt_about(text)} for text in questions[: options.steps * base.prompts_per_step]]
    print_header("trainer", "turns", "tokens", "tokens/s, median", "seconds of each step", "generation", "peak GB")
    with tempfile.TemporaryDirectory() as folder:
        save_a_model_that_calls(folder, questions[::-1])
        for trainer, lengths in options.turns.items():
            for turns in lengths:
                limits = {"max_completion_length": turns * TOKENS_PER_TURN, "max_tool_calling_iterations": turns - 1}
                workload = replace(base, model=folder, accumulation=ACCUMULATIONS[trainer], **limits)
                meter: Any = in_new_process(run, trainer, workload, rows, answers[len(rows) :])
                tokens = round(statistics.mean(map(statistics.mean, meter.lengths)))
                each = ", ".join(f"{seconds:.0f}" for seconds in meter.seconds)
                generation = meter.mean("time/generate") if meter.logged else ""
                print_row(trainer, meter.turns / options.steps, tokens, meter.rate, each, generation, meter.gigabytes)


if __name__ == "__main__":
    main()
