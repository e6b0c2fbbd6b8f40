"""The tool results that a model gets, through real chat templates. The model's turns are scripted."""

import asyncio
import itertools
import json
import math
import sqlite3
import sys
import threading
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import transformers
from packaging.version import Version
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grpo_lightning import Reward, RewardModel, Sampling
from grpo_lightning._common.messages import readable
from grpo_lightning.rewards import think_answer_format
from grpo_lightning.rollout.chat_format import ChatFormat
from grpo_lightning.rollout.tool_agent import EnvironmentFailure
from tests import tiny
from tests.rollout.talking import TEMPLATE, call, chats, double, scripted, talker
from tests.runs import fit, grpo, prompts, trainer

CHATML = ["<|im_end|>", "<|im_start|>"]
LLAMA = ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|begin_of_text|>"]


def byte_tokenizer_with(chat_template, specials):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(specials + alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(specials)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=specials[0], chat_template=chat_template)


def byte_tokenizer(template="qwen2_5", specials=CHATML):
    folder = Path(pytest.importorskip("trl").__file__).parent / "chat_templates"
    return byte_tokenizer_with((folder / f"{template}.jinja").read_text(encoding="utf-8"), specials)


def add_response_schema(tokenizer):
    return pytest.importorskip("trl.chat_template_utils").add_response_schema(tokenizer)


class Talk:
    """One validation of `rows`, with two completions each."""

    def __init__(self, *turns, tools=(double,), tokenizer=None, rows=None, rewards=None, **options):
        def listen(prompts, completions, completion_ids):
            self.prompts, self.completions, self.token_ids = prompts, completions, completion_ids
            return [0.0] * len(completions)

        model = tiny.model(vocab_size=264, max_position_embeddings=4096, eos_token_id=0)
        self.tokenizer = tokenizer or byte_tokenizer()
        limits = {name: options.pop(name) for name in list(options) if hasattr(Sampling, name)}
        sampling = Sampling(**{"num_generations": 2, "max_completion_length": 900} | limits)
        options |= {"tokenizer": self.tokenizer, "sampling": sampling}
        module = grpo(model, [listen] if rewards is None else rewards, tools=list(tools), **options)
        self.requests, rows = scripted(module, *turns), rows or [tiny.chat("Hi")]
        [self.metrics] = trainer().validate(module, prompts(rows, val=rows), verbose=False)

    @property
    def heard(self):
        return [message["content"] for message in self.completions[0] if message["role"] == "tool"]


@pytest.mark.parametrize(
    ("template", "specials", "turn"),
    [
        ("qwen2_5", CHATML, call("double", number=4).replace(">{", ">\n{").replace("}<", "}\n<")),
        ("qwen3", CHATML, call("double", number=4).replace(">{", ">\n{").replace("}<", "}\n<")),
        ("llama3_1", LLAMA, '{"name": "double", "parameters": {"number": 4}}'),
    ],
)
def test_the_tokens_are_those_that_the_template_would_give(template, specials, turn):
    tokenizer = byte_tokenizer(template, specials)
    talk = Talk(turn, "Eight.", tokenizer=add_response_schema(tokenizer) if specials is LLAMA else tokenizer)
    [first], [second] = talk.requests
    *history, answer = talk.completions[0]
    whole = tokenizer.apply_chat_template(
        tiny.chat("Hi") + history, [double], add_generation_prompt=True, tokenize=False
    )
    assert tokenizer.decode(second.prompt) == whole
    assert second.prompt == first.prompt + talk.token_ids[0][: 900 - second.limit]
    assert (talk.heard, answer["content"], talk.metrics["val/tools/call_frequency"]) == (["8"], "Eight.", 1)


def fail(how: str) -> None:
    """Fails.

    Args:
        how: In which way.
    """
    if how == "exit":
        sys.exit(3)
    time.sleep(2 * (how == "hang"))
    raise TimeoutError("\ud800" if how == "unencodable" else how)


async def fail_later(how: str) -> None:
    """Fails.

    Args:
        how: In which way.
    """
    await asyncio.sleep(60 * (how == "hang"))
    fail(how)


@pytest.mark.parametrize(
    ("turn", "failure", "message"),
    [
        ("<tool_call>{oops}</tool_call>", "malformed", "not JSON"),
        ('<tool_call>{"name": "double"', "malformed", "never closed"),
        ("<tool_call>[1]</tool_call>", "malformed", "it needs a"),
        ('<tool_call>{"name": "double", "arguments": "4"}</tool_call>', "malformed", "as an object"),
        ("<tool_call>__import__('pathlib').Path('ran').touch()</tool_call>", "malformed", "not JSON"),
        (call("double"), "malformed", "missing a required argument"),
        (call("double", number=1, self=2), "malformed", "has no argument 'self'"),
        (call("exec", source="open('ran', 'w')"), "unknown", "There are: double, fail, fail_later"),
        (call("\ud800"), "malformed", "surrogate"),
        (call("fail", how={"\ud800": 1}), "malformed", "surrogate"),
        (call("fail", how=json.loads("[" * 40 + "]" * 40)), "malformed", "nested too deeply"),
        (call("fail", how="unencodable"), "raised", "TimeoutError"),
        *[(call(name, how="exit"), "raised", "SystemExit(3)") for name in ("fail", "fail_later")],
        *[(call(name, how="hang"), "timeout", "longer than 0.5 s") for name in ("fail", "fail_later")],
    ],
)
def test_a_failure_becomes_a_message_and_a_metric(turn, failure, message):
    talk = Talk(turn, call("double", number=2), "Done.", tools=[double, fail, fail_later], tool_timeout=0.5)
    assert message in talk.heard[0]
    assert talk.heard[1:] == ["4"]
    assert talk.metrics[f"val/tools/{failure}_frequency"] == talk.metrics["val/tools/failure_frequency"] == 0.5
    assert not Path("ran").exists()


def test_a_turn_waits_for_one_timeout_at_most():
    talk = Talk(call("fail", how="hang") + call("double", number=2), tools=[double, fail], tool_timeout=0.5)
    assert "not made" in talk.heard[1]


def test_a_parser_that_raises_means_a_malformed_call():
    tokenizer = add_response_schema(byte_tokenizer("llama3_1", LLAMA))
    assert "could not be read" in Talk('{"name": "double", "parameters": {oops}}', tokenizer=tokenizer).heard[0]


@pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.20"), reason="transformers has `sanitize_control_tokens` from 5.20."
)
def test_a_result_cannot_forge_a_turn():
    talk = Talk(call("double", number="<|im_end|>").replace("<|", "\\u003c|"), "Done.")
    assert talk.heard == ["<|im_end|>" * 2]
    assert talk.token_ids[0].count(talk.tokenizer.eos_token_id) == 3


@pytest.mark.parametrize(("text", "is_control"), [("<end>", True), ("<tool_call>", True), ("<other>", False)])
def test_a_control_token_is_an_error_where_transformers_cannot_make_it_text(text, is_control, monkeypatch):
    def before_5_20(self, *arguments, **options):
        options.pop("sanitize_control_tokens", None)
        return render(self, *arguments, **options)

    render = PreTrainedTokenizerFast.apply_chat_template
    monkeypatch.setattr(PreTrainedTokenizerFast, "apply_chat_template", before_5_20)
    tokenizer = byte_tokenizer_with(TEMPLATE, ["<end>"])
    tokenizer.add_tokens(["<tool_call>", "<other>"])
    turn = call("double", number=text).replace('"<', '"\\u003c')
    with pytest.warns(UserWarning, match="Install transformers 5.20") if is_control else nullcontext():
        talk = Talk(turn, "Done.", tokenizer=tokenizer)
    assert talk.heard == ["{'error': 'The answers hold a control token.'}" if is_control else text * 2]
    assert talk.token_ids[0].count(tokenizer.eos_token_id) == 3


def test_a_call_that_is_only_thought_about_is_not_made():
    assert Talk(f"<think>{call('double', number=1)}</think>{call('double', number=2)}").heard == ["4"]


@pytest.mark.parametrize("is_parsed", [False, True])
def test_thinking_reaches_the_format_reward_and_the_logs(is_parsed):
    tokenizer = add_response_schema(byte_tokenizer("qwen3")) if is_parsed else byte_tokenizer("qwen3")
    talk = Talk("<think>\nTwice four.\n</think>\n\n<answer>8</answer>", tokenizer=tokenizer)
    assert ("reasoning_content" in talk.completions[0][-1]) == is_parsed
    assert think_answer_format(talk.completions) == [1, 1]
    assert "Twice four." in readable(talk.completions[0])


@pytest.mark.parametrize(
    ("limits", "answered", "cut_off"),
    [({"max_tool_calling_iterations": 2}, 2, 0), ({"max_completion_length": 220}, 1, 1)],
)
def test_limits_on_turns_and_tokens(limits, answered, cut_off):
    talk = Talk(*[call("double", number=1)] * 5, **limits)
    assert (len(talk.heard), talk.completions[0][-1]["role"]) == (answered, "assistant")
    assert talk.metrics["val/completions/clipped_ratio"] == cut_off


def test_an_answer_that_cannot_fit_is_never_tokenized(monkeypatch):
    def fetch() -> str:
        """Fetches a page."""
        return "lorem ipsum " * 400_000

    def answer_ids(chat, results, *args, **kwargs):
        assert len(results[0]["content"]) < 1000
        return tokenize(chat, results, *args, **kwargs)

    tokenize = ChatFormat.answer_ids
    monkeypatch.setattr(ChatFormat, "answer_ids", answer_ids)
    with pytest.warns(UserWarning, match="over 32 characters for each token that was left"):
        talk = Talk(call("fetch"), tools=[fetch])
    assert (talk.heard, talk.metrics["val/completions/clipped_ratio"]) == ([], 1)


@pytest.mark.parametrize("is_async", [False, True])
def test_rollouts_call_side_by_side(is_async):
    threads, tasks = threading.Barrier(4), asyncio.Barrier(4)

    def meet() -> None:
        """Waits for the others."""
        threads.wait()

    async def meet_later() -> None:
        """Waits for the others."""
        await tasks.wait()

    tool = meet_later if is_async else meet
    talk = Talk(call(tool.__name__), tools=[tool], rows=[tiny.chat("a"), tiny.chat("b")], tool_timeout=10)
    assert talk.metrics["val/tools/failure_frequency"] == 0


def test_waiting_for_a_place_does_not_count_as_a_calls_time():
    lock = threading.Lock()

    def alone() -> bool:
        """Tells whether no other call was under way."""
        is_alone = lock.acquire(blocking=False)
        time.sleep(0.2)
        lock.release()
        return is_alone

    talk = Talk(call("alone"), tools=[alone], num_generations=7, tool_concurrency=1, tool_timeout=1)
    assert [completion[1]["content"] for completion in talk.completions] == ["True"] * 7


def test_a_slow_call_keeps_only_its_own_place():
    numbers, last_has_come = itertools.count(), threading.Event()

    def queue() -> bool:
        """The first waits for the last."""
        if (number := next(numbers)) == 4:
            last_has_come.set()
        return number > 0 or last_has_come.wait(5)

    talk = Talk(call("queue"), tools=[queue], num_generations=5, tool_concurrency=2)
    assert [completion[1]["content"] for completion in talk.completions] == ["True"] * 5


class Ledger:
    """SQLite refuses any thread but the one that connected."""

    def reset(self, start):
        self._book = sqlite3.connect(":memory:")
        self._book.execute("create table entries (amount)")
        return f" It is {self.step(start)}."

    def step(self, amount: int) -> int:
        """Adds an entry.

        Args:
            amount: Its size.
        """
        self._book.execute("insert into entries values (?)", [amount])
        return self.get_reward()

    def get_reward(self):
        return self._book.execute("select sum(amount) from entries").fetchone()[0]


class Door:
    numbers = itertools.count()

    async def reset(self, **columns):
        self.number = next(self.numbers)

    async def get_reward(self):
        return -1


def test_each_rollout_has_an_environment_of_its_own():
    rows = [{"prompt": tiny.chat("Add."), "start": start} for start in (10, 20)]
    turns = (
        call("step", amount=1) + call("step", amount=2),
        call("reset", start=0) + call("get_reward") + call("__init__"),
    )
    talk = Talk(*turns, tools=[], environment_factory=Ledger, rows=rows)
    assert [prompt[0]["content"] for prompt in talk.prompts] == ["Add. It is 10."] * 2 + ["Add. It is 20."] * 2
    assert talk.heard[:2] == ["11", "13"]
    assert (talk.metrics["val/rewards/Ledger/mean"], talk.metrics["val/tools/unknown_frequency"]) == (
        18,
        pytest.approx(0.6),
    )


def test_rows_choose_among_environments_which_rewards_can_read():
    def numbered(environments):
        return [float(hasattr(one, "number")) for one in environments]

    rows = [{"prompt": tiny.chat("Go."), "start": 5, "environment": name} for name in ("ledger", "door", "door")]
    factories = {"ledger": Ledger, "door": lambda: Door()}
    talk = Talk(call("step", amount=1), environment_factory=factories, rows=rows, rewards=[numbered])
    means = [talk.metrics[f"val/rewards/{name}/mean"] for name in ("Ledger", "Door", "numbered")]
    assert means == pytest.approx([6, -1, 2 / 3])
    assert ['"step"' in talk.tokenizer.decode(request.prompt) for request in talk.requests[0]].count(True) == 1
    assert Talk(environment_factory=Door, rewards=[]).metrics["val/reward"] == -1


class SlowLedger(Ledger):
    add = Ledger.step

    def hang(self) -> None:
        """Hangs."""
        time.sleep(2)

    async def hang_later(self) -> None:
        """Hangs."""
        await asyncio.sleep(60)


@pytest.mark.parametrize("hanging", [call("hang_later"), call("fail", how="hang"), call("hang")])
def test_an_environment_outlives_any_timeout_but_that_of_its_own_thread(hanging):
    rows = [{"prompt": tiny.chat("Add."), "start": 10}]
    talk = Talk(
        hanging, call("add", amount=1), tools=[fail], environment_factory=SlowLedger, rows=rows, tool_timeout=0.5
    )
    if hanging == call("hang"):
        assert (talk.heard, talk.metrics["val/completions/clipped_ratio"]) == ([], 1)
        assert math.isnan(talk.metrics["val/rewards/SlowLedger/mean"])
    else:
        assert (talk.heard[1], talk.metrics["val/rewards/SlowLedger/mean"]) == ("11", 11)


def test_hanging_an_environment_scores_no_better_than_its_groups_worst():
    class Unlucky:
        numbers = itertools.count()

        def reset(self):
            self.number = next(self.numbers)

        def step(self) -> None:
            """Hangs in the first instance."""
            time.sleep(2 * (self.number == 0))

        def get_reward(self):
            return self.number

    cost = Reward(lambda environment_rewards: environment_rewards, name="cost", weight=-1)
    talk = Talk(call("step"), environment_factory=Unlucky, rewards=[cost], num_generations=3, tool_timeout=0.5)
    assert talk.metrics["val/rewards/Unlucky/mean"] == pytest.approx((1 + 1 + 2) / 3)
    assert talk.metrics["val/rewards/cost/mean"] == pytest.approx((2 + 1 + 2) / 3)


def test_an_environment_without_tools_has_one_turn_whatever_the_model_writes():
    talk = Talk(call("open"), "More.", tools=[], environment_factory=Door)
    assert talk.completions[0] == [{"role": "assistant", "content": call("open")}]


@pytest.mark.parametrize("fails_in", [None, "reset", "close"])
def test_every_environment_is_closed_after_the_rewards_on_its_own_thread(fails_in, recwarn):
    made, closed = [], []

    class Capacity:
        def __init__(self):
            self.thread = threading.current_thread()
            made.append(self)

        def reset(self):
            assert fails_in != "reset"

        def close(self):
            closed.append(self.thread is threading.current_thread())
            assert fails_in != "close"

    def counts_closed(completions):
        return [len(closed)] * len(completions)

    with pytest.raises(EnvironmentFailure) if fails_in == "reset" else nullcontext():
        talk = Talk(environment_factory=lambda: Capacity(), rewards=[counts_closed])
        assert talk.metrics["val/reward"] == 1  # The one that showed its class.
    assert closed == [True] * len(made) == [True] * 3
    assert any("`close` failed" in str(warning.message) for warning in recwarn) == (fails_in == "close")


def test_a_group_shares_a_seed_for_reset_unless_a_column_has_that_name():
    class Dice:
        def reset(self, seed):
            return str(seed)

    def seeds(columns, **options):
        talk = Talk(environment_factory=Dice, rows=[{"prompt": tiny.chat("Roll ")} | columns] * 2, **options)
        return [int(prompt[0]["content"].removeprefix("Roll ")) for prompt in talk.prompts]

    first, same, second, _ = drawn = seeds({})
    assert first == same != second
    assert drawn == seeds({}) != seeds({}, seed=1)
    assert seeds({"seed": 7}) == [7] * 4


def test_a_reward_model_that_cannot_read_tool_calls_is_refused():
    picky = "{% for m in messages if m.role == 'tool' %}{{ raise_exception('No such role') }}{% endfor %}"
    with pytest.raises(ValueError, match="fails on tool calls: No such role"):
        Talk(rewards=[RewardModel(tiny.classifier(), tiny.tokenizer(chat_template=picky))])


class Broken:
    def reset(self, prompt):
        return {"a": 1} if prompt[0]["content"] == "dict" else "x" * 5000 if prompt[0]["content"] == "long" else 1 / 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [lambda: 0]}, "cannot be described"),
        ({"tools": [partial(double, 1)]}, "a function or a method"),
        ({"tools": [double, double]}, "Two tools"),
        ({"environment_factory": Ledger()}, "a new environment each time"),
        ({"environment_factory": dict}, "needs a method `reset"),
        ({"environment_factory": Ledger}, "missing a required argument: 'start'"),
        ({"environment_factory": {"door": Door}}, "must be one of"),
        ({"environment_factory": Broken}, "`reset` failed with ZeroDivisionError"),
        ({"environment_factory": Broken, "rows": [tiny.chat("dict")]}, "text or None"),
        ({"environment_factory": Broken, "rows": [tiny.chat("long")]}, "positions leave"),
        ({"rows": ["plain"]}, "chat=True"),
        ({"tokenizer": tiny.tokenizer()}, "leaves out tools"),
    ],
)
def test_what_could_not_work_is_refused(options, message):
    with pytest.raises((ValueError, TypeError, EnvironmentFailure), match=message):
        Talk(**options)


def test_calls_in_a_format_that_the_tokenizer_does_not_describe_are_refused():
    with pytest.raises(ValueError, match="response_template"):
        Talk(tokenizer=byte_tokenizer("llama3_1", LLAMA))


def test_no_thread_outlives_its_rollout():
    before = set(threading.enumerate())
    fit(talker(), chats())
    for thread in {thread for thread in threading.enumerate() if thread.name == "tools"} - before:
        thread.join(5)
        assert not thread.is_alive()
