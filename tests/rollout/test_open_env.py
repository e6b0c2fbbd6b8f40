"""The adapter for OpenEnv, against a stand-in: OpenEnv requires mcp 1, so it cannot be installed beside the tests."""

import asyncio
import copy
import warnings
from collections import Counter
from types import SimpleNamespace

import pytest

from grpo_lightning import Sampling
from grpo_lightning.rollout.episode import LimitReached
from grpo_lightning.rollout.open_env import OpenEnvAgent
from tests import tiny
from tests.runs import fit, grpo, prompts, weights

# What the client of OpenEnv 0.10 raises.
FULL = "Server error: Server at capacity: 1/1 sessions active. Cannot accept new connections. (code: CAPACITY_REACHED)"


class Server:
    """A session gives one of the `rewards` at each step, and is done after the last."""

    def __init__(self, rewards=(None, 0.5, 2), capacity=1):
        self.rewards, self.capacity = rewards, capacity
        self.clients, self.sessions, self.resets = [], set(), []

    def client(self):
        self.clients.append(Client(self))
        return self.clients[-1]

    def agent(self, **options):
        defaults = {"make_client": self.client, "to_action": lambda text: {"say": text}, "to_text": str}
        return OpenEnvAgent(**defaults | options)

    @property
    def has_all_closed(self):
        return bool(self.clients) and all(client.is_closed for client in self.clients)


class Client:
    def __init__(self, server):
        self.server, self.actions, self.is_closed = server, [], False

    async def reset(self, **arguments):
        if len(self.server.sessions) >= self.server.capacity:
            raise RuntimeError(FULL)
        self.server.sessions.add(self)
        self.server.resets.append(arguments)
        return SimpleNamespace(observation=0, reward=None, done=False)

    async def step(self, action):
        self.actions.append(action)
        steps, reward = len(self.actions), self.server.rewards[len(self.actions) - 1]
        reward = reward(action) if callable(reward) else reward
        return SimpleNamespace(observation=steps, reward=reward, done=steps == len(self.server.rewards))

    async def close(self):
        self.server.sessions.discard(self)
        self.is_closed = True


class Policy:
    def __init__(self, turns=9, truncates_at=None, seconds=0):
        self.chats, self.turns, self.truncates_at, self.seconds = [], turns, truncates_at, seconds

    async def generate(self, chat):
        if len(self.chats) == self.turns:
            raise LimitReached
        self.chats.append(chat)
        await asyncio.sleep(self.seconds)
        text = f"reply {len(self.chats)}"
        return SimpleNamespace(text=text, message=said(text), truncated=len(self.chats) == self.truncates_at)


def said(text):
    return {"role": "assistant", "content": text}


def user(content):
    return {"role": "user", "content": content}


def play(agent, policy=None, prompt="Count.", seed=7, **columns):
    return asyncio.run(agent(policy or Policy(), prompt, seed, **columns))


def test_it_plays_until_done_and_adds_up_the_rewards():
    server, policy = Server(), Policy()
    assert play(server.agent(), policy) == 2.5
    assert policy.chats[-1] == [user("Count.\n\n0"), said("reply 1"), user("1"), said("reply 2"), user("2")]
    assert server.clients[0].actions == [{"say": f"reply {turn}"} for turn in (1, 2, 3)]
    assert server.has_all_closed
    assert play(Server([None]).agent()) == 0


@pytest.mark.parametrize(
    ("prompt", "observation", "opening"),
    [
        ([user("Go.")], "", [user("Go.")]),
        ([user("Go.")], "A door.", [user("Go.\n\nA door.")]),
        ("", "A door.", [user("A door.")]),
        ([said("Hello.")], "A door.", [said("Hello."), user("A door.")]),
        ([user([{"type": "image"}])], "A", [user([{"type": "image"}, {"type": "text", "text": "\n\nA"}])]),
    ],
)
def test_the_first_observation_joins_a_copy_of_the_prompt(prompt, observation, opening):
    policy, before = Policy(), copy.deepcopy(prompt)
    play(Server().agent(to_text=lambda _: observation), policy, prompt)
    assert policy.chats[0] == opening
    assert prompt == before


def test_reset_gets_the_seed_and_only_the_chosen_columns():
    async def make_client():
        return server.client()

    server = Server()
    play(server.agent(make_client=make_client, reset_columns=["level"]), seed=5, level=3, answer="9")
    assert server.resets == [{"seed": 5, "level": 3}]
    with pytest.raises(ValueError, match="`reset_columns` names 'level'"):
        play(server.agent(reset_columns=["level"]))


@pytest.mark.parametrize("limit", [{"turns": 2}, {"truncates_at": 3}])
def test_at_a_limit_it_returns_the_reward_so_far(limit):
    server = Server()
    assert play(server.agent(), Policy(**limit)) == 0.5
    assert len(server.clients[0].actions) == 2
    assert server.has_all_closed


@pytest.mark.parametrize(
    ("options", "message"), [({"to_action": int}, "invalid literal"), ({"to_text": int}, "must return a string")]
)
def test_the_client_is_closed_after_an_error(options, message):
    server = Server()
    with pytest.raises((TypeError, ValueError), match=message):
        play(server.agent(**options))
    assert server.has_all_closed


def test_a_reset_that_fails_is_not_tried_again(monkeypatch):
    async def reset(self, seed):
        raise ConnectionError("Failed to connect")

    monkeypatch.setattr(Client, "reset", reset)
    server = Server()
    with pytest.raises(ConnectionError, match="Failed to connect"):
        play(server.agent())
    assert [client.is_closed for client in server.clients] == [True]


@pytest.mark.parametrize("capacity", [0, 1])
def test_the_client_is_closed_when_the_episode_is_cancelled(capacity):
    server = Server(capacity=capacity)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(server.agent()(Policy(seconds=60), "Count.", 7), 0.1))
    assert server.has_all_closed


def test_a_close_that_fails_does_not_cost_the_reward(monkeypatch):
    async def close(self):
        raise OSError("gone")

    monkeypatch.setattr(Client, "close", close)
    with pytest.warns(UserWarning, match="`close` failed with OSError"):
        assert play(Server().agent()) == 2.5


def test_episodes_take_turns_on_a_full_server_and_only_a_long_wait_warns():
    async def together(seconds):
        return await asyncio.gather(*(server.agent()(Policy(seconds=seconds), "Count.", 7) for _ in range(2)))

    server = Server()
    with warnings.catch_warnings(action="error"):
        assert asyncio.run(together(0)) == [2.5, 2.5]
    with pytest.warns(UserWarning, match="Raise `max_concurrent_envs`.*lower `agent_concurrency`"):
        assert asyncio.run(together(0.2)) == [2.5, 2.5]
    assert server.has_all_closed


@pytest.mark.parametrize(
    ("options", "message"),
    [({"make_client": Client(None)}, "must be a function"), ({"reset_columns": "level"}, "must be a list")],
)
def test_bad_options(options, message):
    with pytest.raises(TypeError, match=message):
        Server().agent(**options)


@pytest.mark.parametrize("capacity", [1, 64])
def test_it_trains(capacity):
    def length(action):
        given.append(len(action["say"]))
        return given[-1]

    given, server = [], Server([length, length], capacity)
    sampling = Sampling(num_generations=3, max_completion_length=60)
    module = grpo(rewards=[], agent=server.agent(), sampling=sampling)
    start = weights(module.model)
    log = fit(module, prompts([tiny.chat("1"), tiny.chat("2")], prompts_per_step=2), max_steps=1).logger
    assert log["rewards/OpenEnvAgent/mean"] == [pytest.approx(sum(given) / 6)]
    assert sorted(Counter(reset["seed"] for reset in server.resets).values()) == [3, 3]
    assert 2 in [len(client.actions) for client in server.clients]
    assert any(not start[name].equal(weight) for name, weight in weights(module.model).items())
    assert server.has_all_closed
