"""A flow as data, in CrewAI's format `crewai.flow/v1`. Reading one runs none of the code it names.

Each class's annotations are the keys of one mapping of the format. A key that is a Python keyword
has an underscore after it as an attribute.
"""

from __future__ import annotations

import contextlib
import functools
import os
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from crewai_py._util.checks import suggestion
from crewai_py._util.json import Json
from crewai_py._util.yaml import load_yaml, read_yaml
from crewai_py.compat.errors import ConfigValueError, familiar_errors
from crewai_py.compat.flow.expressions import Expression
from crewai_py.compat.flow.persistence import FlowPersistence
from crewai_py.compat.keywords import default_of, no_effect
from crewai_py.schema import InvalidValue, Shape

MAX_DEPTH = 50

_ROOTS = ("state", "outputs")
_Condition = str | dict[str, Any]
"""A step's name or a label; or `{"and": [...]}` or `{"or": [...]}` of further conditions."""


class DefinitionError(ConfigValueError):
    """`args` are the cause, and the keys that lead to its place."""

    def __str__(self) -> str:
        cause, *keys = self.args
        return f"{'.'.join(keys)}: {cause}" if keys else str(cause)


@contextlib.contextmanager
def at(*keys: object) -> Iterator[None]:
    try:
        yield
    except (DefinitionError, InvalidValue) as error:
        cause, *inner = error.args
        raise DefinitionError(cause, *map(str, keys), *inner) from error.__cause__


class Definition:
    other_keys: ClassVar[Literal["refused", "ignored", "kept"]] = "refused"

    def __init__(self, /, **keys: Any) -> None:
        hints = _hints(type(self))
        for key, value in keys.items():
            if (name := f"{key}_" if f"{key}_" in hints else key) in hints:
                with at(key):
                    vars(self)[name] = _read(hints[name], value)
            elif self.other_keys == "kept":
                vars(self)[key] = value
            else:
                hint = suggestion(key, [each.rstrip("_") for each in hints])
                if self.other_keys == "refused":
                    raise DefinitionError(f"there is no such key. {hint}", key)
                no_effect(f"The key {key!r} of a flow's declaration", hint)
        for name in [each for each in hints if each not in vars(self)]:
            if not hasattr(self, name):
                raise DefinitionError("this key is required.", name.rstrip("_"))
            vars(self)[name] = _read(hints[name], default_of(self, name))
        self._check()

    def _check(self) -> None:
        pass

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.model_dump() == other.model_dump()

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.to_dict()})"

    @classmethod
    def model_validate(cls, data: Any) -> Self:
        _expect_shallow(data, MAX_DEPTH)
        return typing.cast(Self, _read(cls, data))

    def to_dict(self, *, exclude_none: bool = True) -> Json:
        """As it would stand in a file."""
        return self.model_dump(by_alias=True, exclude_none=exclude_none)

    def model_dump(self, *, by_alias: bool = False, exclude_none: bool = False, **_: Any) -> Json:
        def dumped(value: Any) -> Any:
            if isinstance(value, Definition):
                return value.model_dump(by_alias=by_alias, exclude_none=exclude_none)
            if isinstance(value, dict):
                return {key: dumped(each) for key, each in value.items()}
            if isinstance(value, FlowPersistence):
                return value.model_dump()
            return list(map(dumped, value)) if isinstance(value, list) else value

        hints = _hints(type(self))
        return {
            name.rstrip("_") if by_alias and name in hints else name: dumped(value)
            for name, value in vars(self).items()
            if not (name.startswith("_") or (exclude_none and value is None))
        }


def _keys_of(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind).items()
    return {n: h for n, h in hints if n != "other_keys" and not n.startswith("_")}


_hints: Callable[[Any], dict[str, Any]] = functools.cache(_keys_of)


def _is_definition(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Definition)


def _read(hint: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    choices = arguments if origin in (types.UnionType, typing.Union) else (hint,)
    if hint is Any or (value is None and types.NoneType in choices):
        return value
    if kinds := [each for each in choices if _is_definition(each)]:
        return _definition(kinds, value)
    if origin is dict and _is_definition(arguments[1]) and isinstance(value, Mapping):
        return {str(key): _read_at(key, arguments[1], each) for key, each in value.items()}
    if origin is list and _is_definition(arguments[0]) and isinstance(value, list):
        return [_read_at(index, arguments[0], each) for index, each in enumerate(value)]
    if any(map(_is_definition, arguments)):
        raise DefinitionError(f"expected a {'list' if origin is list else 'mapping'}.")
    if isinstance(value, Mapping) and dict[str, Any] in choices:  # It may hold live objects.
        return dict(value)
    return _shape(hint).load(value)


_shape = functools.cache(Shape)


def _read_at(key: object, hint: Any, value: Any) -> Any:
    with at(key):
        return _read(hint, value)


def _definition(kinds: list[Any], value: Any) -> Any:
    """Of several kinds, a mapping's `call` or `type` says which it is; by default the first."""
    if isinstance(value, tuple(kinds)):
        return value
    if not isinstance(value, Mapping):
        raise DefinitionError(f"expected a mapping, not a {type(value).__name__}.")
    kind = kinds[0]
    if len(kinds) > 1:
        tag = "call" if hasattr(kind, "call") else "type"
        by_tag = {getattr(each, tag): each for each in kinds}
        if (name := str(value.get(tag, getattr(kind, tag)))) not in by_tag:
            raise DefinitionError(f"{name!r} cannot stand here. {suggestion(name, by_tag)}", tag)
        kind = by_tag[name]
    return kind(**{str(key): each for key, each in value.items()})


def _expect_shallow(data: Any, levels: int) -> None:
    if isinstance(data, Mapping | list):
        if not levels:
            raise DefinitionError(f"A flow's declaration can be {MAX_DEPTH} levels deep at most.")
        for each in data.values() if isinstance(data, Mapping) else data:
            _expect_shallow(each, levels - 1)


def _expect_name(name: str) -> None:
    if not (name.isascii() and name.isidentifier()):
        raise DefinitionError("a name must match [A-Za-z_][A-Za-z0-9_]*.", name)


# The state and the settings


class _State(Definition):
    default: dict[str, Any] | None = None


class FlowDictStateDefinition(_State):
    type: Literal["dict"] = "dict"


class FlowPydanticStateDefinition(_State):
    type: Literal["pydantic"] = "pydantic"
    ref: str | None = None
    json_schema: dict[str, Any] | None = None
    """Used if `ref` cannot be imported."""


class FlowJsonSchemaStateDefinition(_State):
    type: Literal["json_schema"] = "json_schema"
    json_schema: dict[str, Any]


class FlowUnknownStateDefinition(_State):
    """A state that could not be described. It runs as a dict."""

    type: Literal["unknown"] = "unknown"
    ref: str | None = None


FlowStateDefinition = (
    FlowDictStateDefinition
    | FlowPydanticStateDefinition
    | FlowJsonSchemaStateDefinition
    | FlowUnknownStateDefinition
)


class _Settings(Definition):
    other_keys = "ignored"


class FlowConfigDefinition(_Settings):
    tracing: bool | None = None
    stream: bool = False
    memory: dict[str, Any] | None = None
    input_provider: str | None = None
    suppress_flow_events: bool = False
    max_method_calls: int = 100
    defer_trace_finalization: bool = False
    checkpoint: bool | dict[str, Any] | None = None


class FlowPersistenceDefinition(_Settings):
    enabled: bool = False
    verbose: bool = False
    persistence: Any = None


class FlowHumanFeedbackDefinition(_Settings):
    message: str
    emit: list[str] | None = None
    llm: Any = None
    default_outcome: str | None = None
    metadata: dict[str, Any] | None = None
    provider: Any = None
    learn: bool = False
    learn_source: str = "hitl"
    learn_strict: bool = False


class FlowConversationalRouterDefinition(_Settings):
    prompt: str | None = None
    response_format: Any = None
    llm: Any = None
    routes: list[str] | None = None
    route_descriptions: dict[str, str] | None = None
    default_intent: str | None = "converse"
    fallback_intent: str | None = "converse"
    intent_field: str = "intent"


class FlowConversationalDefinition(_Settings):
    enabled: bool = True
    system_prompt: str | None = None
    llm: Any = None
    router: FlowConversationalRouterDefinition | None = None
    answer_from_history_prompt: str | None = None
    default_intents: list[str] | None = None
    intent_llm: Any = None
    answer_from_history_llm: Any = None
    visible_agent_outputs: Literal["all"] | list[str] | None = None
    defer_trace_finalization: bool = True
    trace_scope: Literal["turn", "session"] | None = None
    builtin_routes: list[str] = ["converse", "end"]  # noqa: RUF012 - An instance gets a copy.
    internal_routes: list[str] = ["answer_from_history"]  # noqa: RUF012


# What a step does


class _Action(Definition):
    def check_expressions(self, roots: tuple[str, ...], place: str) -> None:
        for name, template in self._templates().items():
            Expression(template).validate_template(allowed_roots=roots, source=f"{place}.{name}")

    def _templates(self) -> Json:
        return {}


class _Call(_Action):
    ref: str
    """As `module:name`."""
    with_: dict[str, Any] | None = None

    def _templates(self) -> Json:
        return {"with": self.with_}


class FlowCodeActionDefinition(_Call):
    call: Literal["code"] = "code"


class FlowToolActionDefinition(_Call):
    call: Literal["tool"] = "tool"


class AgentDefinition(Definition):
    """Its other keys are those of an agent in a JSON project."""

    other_keys = "kept"
    input: str | list[dict[str, Any]]


class CrewDefinition(Definition):
    """Its other keys are those of a JSON project's crew."""

    other_keys = "kept"
    agents: dict[str, Any] | list[dict[str, Any]]
    tasks: list[dict[str, Any]]
    inputs: dict[str, Any] | None = None


class FlowAgentActionDefinition(_Action):
    call: Literal["agent"] = "agent"
    with_: AgentDefinition

    def _templates(self) -> Json:
        return {"with.input": self.with_.input}


class FlowCrewActionDefinition(_Action):
    call: Literal["crew"] = "crew"
    from_declaration: str | None = None
    with_: CrewDefinition | None = None
    inputs: dict[str, Any] | None = None

    def _check(self) -> None:
        if bool(self.from_declaration) == bool(self.with_):
            raise DefinitionError("a crew action requires exactly one of from_declaration or with.")

    def _templates(self) -> Json:
        return {"with.inputs": self.with_ and self.with_.inputs, "inputs": self.inputs}


class FlowExpressionActionDefinition(_Action):
    call: Literal["expression"] = "expression"
    expr: str

    def check_expressions(self, roots: tuple[str, ...], place: str) -> None:
        Expression(self.expr).validate_expression(allowed_roots=roots, source=f"{place}.expr")


class FlowScriptActionDefinition(_Action):
    call: Literal["script"] = "script"
    code: str
    language: Literal["python"] = "python"


FlowAtomicActionDefinition = (
    FlowCodeActionDefinition
    | FlowToolActionDefinition
    | FlowCrewActionDefinition
    | FlowAgentActionDefinition
    | FlowExpressionActionDefinition
    | FlowScriptActionDefinition
)


class FlowEachStepDefinition(Definition):
    name: str
    if_: str | None = None
    action: FlowAtomicActionDefinition

    def _check(self) -> None:
        _expect_name(self.name)


class FlowEachActionDefinition(_Action):
    call: Literal["each"] = "each"
    in_: str
    do: list[FlowEachStepDefinition]

    def _check(self) -> None:
        if not self.do:
            raise DefinitionError("it must contain at least one step.", "do")
        if len({step.name for step in self.do}) < len(self.do):
            raise DefinitionError("step names must be unique.", "do")

    def check_expressions(self, roots: tuple[str, ...], place: str) -> None:
        Expression(self.in_).validate_expression(allowed_roots=roots, source=f"{place}.in")
        roots += ("item",)
        for index, step in enumerate(self.do):
            where = f"{place}.do[{index}]"
            if step.if_ is not None:
                Expression(step.if_).validate_expression(allowed_roots=roots, source=f"{where}.if")
            step.action.check_expressions(roots, f"{where}.action")


FlowActionDefinition = FlowAtomicActionDefinition | FlowEachActionDefinition


# The flow


class FlowMethodDefinition(_Settings):
    description: str | None = None
    do: FlowActionDefinition
    start: bool | _Condition | None = None
    listen: _Condition | None = None
    router: bool = False
    emit: list[str] | None = None
    human_feedback: FlowHumanFeedbackDefinition | None = None
    persist: FlowPersistenceDefinition | None = None

    @property
    def is_start(self) -> bool:
        return bool(self.start)

    def _check(self) -> None:
        if self.human_feedback and self.human_feedback.emit:
            self.router, self.emit = True, None
        for key, condition in (("start", self.start), ("listen", self.listen)):
            with at(key):
                names_in(condition if isinstance(condition, dict) else None)


def names_in(condition: Any) -> list[str]:
    """Those of the steps and labels that it waits for."""
    if condition is None or isinstance(condition, str):
        return [condition] if condition else []
    match list(condition.items()) if isinstance(condition, dict) else None:
        case [("and" | "or", [_, *_] as parts)]:
            return [name for part in parts for name in names_in(part or ())]
    raise DefinitionError("a condition is a name, or has one key, `and` or `or`, with a list.")


class FlowDefinition(_Settings):
    schema_: Literal["crewai.flow/v1"] = "crewai.flow/v1"
    name: str
    description: str | None = None
    state: FlowStateDefinition | None = None
    config: FlowConfigDefinition = {}  # type: ignore[assignment]  # noqa: RUF012 - It is read too.
    persist: FlowPersistenceDefinition | None = None
    conversational: FlowConversationalDefinition | None = None
    methods: dict[str, FlowMethodDefinition] = {}  # noqa: RUF012
    _source_path: Path | None = None

    @classmethod
    def from_declaration(
        cls, *, contents: Any = None, path: str | os.PathLike[str] | None = None
    ) -> Self:
        """`contents` is YAML or JSON text, a dict or a definition. `path` names such a text."""
        source = None
        with familiar_errors():
            if isinstance(contents, str):
                contents = read_yaml(contents, "The flow's declaration")
            elif contents is None and path is not None:
                contents = load_yaml(source := Path(path).expanduser().resolve())
            elif contents is None:
                raise DefinitionError("Provide contents or path.")
        if not isinstance(contents, Mapping | cls):
            found = "is empty" if contents is None else f"is a {type(contents).__name__}"
            where = source or "The flow's declaration"
            raise DefinitionError(f"{where} {found}. It must contain a mapping, with a `name`.")
        definition = cls.model_validate(contents)
        definition._source_path = source or definition._source_path
        return definition

    @property
    def source_path(self) -> Path | None:
        return self._source_path

    @property
    def source_dir(self) -> Path | None:
        return self._source_path and self._source_path.parent

    def _check(self) -> None:
        for name, method in self.methods.items():
            with at("methods"):
                _expect_name(name)
            if name in names_in(method.listen):
                cause = f"the condition references the handler name {name!r}. Rename one of them."
                raise DefinitionError(cause, "methods", name, "listen")
            method.do.check_expressions(_ROOTS, f"methods.{name}.do")
