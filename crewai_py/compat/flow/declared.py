"""From a `FlowDefinition` to a flow that runs, and from a flow's class to its definition."""

from __future__ import annotations

import dataclasses
import inspect
from pathlib import Path
from typing import Any

from crewai_py._util.json import Json
from crewai_py.compat.checkpoints import CheckpointConfig
from crewai_py.compat.errors import familiar_errors
from crewai_py.compat.flow import definition as keys
from crewai_py.compat.flow.actions import Actions, imported, instance_of
from crewai_py.compat.flow.conversation import BUILT_IN_STEPS, ConversationConfig, RouterConfig
from crewai_py.compat.flow.definition import DefinitionError, FlowDefinition, at
from crewai_py.compat.flow.diagram import diagram_of
from crewai_py.compat.flow.feedback import feedback_config, human_feedback
from crewai_py.compat.flow.graph import BEGIN, NEVER, emitted_labels, router, start, steps_of
from crewai_py.compat.flow.messages import ConversationState
from crewai_py.compat.flow.persistence import mark_of, never_persist, persist, store_from
from crewai_py.compat.flow.state import FlowState, state_class, with_defaults
from crewai_py.compat.keywords import warn_once
from crewai_py.compat.plain_data import state_data
from crewai_py.compat.project_code import ProjectCode
from crewai_py.flow.containers import is_model
from crewai_py.flow.graph import Trigger, and_, listen, or_
from crewai_py.flow.state import declared_type
from crewai_py.run.step import LOGGER


def declare(flow: Any, definition: FlowDefinition) -> Json:
    """Give a new flow the definition's steps. Returns the keywords for its constructor.

    The steps go into a class of their own, so that one may have any name, such as `state`.
    """
    actions, members = Actions(flow, definition.source_dir), {}
    talk = definition.conversational
    flow.conversational = bool(talk and talk.enabled)
    if talk and talk.enabled:
        members = {name: getattr(flow, name) for name in ("route_conversation", *BUILT_IN_STEPS)}
        flow.builtin_routes, flow.internal_routes = talk.builtin_routes, talk.internal_routes
        if flow.conversational_config is None:
            flow.conversational_config = _conversation(talk, definition.source_dir)
    for name, method in definition.methods.items():
        with at("methods", name):
            members[name] = _step(method, actions)
    with at("persist"):
        flow._flow_declared = _persisted(type(definition.name, (), members), definition.persist)
    flow._flow_tools = actions.tools
    flow.mermaid = lambda: diagram_of(flow._flow_declared, flow.conversational).mermaid()
    with at("config"):
        settings = _settings(definition.config)
    if definition.state and flow.initial_state is None:
        with at("state"), familiar_errors():
            settings["initial_state"] = _state(definition.state, flow.conversational)
    return settings | {"name": definition.name}


def _step(method: keys.FlowMethodDefinition, actions: Actions) -> Any:
    with at("do"):
        step = actions.method(method.do)
    step.__doc__ = method.description
    if method.listen:
        listen(_trigger(method.listen))(step)
    if method.start:
        start(None if method.start is True else _trigger(method.start))(step)
    if method.router:
        router(emit=method.emit)(step)
    elif not (method.start or method.listen):
        listen(NEVER)(step)
    if review := method.human_feedback:
        with at("human_feedback", "provider"):
            provider = _provider(review.provider, "request_feedback")
        human_feedback(**vars(review) | {"provider": provider})(step)
    with at("persist"):
        return _persisted(step, method.persist)


def _trigger(condition: Any) -> Any:
    if isinstance(condition, str):
        return condition
    ((kind, parts),) = condition.items()
    return (and_ if kind == "and" else or_)(*map(_trigger, parts))


def _persisted(target: Any, given: keys.FlowPersistenceDefinition | None) -> Any:
    if given is None:
        return target
    if not given.enabled:
        return never_persist(target)
    return persist(store_from(given.persistence), given.verbose)(target)


def _provider(given: Any, method: str) -> Any:
    if isinstance(given, str):
        given = instance_of(given if ":" in given else ":".join(given.rsplit(".", 1)))
    if given is not None and not hasattr(given, method):
        raise DefinitionError(f"a {type(given).__name__} is no provider: it has no {method}().")
    return given


def _settings(config: keys.FlowConfigDefinition) -> Json:
    settings = dict(vars(config))
    with at("input_provider"):
        settings["input_provider"] = _provider(config.input_provider, "request_input")
    if isinstance(config.checkpoint, dict):
        settings["checkpoint"] = CheckpointConfig(**config.checkpoint)
    if config.memory is not None:
        from crewai_py.compat.memory import Memory

        settings["memory"] = Memory(**config.memory)
    return settings


def _conversation(given: keys.FlowConversationalDefinition, folder: Path | None) -> Any:
    config = _shared(ConversationConfig, given)
    if given.router:
        with ProjectCode(folder or Path.cwd()) as code:
            shape = code.resolved(given.router.response_format)
        config["router"] = RouterConfig(**vars(given.router) | {"response_format": shape})
    return ConversationConfig(**config)


def _shared(kind: Any, source: object) -> Json:
    return {each.name: getattr(source, each.name) for each in dataclasses.fields(kind)}


def _state(given: keys.FlowStateDefinition, is_conversational: bool) -> Any:
    default, schema = given.default or {}, getattr(given, "json_schema", None)
    base = ConversationState if is_conversational else FlowState
    if isinstance(given, keys.FlowPydanticStateDefinition) and given.ref:
        try:
            return with_defaults(_state_model(given.ref, is_conversational), default)
        except DefinitionError as error:
            if schema is None:
                raise
            warn_once(f"The flow's state follows its json_schema, and not its ref: {error}")
    if given.type == "unknown" or (given.type == "pydantic" and not (given.ref or schema)):
        LOGGER.warning("The declared state has no known type; falling back to dict state.")
    if schema is None and not is_conversational:
        return default
    schema = schema or {"properties": {name: {} for name in default}}
    return with_defaults(state_class(base, schema), default)


def _state_model(ref: str, is_conversational: bool) -> Any:
    model = imported(ref)
    if not (isinstance(model, type) and (is_model(model) or issubclass(model, FlowState))):
        raise DefinitionError(f"the ref {ref!r} is no pydantic model.")
    if is_conversational and not issubclass(model, ConversationState):
        return type(model.__name__, (ConversationState, model), {"__module__": model.__module__})
    return model


# The other way


def definition_of(flow: Any, base: type) -> FlowDefinition:
    """`flow` is a subclass of `base`, which is `Flow`."""
    config = {name: getattr(flow, name, None) for name in vars(keys.FlowConfigDefinition())}
    if isinstance(checkpoint := config["checkpoint"], CheckpointConfig):
        config["checkpoint"] = dataclasses.asdict(checkpoint)
    return FlowDefinition(
        name=flow.__name__,
        description=_summary(flow.__doc__, whole=True),
        state=_state_keys(flow.initial_state or declared_type(flow, base)),
        config=config | {"memory": None, "input_provider": _ref(config["input_provider"])},
        persist=_persist_keys(flow),
        conversational=_conversation_keys(flow) if flow.conversational is True else None,
        methods={n: _method_keys(getattr(flow, n), mark) for n, mark in steps_of(flow).items()},
    )


def _summary(text: str | None, *, whole: bool = False) -> str | None:
    text = inspect.cleandoc(text or "")
    return (text if whole else text.partition("\n")[0]) or None


def _ref(given: Any) -> str | None:
    if given is None or isinstance(given, str):
        return given
    named = given if hasattr(given, "__qualname__") else type(given)
    return f"{named.__module__}:{named.__qualname__}"


def _state_keys(template: Any) -> Json | None:
    if template is dict:
        return None
    if isinstance(template, dict):
        return {"type": "dict", "default": template}
    kind = template if isinstance(template, type) else type(template)
    default = None if kind is template else state_data(template)
    is_known = is_model(kind) or issubclass(kind, FlowState)
    return {"type": "pydantic" if is_known else "unknown", "ref": _ref(kind), "default": default}


def _persist_keys(target: object) -> Json | None:
    mark = mark_of(target)
    return mark and {"enabled": True, "verbose": mark.verbose, "persistence": mark.store}


def _conversation_keys(flow: Any) -> Json:
    config = flow.conversational_config or ConversationConfig()
    routes = {"builtin_routes": [*flow.builtin_routes], "internal_routes": [*flow.internal_routes]}
    return vars(config) | routes | {"router": config.router and vars(config.router)}


def _method_keys(method: Any, mark: Any) -> Json:
    condition, review = _condition(mark.trigger), feedback_config(method)
    is_first = mark.starts and (not condition or Trigger("text", BEGIN) in mark.trigger.leaves())
    return {
        "description": _summary(method.__doc__),
        "do": {"call": "code", "ref": _ref(method)},
        "start": (is_first or condition) if mark.starts else None,
        "listen": condition if is_first or not mark.starts else None,
        "router": mark.routes,
        "emit": emitted_labels(method) or None,
        "human_feedback": review and vars(review) | {"emit": review.emit and [*review.emit]},
        "persist": _persist_keys(method),
    }


def _condition(trigger: Trigger | None) -> Any:
    if trigger is None or not trigger.parts:
        return trigger.name if trigger and trigger.name not in (NEVER, BEGIN) else None
    parts = list(filter(None, map(_condition, trigger.parts)))
    return {trigger.kind: parts} if len(parts) > 1 else next(iter(parts), None)
