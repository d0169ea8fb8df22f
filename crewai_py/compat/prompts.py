"""For a project that reads its prompts: they are this library's, as a model would be sent them."""

from __future__ import annotations

import copy
from typing import Any

from crewai_py._util.text import render
from crewai_py.compat.errors import ConfigValueError
from crewai_py.compat.templates import OWN_INPUTS, prompt_file
from crewai_py.compat.translation import Translation
from crewai_py.compile import compile_agent
from crewai_py.engine.prompts import DEFAULT_PROMPTS


class PromptResult(dict[str, str]):
    def __getattr__(self, name: str) -> str:
        return self[name] if name in self else object.__getattribute__(self, name)


class Prompts:
    """Tools are no part of either text here, so `has_tools` and its kin change nothing."""

    def __init__(self, *, agent: Any, use_system_prompt: bool = False, **settings: Any) -> None:
        self.agent, self.use_system_prompt = copy.copy(agent), use_system_prompt
        templates = {n: v for n, v in settings.items() if n.endswith("_template") and v}
        vars(self.agent).update(templates)

    def task_execution(self) -> PromptResult:
        """`{input}` stands for the task."""
        translation = Translation(None, None)
        spec = compile_agent(translation.agent(self.agent), None, None, None).agents["agent"]
        spec = spec.filled(translation.templates.completed(None) | OWN_INPUTS)
        system = spec.system.content if spec.system else ""
        user = render(spec.prompts.task, description="{input}")
        whole = PromptResult(prompt=f"{system}\n\n{user}")
        return PromptResult(whole, system=system, user=user) if self.use_system_prompt else whole


class I18N:
    """Reads a `prompt_file`. Of CrewAI's own texts, only `role_playing` has a counterpart here."""

    def __init__(self, prompt_file: str | None = None) -> None:
        self.prompt_file = prompt_file

    def retrieve(self, kind: str, key: str) -> Any:
        texts = {"slices": {"role_playing": DEFAULT_PROMPTS.system}}
        own = prompt_file(self, warns=False).get(kind, {})
        if key not in (found := texts.get(kind, {}) | own):
            raise ConfigValueError(
                f"There is no prompt {kind}.{key}. Put it in the prompt_file, or read ours from "
                "crewai_py.Prompts()."
            )
        return found[key]

    def slice(self, slice: str) -> Any:
        return self.retrieve("slices", slice)

    def errors(self, error: str) -> Any:
        return self.retrieve("errors", error)

    def tools(self, tool: str) -> Any:
        return self.retrieve("tools", tool)
