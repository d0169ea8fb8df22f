"""What a tool is, what it can see of the run, and how a function becomes one."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
import re
import sys
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    NamedTuple,
    ParamSpec,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from crewai_py._util.checks import (
    as_list,
    expect,
    expect_flag,
    expect_positive,
    expect_text,
    strict_keywords,
    suggestion,
)
from crewai_py._util.frozen import frozen
from crewai_py._util.lazy import lists_keywords, regex
from crewai_py.errors import ConfigError, public_description
from crewai_py.llm.messages import Document, Image, ImageSource, InputFiles, ToolSpec, named_sources
from crewai_py.outputs import Fact
from crewai_py.run.calling import Deps, RunContext, name_of
from crewai_py.run.step import Step, StepContext
from crewai_py.schema import Shape
from crewai_py.schema.shape import shape_of_fields
from crewai_py.schema.values import Field

if TYPE_CHECKING:
    from crewai_py.run.hints import Callback

P = ParamSpec("P")
R = TypeVar("R")
_NOT_IN_A_NAME = regex(r"[^\w+#]|_")
_SCALARS = ("string", "integer", "number", "boolean")
_FLAGS = ("result_as_answer", "idempotent", "parallel", "cache", "requires_approval", "enabled")
_HEADING = regex(r"(?:keyword )?(?:args|arguments|parameters|params):?", re.IGNORECASE)
_SPHINX = regex(r":(?:param|parameter|arg) (?:[^:]* )?(\w+):(.*)")
_ENTRY = regex(r"(?:[-*] )?`?(\w+)`?\s*(?:\(.*?\))?\s*(?:[:-](.*))?")


class ToolOptions(TypedDict, total=False):
    """The attributes of `Tool`, as keywords."""

    name: str
    description: str
    args_schema: Any
    timeout: float | None
    result_as_answer: bool
    idempotent: bool
    parallel: bool
    cache: bool
    requires_approval: bool | Callable[..., Any]
    on_error: str | Callback[Exception] | None
    enabled: bool | Callable[[RunContext], Any]


@lists_keywords
class Tool:
    """Subclass it and write `run` (or CrewAI's `_run`), plain or async, with type hints.

    Set the attributes below on the class, or pass them to the constructor. One instance serves
    many runs at once, so keep what belongs to a run in its `deps`.
    """

    name: str = ""
    """By default the class's name in snake case."""
    description: str = ""
    """By default the docstring of `run`, or else of the class."""
    args_schema: Any = None
    """A dataclass, `TypedDict`, pydantic model or JSON Schema, in place of the type hints."""
    timeout: float | None = None
    """Seconds. A call that takes longer is in doubt: it may still have done its work."""
    result_as_answer: bool = False
    """End the task with the result, instead of showing it to the model."""
    idempotent: bool = False
    """Running a call twice does no harm, so one that is in doubt may be tried again."""
    parallel: bool = False
    """Its calls may run beside other such calls of the same turn."""
    cache: bool = False
    """Within one run, answer a repeated call with the first result."""
    requires_approval: bool | Callable[..., Any] = False
    """A person must allow each call. Or a function that says whether, which takes the arguments
    that it names, as in `lambda amount: amount > 100`, or all of them as one dict."""
    on_error: str | Callable[[Exception], Any] | None = None
    """What the model is told when the tool raises: a text, or a function of the exception.
    If that function raises, the task fails. By default, the exception's class alone."""
    enabled: bool | Callable[..., Any] = True
    """Or a function of the `RunContext`, which is asked before each turn and each call."""

    _keeps_result = False
    """Its results stay in a prompt when others are moved out."""
    _is_cacheable = True
    """Whether `Crew(cache=True)` applies to it. Not if an agent's work changes its results."""
    _is_delegated = False
    """Its results are a model's text."""
    _derived_name = ""
    _cached_spec: tuple[object, ToolSpec] | None = None
    _needs_checksum = False

    def __init__(self, **options: Unpack[ToolOptions]) -> None:
        self._take_options(options)

    def _take_options(self, options: ToolOptions) -> None:
        for keyword, value in options.items():
            if keyword not in ToolOptions.__annotations__:
                hint = suggestion(keyword, ToolOptions.__annotations__)
                raise ConfigError(f"A tool has no keyword {keyword!r}. {hint}")
            setattr(self, keyword, value)
        self._check_flags([name for name in _FLAGS if name in options])

    def _check_flags(self, names: Collection[str]) -> None:
        for name in names:
            value, where = getattr(self, name), f"The {name}= of the tool {self.name!r}"
            if name not in ("requires_approval", "enabled"):
                expect_flag(value, where)
            else:
                ok = isinstance(value, bool) or callable(value)
                expect(ok, where, "True, False or a function", value)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A name that was given is inherited. One that came from a base's class name is not.
        if not cls.name or ("name" not in vars(cls) and cls.name == cls._derived_name):
            words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__)
            cls.name = cls._derived_name = words.lower()
        for name in ("on_error", "requires_approval", "enabled"):
            function = vars(cls).get(name)
            if inspect.isfunction(function) and not _is_unbound_method(function):
                setattr(cls, name, staticmethod(function))  # A lambda here is meant as no method.

    def run(self, *args: Any, **keywords: Any) -> Any:
        return self._run(*args, **keywords)

    def _run(self, *args: Any, **keywords: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define a `run` method.")

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """Call it directly, as a unit test does: nothing is coerced, caught or timed."""
        return self.run(*args, **keywords)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    @property
    def spec(self) -> ToolSpec:
        """The name, description and parameters that a model is shown."""
        # The same object until the tool changes, so that a provider need not encode it again.
        signature = self._signature
        made_from = self.name, self.description, signature, self._needs_checksum
        if not self._cached_spec or self._cached_spec[0] != made_from:
            described = self.description or signature.description or self._class_description()
            name = portable_name(self.name, self._needs_checksum)
            spec = ToolSpec(name, described, signature.shape.schema)
            vars(self)["_cached_spec"] = made_from, spec  # A subclass may be a frozen dataclass.
            return spec
        return self._cached_spec[1]

    def _may_overlap(self, arguments: Any) -> bool:
        """Whether this call may run beside others. Its `arguments` are as the model gave them."""
        return self.parallel

    def _may_cache(self, arguments: Any, output: str) -> bool:
        return True

    def _only_reads(self) -> bool:
        return self.cache or (self.idempotent and self.parallel)

    def _describe_error(self, error: Exception) -> str:
        return public_description(error)

    def _class_description(self) -> str:
        return inspect.cleandoc(type(self).__doc__ or "")

    @functools.cached_property
    def _signature(self) -> Signature:
        if type(self).run is not Tool.run:
            return self._read_signature(self.run)
        if type(self)._run is Tool._run:
            raise ConfigError(f"The tool class {type(self).__name__} needs a `run` method.")
        return self._read_signature(self._run)

    def _read_signature(self, function: Any, names: Mapping[str, Any] | None = None) -> Signature:
        expect_text(self.name, "A tool's name=", required=True)
        expect_text(self.description, f"The description= of the tool {self.name!r}")
        expect_positive(self.timeout, f"The timeout= of the tool {self.name!r}")
        ok = self.on_error is None or isinstance(self.on_error, str) or callable(self.on_error)
        expect(ok, f"The on_error= of the tool {self.name!r}", "text or a function", self.on_error)
        self._check_flags(_FLAGS)
        try:
            return Signature(function, self.args_schema, names)
        except ConfigError as error:
            raise type(error)(f"The tool {self.name!r} cannot be used: {error}") from None


class FunctionTool(Tool, Generic[P, R]):
    """What `@tool` makes. Calling it calls the function."""

    def __init__(self, function: Callable[P, R], **options: Unpack[ToolOptions]) -> None:
        self.function = function
        self.name = name_of(function)
        self.__doc__ = function.__doc__
        super().__init__(**options)
        if self.name == "<lambda>":
            raise ConfigError('A lambda has no name to be a tool by. Write tool(fn, name="...").')

    def run(self, *args: P.args, **keywords: P.kwargs) -> R:
        return self.function(*args, **keywords)

    def __call__(self, *args: P.args, **keywords: P.kwargs) -> R:
        return self.function(*args, **keywords)

    def __get__(self, instance: object, owner: type) -> FunctionTool[..., R]:
        """`@tool` on a method gives each instance a tool of its own."""
        if instance is None or not _is_unbound_method(self.function):
            return self
        bound = copy.copy(self)
        bound.function = self.function.__get__(instance, owner)
        return bound

    def _class_description(self) -> str:
        return ""

    @functools.cached_property
    def _signature(self) -> Signature:
        if _is_unbound_method(self.function):
            raise ConfigError(
                f"The tool {self.name!r} is a method. Pass it from an instance, not its class."
            )
        return self._read_signature(self.function)


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> FunctionTool[P, R]: ...
@overload
def tool(
    target: str = ..., /, **options: Unpack[ToolOptions]
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(target: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool of a function: `@tool`, `@tool("name", timeout=5)` or `tool(function)`.

    `help(Tool)` lists the options.
    """
    if isinstance(target, str):
        options["name"] = target
    if target is None or isinstance(target, str):
        return lambda function: _decorate(function, options, sys._getframe(1).f_locals)
    return _decorate(target, options, sys._getframe(1).f_locals)


def _decorate(function: Any, options: ToolOptions, names: Mapping[str, Any]) -> Tool:
    """`names` are the caller's locals, where types that a hint names in quotes may live."""
    if isinstance(function, Tool):
        twin = copy.copy(function)
        vars(twin).pop("_signature", None)
        twin._take_options(options)
        return twin
    expect(callable(function), "tool()", "a function or a name", function)
    made = FunctionTool(function, **options)
    if not _is_unbound_method(function):
        # A type may be defined further down the module; then the kickoff looks again.
        with contextlib.suppress(UnknownAnnotation):
            made._signature = made._read_signature(function, names)
    return made


def _is_unbound_method(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    first = code.co_varnames[: code.co_argcount][:1] if code else ()
    return inspect.isfunction(function) and first == ("self",)


def as_tools(given: Any, where: str) -> list[Tool]:
    """From tools, functions and objects with `as_tool()`. No two that a model could confuse."""
    tools = [_as_tool(each, where) for each in as_list(given, where)]
    seen: dict[str, list[Tool]] = {}
    for each in tools:
        if twins := seen.setdefault(loose_name(portable_name(each.name)), []):
            if any(loose_name(twin.name) == loose_name(each.name) for twin in twins):
                raise ConfigError(
                    f"{where} has two tools named {each.name!r}. A model picks a tool by its "
                    'name, so rename one: tool(function, name="...").'
                )
            # "读取PDF" and "生成PDF" are both "pdf". Only such tools get a checksum, since
            # stored runs hold the name that the model was shown.
            vars(twins[0])["_needs_checksum"] = vars(each)["_needs_checksum"] = True
        twins.append(each)
    return tools


def _as_tool(given: Any, where: str) -> Tool:
    if isinstance(given, Tool):
        return given
    if isinstance(given, type) and issubclass(given, Tool):
        raise ConfigError(f"{where} got a class. Pass an instance: {given.__name__}().")
    if hasattr(type(given), "as_tool") and isinstance(made := given.as_tool(), Tool):
        return made
    expect(callable(given), where, "tools or functions", given)
    return FunctionTool(given)


@functools.lru_cache(maxsize=1024)
def portable_name(name: str, with_checksum: bool = False) -> str:
    """`name` as every provider accepts it: up to 64 ASCII letters, digits, `_` and `-`."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        return name
    import unicodedata
    import zlib

    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    slug = "_".join(re.findall(r"[a-z0-9]+", plain))[:64]
    if slug and not with_checksum:
        return slug
    return f"{slug[:55] or 'tool'}_{zlib.crc32(name.encode(errors='replace')):08x}"


def loose_name(name: str) -> str:
    """A name without the case, quotes, brackets and spacing that models change at will."""
    return _NOT_IN_A_NAME.sub("", name.casefold())


@strict_keywords
class ToolContext(RunContext[Deps]):
    """A tool gets one by annotating a parameter with this class. The model never sees it.

    In a unit test, make one yourself, `ToolContext(deps=...)`, and look at `added_facts`,
    `state` and `warnings` afterwards.
    """

    def __init__(
        self,
        deps: Any = None,
        *,
        inputs: Mapping[str, Any] | None = None,
        owner: str | None = None,
        state: Mapping[str, Any] | None = None,
        _step: Step | None = None,
        _llm: Any = None,
    ) -> None:
        if _step is None:
            context = StepContext("test", owner, deps, inputs or {}, state=state or {})
            _step = Step(context, "tool", "", "")
        super().__init__(_step)
        self._llm = _llm
        """The model of the agent that calls."""
        self.added_facts: list[Fact] = []
        self.warnings: list[str] = []

    def add_fact(self, fact: Fact) -> None:
        """Keep `fact` with the result, if this call succeeds."""
        expect(isinstance(fact, Fact), "add_fact()", "a Fact(claim, ...)", fact)
        self.added_facts.append(fact)

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """Tell listeners, and an MCP caller, how far this call has come."""
        attrs = {"progress": done, "total": total}
        self._step.emit("tool_progress", attrs=attrs, content={"message": message})

    def warn(self, text: str) -> None:
        self.warnings.append(text)
        super().warn(text)

    def _warn_of(self, text: str, error: Exception) -> None:
        self.warnings.append(text)
        self._step.warn_of(text, error)


@strict_keywords
@frozen
class ToolResult:
    """Return it from a tool to give more than a value."""

    output: Any
    """What the model is told."""
    facts: Sequence[Fact] = ()
    final: bool = False
    """Make `output` the task's answer, as `result_as_answer` does for every call."""
    images: Sequence[ImageSource] = ()
    """For the model to look at, after `output`."""
    files: InputFiles = ()
    """For the model to read, as a task's `input_files`."""

    def __post_init__(self) -> None:
        expect_flag(self.final, "ToolResult(final=)")
        facts = as_list(self.facts, "ToolResult(facts=)")
        for fact in facts:
            expect(isinstance(fact, Fact), "ToolResult(facts=)", "a list of Fact objects", fact)
        images = map(Image.load, as_list(self.images, "ToolResult(images=)"))
        object.__setattr__(self, "facts", tuple(facts))
        object.__setattr__(self, "images", tuple(images))
        files = named_sources(self.files, "ToolResult(files=)")
        object.__setattr__(self, "files", tuple(Document.load(x, name) for name, x in files))


# From a function's signature to a schema, and from a model's arguments to a call


class UnknownAnnotation(ConfigError):
    """A type hint names something that is not defined, or not yet."""


class Arguments(NamedTuple):
    """A call's valid arguments."""

    json: dict[str, Any]
    values: dict[str, Any]
    """As the types that the function takes."""


class Signature:
    """A tool's function as the model sees it. `args_schema`, if given, replaces the type hints."""

    def __init__(
        self,
        function: Callable[..., Any],
        args_schema: Any = None,
        namespace: Mapping[str, Any] | None = None,
    ) -> None:
        self._function = function
        # What a partial has fixed is the user's choice, and may be a secret.
        fixed = function.keywords if isinstance(function, functools.partial) else {}
        everything = _signature_of(function).parameters.values()
        self._parameters = [each for each in everything if each.name not in fixed]
        source = _source_of(function)
        names = [each.name for each in self._parameters]
        self.description, notes = _read_docstring(source.__doc__, [*names, *fixed])
        hints = {each.name: _resolve(each, source, namespace) for each in self._parameters}
        self._context = [name for name, hint in hints.items() if _is_context(hint)]
        self.shape = self._shape(hints, notes) if args_schema is None else Shape(args_schema)
        self.takes_context = bool(self._context)
        parameters = self.shape.schema.get("properties", {}).values()
        self.has_types = args_schema is not None or any(
            each.get("type") not in _SCALARS for each in parameters
        )
        """Whether reading its arguments may build a class of the user's, and so run their code."""

    def read(self, given: Any) -> Arguments:
        """Coerces and validates, or raises `InvalidValue`."""
        # The tool may change what it is given, and the trace must not change with it.
        data, loaded = self.shape._load_both(given)
        return Arguments(data, _as_keywords(loaded))

    def with_defaults(self, arguments: Arguments) -> dict[str, Any]:
        defaults = {p.name: p.default for p in self._parameters if p.default is not p.empty}
        return defaults | arguments.values

    def bind(self, arguments: Arguments, context: RunContext[Any] | None) -> Callable[[], Any]:
        """The call, ready to make."""
        keywords = arguments.values | dict.fromkeys(self._context, context)
        by_position = (each for each in self._parameters if each.kind is each.POSITIONAL_ONLY)
        positional = [keywords.pop(each.name, each.default) for each in by_position]
        return functools.partial(self._function, *positional, **keywords)

    def _shape(self, hints: Mapping[str, Any], notes: Mapping[str, str]) -> Shape:
        fields = [
            Field(
                each.name,
                hints[each.name],
                dataclasses.MISSING if each.default is each.empty else each.default,
                notes.get(each.name, ""),
            )
            for each in self._parameters
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            and each.name not in self._context
        ]
        extra = any(each.kind is each.VAR_KEYWORD for each in self._parameters)
        return shape_of_fields(fields, extra=extra)


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except NameError as error:  # From Python 3.14, this is where hints are evaluated.
        raise UnknownAnnotation(f"a type hint cannot be resolved: {error}.") from None
    except ValueError:
        raise ConfigError("it has no signature. Wrap it in a function with type hints.") from None


def _source_of(function: Any) -> Any:
    """What holds the docstring and the globals, behind partials, decorators and `__call__`."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    if inspect.isroutine(function) or not type(function).__call__.__doc__:
        return function
    return function if inspect.isclass(function) else type(function).__call__


def _resolve(parameter: inspect.Parameter, source: Any, namespace: Mapping[str, Any] | None) -> Any:
    if parameter.annotation is parameter.empty:
        plain = isinstance(parameter.default, str | int | float)
        return type(parameter.default) if plain else Any

    def holder() -> None: ...

    holder.__annotations__ = {"hint": parameter.annotation}
    module = getattr(source, "__globals__", None) or vars(inspect.getmodule(source) or typing)
    try:
        return typing.get_type_hints(holder, module, dict(namespace or {}), True)["hint"]
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        raise UnknownAnnotation(
            f"the type of {parameter.name!r} cannot be resolved: {error}. "
            "Define or import it at the top of the module, outside `if TYPE_CHECKING`."
        ) from None


def _is_context(hint: Any) -> bool:
    """Also `ToolContext[Deps]` and `ToolContext | None`."""
    kinds = [typing.get_origin(each) or each for each in (hint, *typing.get_args(hint))]
    return any(isinstance(kind, type) and issubclass(kind, RunContext) for kind in kinds)


def _as_keywords(arguments: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(arguments):
        return {each.name: getattr(arguments, each.name) for each in dataclasses.fields(arguments)}
    return dict(arguments)  # A pydantic model iterates over its fields.


def _read_docstring(docstring: str | None, names: Collection[str]) -> tuple[str, dict[str, str]]:
    """The text without its parameters, and each parameter's text. Google, NumPy or Sphinx style."""
    lines = inspect.cleandoc(docstring or "").splitlines()
    kept: list[str] = []
    notes: dict[str, str] = {}
    style = ""
    while lines:
        line = lines.pop(0)
        text = line.strip()
        underlined = bool(lines) and set(lines[0].strip()) == {"-"}
        entry = _ENTRY.fullmatch(text) if style and not underlined else None
        if _HEADING.fullmatch(text):
            style = "numpy" if underlined else "google"
            del lines[:underlined]
        elif field := _SPHINX.fullmatch(text):
            notes[field[1]] = _continued(field[2], line, lines)
        elif entry and entry[1] in names:
            # After the colon, NumPy has the type and Google the description.
            notes[entry[1]] = _continued("" if style == "numpy" else entry[2] or "", line, lines)
        elif not text.startswith(":type "):
            style = style if not text or line[0].isspace() else ""
            kept.append(line)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(kept)).strip(), notes


def _continued(start: str, line: str, following: list[str]) -> str:
    """`start`, joined with the deeper lines after `line`, which are taken from `following`."""
    parts = [start]
    while following and following[0].strip() and _indent(following[0]) > _indent(line):
        parts.append(following.pop(0))
    return " ".join(" ".join(parts).split())


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
