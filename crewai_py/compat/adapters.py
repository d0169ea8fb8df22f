"""The bases of a project's adapters for other frameworks' agents, and two helpers of agents."""

from __future__ import annotations

import abc
import json
import re
from collections.abc import Sequence
from typing import Any

from crewai_py._util.checks import suggestion
from crewai_py.compat.agent import Agent
from crewai_py.compat.base_tool import Tool
from crewai_py.compat.delegation import delegation_tools
from crewai_py.compat.fields import Fields
from crewai_py.compat.task import Task
from crewai_py.compat.tools import snake_case
from crewai_py.errors import OutputError


class BaseAgentAdapter(Agent, abc.ABC):
    """Write `execute_task`, which a crew calls in place of a model."""

    adapted_structured_output: bool = False

    def __init__(self, agent_config: dict[str, Any] | None = None, **keywords: Any) -> None:
        keywords.pop("adapted_agent", None)
        super().__init__(**keywords)
        self._agent_config, self.adapted_agent = agent_config, True

    @abc.abstractmethod
    def configure_tools(self, tools: list[Any] | None = None) -> None: ...

    @abc.abstractmethod
    def configure_structured_output(self, task: Any) -> None: ...


class BaseToolAdapter(abc.ABC):
    def __init__(self, tools: list[Any] | None = None) -> None:
        self.original_tools = tools or []
        self.converted_tools: list[Any] = []

    @abc.abstractmethod
    def configure_tools(self, tools: list[Any]) -> None:
        """Fill `converted_tools`."""

    def tools(self) -> list[Any]:
        return self.converted_tools

    @staticmethod
    def sanitize_tool_name(tool_name: str) -> str:
        return tool_name and snake_case(tool_name)


class BaseConverterAdapter(abc.ABC):
    def __init__(self, agent_adapter: Any) -> None:
        self.agent_adapter = agent_adapter
        self._output_format: str | None = None
        self._schema: Any = None

    @abc.abstractmethod
    def configure_structured_output(self, task: Any) -> None: ...

    @abc.abstractmethod
    def enhance_system_prompt(self, base_prompt: str) -> str: ...

    def post_process_result(self, result: str) -> str:
        """If a format is set, the JSON object within the text."""
        found = re.search(r"\{.*\}", result, re.DOTALL) if self._output_format else None
        try:
            return found[0] if found and json.loads(found[0]) else result
        except ValueError:
            return result


class AgentTools:
    """CrewAI's two delegation tools, for an agent to ask these `agents` in any crew or none."""

    def __init__(self, agents: Sequence[Any]) -> None:
        self.agents = agents

    def tools(self) -> list[Tool]:
        def delegate(task: str, context: str = "", coworker: str = "") -> str:
            return self._ask(coworker, task, context)

        def ask(question: str, context: str = "", coworker: str = "") -> str:
            return self._ask(coworker, question, context)

        roles = ", ".join(each.role.strip() for each in self.agents)
        return [
            Tool(name=own.name, description=own.description + roles, func=function)
            for own, function in zip(delegation_tools(), (delegate, ask), strict=True)
        ]

    def _ask(self, role: str, request: str, context: str) -> str:
        by_role = {snake_case(each.role): each for each in self.agents}
        if not (agent := role and by_role.get(snake_case(role))):
            roles = [each.role.strip() for each in self.agents]
            return f"No coworker has the role {role!r}. {suggestion(role, roles)}"
        return str(agent.execute_task(Task(description=request, agent=agent), context))


class ConverterError(OutputError):
    pass


class Converter(Fields):
    """Has `llm` turn `text` into an instance of `model`."""

    text: str
    llm: Any
    model: Any
    instructions: str
    max_attempts: int = 3

    def to_pydantic(self, current_attempt: int = 1) -> Any:
        repairs = max(self.max_attempts - current_attempt, 0)
        agent = Agent(role="Converter", goal=self.instructions, llm=self.llm)
        task = Task(description=self.text, output_pydantic=self.model, max_repairs=repairs)
        try:
            return task.execute_sync(agent).pydantic
        except OutputError as error:
            raise ConverterError(str(error), raw=error.raw, problems=error.problems) from None

    def to_json(self, current_attempt: int = 1) -> str:
        return str(self.to_pydantic(current_attempt).model_dump_json())
