"""What a reply comes down to, and the reading that every reply needs. It does no I/O."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from crewai_py._util.frozen import frozen
from crewai_py.llm.messages import ToolCall, ToolSpec
from crewai_py.schema import InvalidValue

IsTool = Callable[[str], bool]

_SIGNS_OF_MARKUP = frozenset("<[◁")
_WRAPPERS = ("properties", "arguments", "parameters", "args", "kwargs", "input")
_LABELS = {"type", "name", "title", "description", "required", "additionalProperties", "default"}
_NOT_AN_OBJECT = "the arguments must be a JSON object"


@frozen
class Answer:
    text: str
    cut_off: bool = False
    """The model ran out of tokens while writing it."""


@frozen
class UseTools:
    calls: Sequence[ToolCall]
    said: str = ""
    """What the model wrote before the calls. Whatever it wrote after them is dropped."""


@frozen
class AskAgain:
    reason: Literal[
        "empty", "unreadable", "bad_call", "cut_off", "answer_now", "json_check", "json_no_fit"
    ]
    """The part of `Prompts` that tells the model."""
    said: str = ""


@frozen
class Unfinished:
    """What reads as an answer, from an agent that was not done."""

    reason: Literal["max_tokens", "max_iter"]
    said: str


NextAction = Answer | UseTools | AskAgain | Unfinished


def without_thinking(text: str) -> str | None:
    """None if the thinking never ends. Most replies have none, and need no reader loaded."""
    if _SIGNS_OF_MARKUP.isdisjoint(text) and "assistant" not in text:
        return text
    from crewai_py.engine.thinking import remove_thinking

    return remove_thinking(text)


# A call's arguments, which are unwrapped where there is only one way to read them


def read_arguments(given: Any, spec: ToolSpec) -> dict[str, Any]:
    """The arguments as a dict, still to be coerced and validated. Raises `InvalidValue`."""
    properties = spec.parameters.get("properties", {})
    if isinstance(given, str):
        from crewai_py.engine.loose_json import parse_arguments

        given = parse_arguments(given, spec)
    if isinstance(given, list | tuple) and len(given) == 1 and _is_arguments(given[0], spec):
        given = given[0]
    if isinstance(given, tuple):  # Call syntax, by position.
        if len(given) > len(properties):
            raise InvalidValue(f"expected at most {len(properties)} arguments")
        given = dict(zip(properties, given, strict=False))
    if not isinstance(given, dict):
        given = {} if given in (None, []) else {_only_parameter(spec): given}
    arguments = unwrap(given, properties, spec.name)
    return {name: _value(name, value, spec) for name, value in arguments.items()}


def unwrap(value: dict[str, Any], properties: Mapping[str, Any], name: str = "") -> dict[str, Any]:
    """The object inside `{"properties": {...}}` and its like, unless those are real properties."""
    for key in (*_WRAPPERS, name):
        if key in value and isinstance(value[key], dict) and value.keys() <= {key, *_LABELS}:
            echoed = value.get("type") == "object" and key not in properties
            if echoed or not value.keys() & properties.keys():
                return dict(value[key])
    return value


def example_input(spec: ToolSpec) -> str:
    """What a prompt shows as a call's input. It is not JSON, so that a copy cannot run."""
    properties = spec.parameters.get("properties", {})
    pairs = (f'"{name}": {_placeholder(properties.get(name))}' for name in _main_parameters(spec))
    return "{" + ", ".join(pairs) + "}"


def _placeholder(schema: Any) -> str:
    kind = schema.get("type") if isinstance(schema, dict) else None
    return f"<{kind if isinstance(kind, str) else 'value'}>"


def _main_parameters(spec: ToolSpec) -> list[str]:
    return list(spec.parameters.get("required") or spec.parameters.get("properties", ()))


def _is_arguments(item: Any, spec: ToolSpec) -> bool:
    """Whether a list's one item is the arguments, rather than an item of a list parameter."""
    properties = spec.parameters.get("properties", {})
    if not isinstance(item, dict):
        return False
    return not item or len(properties) != 1 or bool(item.keys() & {*properties, *_WRAPPERS})


def _only_parameter(spec: ToolSpec) -> str:
    names = _main_parameters(spec)
    if len(names) != 1:
        raise InvalidValue(_NOT_AN_OBJECT)
    return names[0]


def _value(name: str, value: Any, spec: ToolSpec) -> Any:
    """Takes a value out of `{"description": value, "type": "str"}`, but never the schema's own."""
    if isinstance(value, dict | list) or (isinstance(value, str) and not value.isprintable()):
        from crewai_py.schema.escapes import with_backslashes

        value = with_backslashes(value)  # A server that read the JSON made "\frac" a form feed.
    schema = spec.parameters.get("properties", {}).get(name)
    if not isinstance(schema, dict):
        return value
    is_example = isinstance(value, str) and value in (f"<{name}>", _placeholder(schema))
    if is_example or (schema and value == schema):
        raise InvalidValue(f"{name}: that is the example or the schema. Give a real value")
    takes_scalars = schema.get("type") in ("string", "integer", "number", "boolean", "array")
    if isinstance(value, dict) and value.keys() <= {"value", *_LABELS}:
        described = value.get("description")
        echo = described in (None, schema.get("description"), spec.description, name)
        if "value" in value and (takes_scalars or "type" in value) and "properties" not in schema:
            return value["value"] if schema.get("type") != "object" else value
        if not echo and (takes_scalars or ("anyOf" in schema and _no_objects(schema["anyOf"]))):
            return described
    return value


def _no_objects(choices: Any) -> bool:
    return all(
        each.get("type") not in (None, "object") for each in choices if isinstance(each, dict)
    )
