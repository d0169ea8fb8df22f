"""A flow, offered. A caller sets the public fields of a new state."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import typing
from collections.abc import Iterable, Iterator
from typing import Any

from crewai_py.errors import ConfigError
from crewai_py.flow.base import Flow
from crewai_py.flow.graph import graph_of
from crewai_py.flow.holder import Holder
from crewai_py.flow.parts import is_model
from crewai_py.flow.state import made_from
from crewai_py.offers.base import Answer, Json, Offer, Setting, tool_name
from crewai_py.run.launch import Inputs, RunOptions
from crewai_py.run.outputs import Output
from crewai_py.schema import InvalidValue, Shape, to_json
from crewai_py.schema.records import OPTIONAL, Field, docstring, fields_of
from crewai_py.schema.shape import shape_of_fields


class FlowOffer(Offer):
    kind = "flow"

    def __init__(self, given: Flow[Any] | type[Flow[Any]], setting: Setting) -> None:
        self._given, flow = given, _instance_of(given)
        super().__init__(setting, flow._settings)
        self._graph = graph_of(type(flow))
        title = flow._settings.name or self._graph.name
        self.name = tool_name(title)
        self.description = docstring(type(flow)) or f"Runs the flow {title}."
        with flow._holder.one_run() as self._template:
            fields = list(_fields_of(self._template))
        takes_any, names = not fields and _is_dict(self._template), {f.name for f in fields}
        known = _as_offered(setting.inputs, self._template)
        self._fixed = {k: v for k, v in known.items() if takes_any or k in names}
        offered = [each for each in fields if each.name not in self._fixed and _is_public(each)]
        # By its schema alone, so that inputs stay JSON, which the state then reads.
        self.takes = Shape(shape_of_fields(offered, extra=takes_any).schema)

    async def run(self, inputs: Inputs, options: RunOptions) -> Answer:
        flow = self._given() if isinstance(self._given, type) else self._copy_of(self._given)
        value = await flow.kickoff_async(inputs, **options)
        assert flow.output
        data = None
        with contextlib.suppress(InvalidValue):  # A flow may return any object.
            data = to_json(value.value if isinstance(value, Output) else value)
        return Answer(
            flow.output.raw, data, failed_parts=list(flow.output.errors), output=flow.output
        )

    def _copy_of(self, flow: Flow[Any]) -> Flow[Any]:
        """An instance is one run at a time, and callers do not take turns."""
        twin = copy.copy(flow)
        twin._holder = Holder(self._template)
        return twin

    def _read(self, arguments: Json) -> Inputs:
        inputs = {**self.takes.load(arguments), **self._fixed}
        if private := [name for name in arguments if name.startswith("_")]:  # In a bare dict.
            raise self._wrong([f"{name}: this name is private" for name in private])
        try:
            made_from(self._template, inputs)  # The state's own validators may still refuse.
        except ConfigError as error:
            raise self._wrong([str(error.__cause__ or error)]) from None
        return inputs

    def _needs_for_a_person(self) -> Iterable[str]:
        asking = (step for step in self._graph.steps.values() if step.asks)
        return [f"The step {step.name!r} of {self._graph.name} asks a person" for step in asking]


def _instance_of(given: Flow[Any] | type[Flow[Any]]) -> Flow[Any]:
    if not isinstance(given, type):
        return given
    try:
        return given()
    except TypeError as error:
        raise ConfigError(f"Cannot make a {given.__name__}: {error}. Serve an instance.") from None


def _as_offered(inputs: Inputs, template: Any) -> Inputs:
    """A pydantic field is fixed by either of its names, or a caller could set it by the other."""
    by_alias = isinstance(template, type)
    kind: Any = template if by_alias else type(template)
    offered = {
        each: (by_alias and info.alias) or name
        for name, info in (kind.model_fields.items() if is_model(kind) else ())
        for each in (name, info.alias)
    }
    return {offered.get(name, name): value for name, value in inputs.items()}


def _is_dict(template: Any) -> bool:
    kind = typing.get_origin(template) or template
    return issubclass(kind if isinstance(kind, type) else type(template), dict)


def _fields_of(template: Any) -> Iterator[Field]:
    """Of a state's class; or of a value, which has them all already, and is not shown."""
    kind: Any = typing.get_origin(template) or template
    if isinstance(kind, type):
        yield from _declared(kind, by_alias=True)
    elif isinstance(template, dict):
        for name, value in template.items():
            plain = isinstance(value, str | bool | list | dict)
            hint = type(value) if plain else float if isinstance(value, float) else Any
            yield Field(str(name), int if type(value) is int else hint, OPTIONAL)
    else:
        for each in _declared(type(template), by_alias=False):
            yield dataclasses.replace(each, default=OPTIONAL)


def _declared(kind: Any, *, by_alias: bool) -> list[Field]:
    if is_model(kind):
        return [
            Field((by_alias and info.alias) or name, info.annotation, info, info.description or "")
            for name, info in kind.model_fields.items()
        ]
    if not (dataclasses.is_dataclass(kind) or typing.is_typeddict(kind)):
        return []
    try:
        fields = fields_of(kind, (), {})
    except NameError as error:
        raise ConfigError(f"The state {kind.__name__} cannot be described: {error}.") from None
    # A flow starts a TypedDict empty, and its steps fill it.
    empty = typing.is_typeddict(kind)
    return [dataclasses.replace(each, default=OPTIONAL) if empty else each for each in fields]


def _is_public(field: Field) -> bool:
    """Neither private by its name, nor a live object that JSON cannot give."""
    try:
        shape_of_fields([field])
    except ConfigError:
        return False
    return not field.name.startswith("_")
