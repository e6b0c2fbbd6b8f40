"""Agents that use OpenAI's own client."""

import json
import time

import openai
import pytest

from tests import tiny
from tests.rollout.agents import playing
from tests.rollout.talking import call
from tests.rollout.test_conversation import THOUGHT, chat_with
from tests.rollout.test_episodes import add_response_schema, byte_tokenizer
from tests.runs import assert_identical, fit, hashed, prompts, update_error, weights

PARAMETERS = {"type": "object", "properties": {"number": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "double", "description": "Doubles.", "parameters": PARAMETERS}}]


def client_of(policy, kind=openai.OpenAI):
    return kind(base_url=policy.base_url, api_key=policy.api_key)


def direct(policy, prompt):
    for _ in range(2):
        prompt = [*prompt, policy.generate(prompt, max_tokens=4).message, *tiny.chat("+1")]


def through_the_client(policy, prompt):
    with client_of(policy) as client:
        for _ in range(2):
            message = client.chat.completions.create(model="any", messages=prompt, max_tokens=4).choices[0].message
            prompt = [*prompt, message, *tiny.chat("+1")]


async def streaming(policy, prompt):
    async with client_of(policy, openai.AsyncOpenAI) as client:
        for _ in range(2):
            stream = await client.chat.completions.create(
                model="any", messages=prompt, max_completion_tokens=4, stream=True
            )
            text = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
            prompt = [*prompt, {"role": "assistant", "content": text}, *tiny.chat("+1")]


async def blocking_the_loop(policy, prompt):
    through_the_client(policy, prompt)


@pytest.mark.parametrize("agent", [through_the_client, streaming, blocking_the_loop])
def test_the_client_trains_to_the_weights_of_direct_calls(agent):
    modules = [playing(one, rewards=[hashed]) for one in (direct, agent)]
    start = weights(modules[0].model)
    logs = [fit(module, prompts(list(map(tiny.chat, "123")), prompts_per_step=1)).logger for module in modules]
    assert update_error(start, *(weights(module.model) for module in modules)) == 0
    assert_identical(*(weights(module.model) for module in modules))
    assert (logs[1]["episodes/mean_turns"], logs[1]["episodes/split_frequency"]) == ([2, 2], [0, 0])


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("is_parsed", [False, True])
def test_a_loop_with_tools_stays_one_sequence(streams, is_parsed):
    def agent(policy, prompt):
        chat, reasons = [{"role": "developer", "content": "Be brief."}, *prompt], []
        with client_of(policy) as client:
            while reasons[-1:] != ["stop"]:
                if streams:
                    with client.chat.completions.stream(model="any", messages=chat, tools=TOOLS) as stream:
                        [choice] = stream.get_final_completion().choices
                else:
                    [choice] = client.chat.completions.create(model="any", messages=chat, tools=TOOLS).choices
                chat.append(choice.message.model_dump())
                reasons.append(choice.finish_reason)
                for one in choice.message.tool_calls or ():
                    result = str(2 * json.loads(one.function.arguments)["number"])
                    chat.append({"role": "tool", "tool_call_id": one.id, "content": result})
        assert (reasons, chat[-1]["content"]) == (["tool_calls", "tool_calls", "stop"], "Done.")

    tokenizer = add_response_schema(byte_tokenizer("qwen3")) if is_parsed else byte_tokenizer("qwen3")
    turns = THOUGHT + call("double", number=4) + call("double", number=5), THOUGHT + call("double", number=6), "Done."
    talk = chat_with(agent, *turns, tokenizer=tokenizer)
    assert (talk.heard, talk.metrics["val/episodes/mean_sequences"]) == (["8", "10", "12"], 1)
    assert talk.tokenizer.decode(talk.requests[0][0].prompt).startswith("<|im_start|>system\nBe brief.")


def test_completions_with_choices_stop_strings_and_usage():
    def agent(policy):
        with client_of(policy) as client:
            [model] = client.models.list()
            answer = client.completions.create(model=model.id, prompt=["ab", "cde"], n=2, stop="!")
            options = {"stream": True, "stream_options": {"include_usage": True}}
            piece, last = client.completions.create(model=model.id, prompt=[7, 8, 9], **options)
        assert [(one.index, one.text) for one in answer.choices] == list(enumerate(["One", "Two", "Three", "Four"]))
        assert (answer.usage.prompt_tokens, piece.choices[0].text, last.usage.total_tokens) == (5, "Five", 8)

    talk = chat_with(agent, "One!", "Two!", "Three", "Four!", "Five")
    assert talk.metrics["val/episodes/mean_sequences"] == 5


def test_errors_reach_the_client_and_are_not_retried():
    def agent(policy, prompt):
        def error_of(work):
            with pytest.raises(openai.APIStatusError) as caught:
                work()
            return caught.value.status_code, caught.value.code

        def chat(messages, **options):
            return client.with_options(**options).chat.completions.create(model="any", messages=messages)

        picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
        with client_of(policy) as client:
            assert policy.base_url.startswith("http://127.0.0.1:")
            assert error_of(lambda: chat(prompt, api_key="guess")) == (401, "invalid_api_key")
            assert error_of(lambda: client.embeddings.create(model="any", input="a")) == (404, "not_found")
            assert {error_of(lambda one=one: chat(one)) for one in ([], "Hi", ["Hi"], picture)} == {
                (400, "invalid_request")
            }
            keys.add(policy.api_key)
            chat(prompt)
            assert error_of(lambda: chat(prompt)) == (400, "context_length_exceeded")
            checked.append(True)
            chat(prompt)

    keys, checked = set(), []
    talk = chat_with(agent, max_turns=1)
    assert (len(keys), checked, talk.metrics["val/completions/clipped_ratio"]) == (2, [True, True], 1)


def test_an_agent_cannot_change_how_the_policy_samples():
    def agent(policy, prompt):
        with client_of(policy) as client:
            client.chat.completions.create(model="any", messages=prompt, temperature=0, max_tokens=6)

    module = playing(agent, rewards=[hashed])
    with pytest.warns(UserWarning, match="set `temperature`, which is ignored"):
        log = fit(module, prompts([tiny.chat("1")], prompts_per_step=1), max_steps=1).logger
    assert log["frac_reward_zero_std"] == [0]


def test_a_request_gets_the_choices_that_fit():
    def agent(policy, prompt):
        with client_of(policy) as client:
            assert len(client.chat.completions.create(model="any", messages=prompt, n=3).choices) == 2

    chat_with(agent, max_turns=2)


def test_episodes_do_not_time_out_while_another_blocks_the_loop_to_wait_for_the_policy():
    module = playing(blocking_the_loop, rewards=[hashed], agent_timeout=4)
    generate = module.engine.generate
    module.engine.generate = lambda *arguments: time.sleep(1) or generate(*arguments)
    with pytest.warns(UserWarning, match="blocks the event loop"):
        log = fit(module, prompts([tiny.chat("1")], prompts_per_step=1), max_steps=1).logger
    assert log["episodes/failure_frequency"] == [0]
