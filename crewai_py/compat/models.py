"""The core's model for whatever a project gives as `llm=`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, Literal

from crewai_py import llm as core
from crewai_py._util.threads import in_thread
from crewai_py.compat.base_llm import BaseLLM, LLMContextLengthExceededError
from crewai_py.compat.events import crewai_event_bus
from crewai_py.compat.hooks import Originals
from crewai_py.compat.llm import LLM
from crewai_py.compat.model_calls import ProjectModel, current_call, tool_dicts
from crewai_py.errors import ConfigError, ModelError
from crewai_py.llm.adapters import as_llm
from crewai_py.llm.dicts import as_dict, text_of, to_dicts
from crewai_py.llm.presets import split_model
from crewai_py.net.credentials import from_environment
from crewai_py.outputs import Usage
from crewai_py.run.calling import call_function, enclosing_step
from crewai_py.run.step import Step, StepContext

__all__ = ["LLM", "BaseLLM", "LLMContextLengthExceededError"]

DEFAULT_MODEL = "gpt-6-luna"
_STOCK_CALL = LLM.call  # A project's tests may patch the class.


def core_model(
    given: Any, retries: int = 2, originals: Originals | None = None
) -> core.BaseLLM | None:
    given = declared_model(given)
    who = functools.partial(_who_asks, originals or Originals())
    if given is None or isinstance(given, core.BaseLLM):
        model = as_llm(given, "llm=")
        return (
            ProjectModel(model, given, 0, who) if model and crewai_event_bus.is_heard() else given
        )
    if isinstance(given, LLM) and getattr(given.call, "__func__", None) is _STOCK_CALL:
        model = given._core_client()
    elif hasattr(given, "invoke") and not hasattr(given, "call"):
        model = _LangChainModel(given)
    elif not hasattr(given, "call") and (name := _name_of_model(given)):
        read = ("temperature", "max_tokens", "timeout", "api_key", "base_url", "api_base")
        model = LLM(name, **{each: getattr(given, each, None) for each in read})._core_client()
    else:
        as_llm(given, "llm=")  # It says what is wrong with anything else.
        model = _OwnModel(given)
    return ProjectModel(model, given, retries, who)


def _who_asks(originals: Originals, request: core.Request) -> dict[str, Any]:
    task, agent = originals.tasks.get(request.task), originals.agent(request.agent, request.task)
    return {"from_task": task, "from_agent": agent, "agent_role": request.agent or None}


def declared_model(given: Any) -> Any:
    """What an agent keeps as its `llm`."""
    if isinstance(given, str):
        return LLM(given) if given.strip() else None
    return LLM(**given) if isinstance(given, Mapping) else given


def create_llm(llm_value: Any = None) -> Any:
    return declared_model(llm_value) or default_llm() or LLM(DEFAULT_MODEL)


def agents_model(given: Any) -> Any:
    """With none given, the default model as the environment now names it."""
    if model := declared_model(given):
        return model
    try:
        model = create_llm()
    except ConfigError:  # Only a kickoff that needs the default says what is wrong with it.
        model = LLM(DEFAULT_MODEL)
    model._is_default = True
    return model


def chosen_model(own: Any, crews: Any) -> Any:
    """An agent's default that it has not changed yields to its crew's model, and to an environment
    that has changed since. None is the default of now."""
    if getattr(own, "_is_default", None) is not True:
        return own or crews
    now = None if crews else default_llm()
    is_current = now and (now._given, now.base_url, now.api_key) == (
        own._given,
        own.base_url,
        own.api_key,
    )
    return own if is_current else crews


def default_model(retries: int, originals: Originals | None = None) -> core.BaseLLM | None:
    is_patched = LLM.call is not _STOCK_CALL  # Then it needs no key.
    return core_model(create_llm() if is_patched else default_llm(), retries, originals)


def default_llm() -> LLM | None:
    """The core's default, but that CrewAI takes BASE_URL and API_BASE for the provider's own."""
    name = from_environment(("MODEL", "MODEL_NAME", "OPENAI_MODEL_NAME"))
    url = from_environment(("BASE_URL", "OPENAI_API_BASE", "OPENAI_BASE_URL", "API_BASE"))
    if not (name or url):
        found = core.default_llm()
        return LLM(f"{found.provider}/{found.model}") if found else None
    preset, _ = split_model(name or DEFAULT_MODEL, url)
    if url and preset.name == "openai":
        return LLM(
            name or DEFAULT_MODEL, base_url=url, api_key=from_environment(["OPENAI_API_KEY"])
        )
    own_url = from_environment(("BASE_URL", "API_BASE"))
    # Another hosted provider's requests must not go to an address meant for OpenAI.
    return LLM(name, base_url=own_url or (None if preset.hosted else url or None))


class _OwnModel(core.BaseLLM):
    """An object with a `call(messages)` of the project's own, which may be async."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self.model = _name_of_model(target) or type(target).__name__
        self._parameters = inspect.signature(target.call).parameters
        supports = getattr(target, "supports_function_calling", bool)
        self.native_tools = self._takes("tools") and supports() is True
        self.context_window = _window_of(target)

    def _takes(self, name: str) -> bool:
        kinds = [each.kind for each in self._parameters.values()]
        return name in self._parameters or inspect.Parameter.VAR_KEYWORD in kinds

    async def complete(self, request: core.Request) -> core.Reply:
        call = current_call.get()
        assert call, "it is asked through a ProjectModel"
        task = call.who["from_task"]
        is_typed = request.output_schema and request.purpose == "task"
        offered = {
            "tools": tool_dicts(request),
            "callbacks": [],
            "available_functions": None,  # The run calls the tools, so that it can record them.
            "from_task": task,
            "from_agent": call.who["from_agent"],
            "response_model": _model_of(task) if is_typed else None,
        }
        keywords = {name: value for name, value in offered.items() if self._takes(name)}
        messages = [
            {key: value for key, value in each.items() if key not in ("failed", "delegated")}
            for each in to_dicts(request.messages)
        ]
        step = enclosing_step.get() or Step(StepContext(run_id=""), "llm_call", "", "")
        answer = await call_function(
            step, functools.partial(self._target.call, messages, **keywords)
        )
        return dataclasses.replace(self._as_reply(answer), usage=call.usage)

    def _as_reply(self, answer: Any) -> core.Reply:
        if isinstance(answer, str | None):
            return core.Reply(answer or "")
        if hasattr(answer, "model_dump_json"):
            return core.Reply(answer.model_dump_json())
        calls = [_as_call(each) for each in answer] if isinstance(answer, list) else []
        if calls and all(call.name for call in calls):
            return core.Reply("", calls, "tool_calls")
        if isinstance(answer, dict | list):
            return core.Reply(json.dumps(answer, ensure_ascii=False, default=str))
        raise ModelError(
            f"{self.model}.call() must return text or a list of tool calls, not a "
            f"{type(answer).__name__}.",
            reason="bad_request",
        )


def _window_of(target: Any) -> int | None:
    """What a class says itself, and not the guess that it inherits."""
    method: Callable[[], Any] | None = getattr(target, "get_context_window_size", None)
    is_own = method and not getattr(method, "__module__", "").startswith("crewai_py.")
    size = method() if method and is_own else getattr(target, "context_window", None)
    return size if isinstance(size, int) and size > 0 else None


def _model_of(task: Any) -> Any:
    return getattr(task, "output_pydantic", None) or getattr(task, "output_json", None)


def _as_call(given: Any) -> core.ToolCall:
    """From a dict or an object, in the form of OpenAI, Anthropic, Gemini or Bedrock."""

    def first(owner: Any, *names: str) -> Any:
        values = (
            owner.get(n) if isinstance(owner, Mapping) else getattr(owner, n, None) for n in names
        )
        return next((value for value in values if value is not None), None)

    function = first(given, "function", "function_call") or given
    arguments = first(function, "arguments", "input", "args")
    name = "" if arguments is None and function is given else first(function, "name")
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):  # The run repairs it, or tells the model.
            arguments = json.loads(arguments)
    id = first(given, "call_id", "id", "toolUseId")
    return core.ToolCall(name or "", arguments or {}, str(id or ""))


class _LangChainModel(core.BaseLLM):
    """A LangChain model, which is known by its `invoke`."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self.model = _name_of_model(target) or type(target).__name__
        self.native_tools = hasattr(target, "bind_tools")

    async def complete(self, request: core.Request) -> core.Reply:
        # Not `ainvoke`: its client would stay bound to the first of our event loops.
        return await in_thread(functools.partial(self._complete, request))

    def _complete(self, request: core.Request) -> core.Reply:
        if any(message.images for message in request.messages):
            raise ModelError('For images, pass llm="provider/name".', reason="bad_request")
        answer = self._bound(request).invoke([as_dict(each) for each in request.messages])
        if isinstance(answer, str):  # From a model that is no chat model.
            return core.Reply(answer)
        calls = [*getattr(answer, "tool_calls", ()), *getattr(answer, "invalid_tool_calls", ())]
        used = getattr(answer, "usage_metadata", None) or {}
        ending = getattr(answer, "response_metadata", {})
        finish_reason: Literal["stop", "tool_calls", "length"]
        if ending.get("finish_reason", ending.get("stop_reason")) in ("length", "max_tokens"):
            finish_reason = "length"
        else:
            finish_reason = "tool_calls" if calls else "stop"
        return core.Reply(
            text_of(answer.content),
            [
                core.ToolCall(each["name"] or "", each["args"], each.get("id") or "")
                for each in calls
            ],
            finish_reason,
            Usage(used.get("input_tokens", 0), used.get("output_tokens", 0)),
        )

    def _bound(self, request: core.Request) -> Any:
        if not request.tools:
            return self._target
        tools = [{"type": "function", "function": dataclasses.asdict(t)} for t in request.tools]
        choice = {"tool_choice": "none"} if request.tool_choice == "none" else {}
        try:
            return self._target.bind_tools(tools, **choice)
        except NotImplementedError:
            self.native_tools = False
            raise ModelError(f"{self.model} cannot bind tools.", reason="no_tools") from None


def _name_of_model(given: Any) -> str:
    names = (getattr(given, each, None) for each in ("model", "model_name", "deployment_name"))
    return next((name for name in names if name and isinstance(name, str)), "")
