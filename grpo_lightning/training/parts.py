"""The parts of a run that a user supplies besides the model and the data: rewards, tools, an agent and a teacher."""

from collections.abc import Sequence
from typing import Any

from grpo_lightning.data.prompts import Prompts
from grpo_lightning.rewards.reward_set import RewardSet
from grpo_lightning.rollout.agent import Agent
from grpo_lightning.rollout.scoring import ENVIRONMENT_INPUTS
from grpo_lightning.rollout.toolbox import Toolbox
from grpo_lightning.teachers import Teacher, VLLMTeacher


class Parts:
    """Holds the rewards, tools, agent and teacher, and refuses combinations that cannot work."""

    def __init__(self, rewards: Sequence[Any], toolbox: Toolbox, agent: Agent, teacher: Any) -> None:
        if agent and toolbox:
            raise ValueError(
                "An `agent` calls its tools itself, so `tools` and `environment_factory` would have no effect. Remove"
                " both options, and pass the tools to `policy.generate` inside the agent."
            )
        self.toolbox, self.agent, self.teacher = toolbox, agent, _as_teacher(teacher)
        self.rewards = RewardSet(rewards, toolbox.rewards(), may_be_empty=bool(agent or self.teacher))
        if agent.name in self.rewards.names:
            raise ValueError(f"The agent and a reward are both called `{agent.name}`. Give the reward another `name`.")

    @property
    def has_episodes(self) -> bool:
        return bool(self.agent or self.toolbox)

    def check_data(self, prompts: Prompts) -> None:
        self.rewards.check_data(prompts, ENVIRONMENT_INPUTS if self.toolbox.has_environments else ())
        if self.toolbox:
            self.toolbox.check_rows(prompts)
        if self.agent:
            self.agent.check_columns(prompts.columns)

    def names(self) -> dict[str, Any]:
        """The names that a checkpoint stores, so that a resume can warn if the parts have changed."""
        return {
            "rewards": dict(self.rewards.weights),
            "tools": [tool["function"]["name"] for tool in self.toolbox.all_schemas],
            "agent": self.agent.name,
            "teacher": self.teacher and self.teacher.name,
        }


def _as_teacher(teacher: Any) -> Teacher | VLLMTeacher | None:
    if teacher is None or isinstance(teacher, Teacher | VLLMTeacher):
        return teacher
    return VLLMTeacher(teacher) if str(teacher).startswith(("http://", "https://")) else Teacher(teacher)
