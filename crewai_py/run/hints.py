"""Type hints for what users pass in. Only type checkers read this module, so a run never loads it.

`typing_extensions` is no dependency: every checker has its own description of it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Protocol, TypeAlias, TypeVar

if TYPE_CHECKING:
    from typing import _SpecialForm

    from typing_extensions import TypeForm

    from crewai_py.journal.decisions import Pending
    from crewai_py.run.calling import RunContext

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
P = ParamSpec("P")
Q = ParamSpec("Q")
R = ParamSpec("R")
S = ParamSpec("S")

Callback: TypeAlias = "Callable[[T], Any] | Callable[[T, RunContext], Any]"
"""A plain or async function of a `T` and, if it likes, the context."""

InferredCallback: TypeAlias = Callable[Concatenate[T, P], Any]
"""The same, for a parameter. mypy does not look into a lambda that is given for a union of
functions, but it does for this form, which needs a `ParamSpec` of its own for each parameter. A
dataclass's fields cannot have those, so `Task` and `Hooks` spell out their constructors."""

Reviewer: TypeAlias = "Callback[Pending]"


class HasCall(Protocol):
    @property
    def call(self) -> Callable[..., Any]: ...


class HasAsTool(Protocol):
    @property
    def as_tool(self) -> Callable[[], Any]: ...


class IsCallable(Protocol):
    """Not `Callable`, which mypy would drop from a union with `HasCode`."""

    def __call__(self, *args: Any, **keywords: Any) -> Any: ...


class HasCode(Protocol):
    """mypy takes a list of unlike functions for a list of `function`, which it cannot call."""

    @property
    def __code__(self) -> object: ...


class HasKickoff(Hashable, Protocol):
    @property
    def kickoff_async(self) -> Callable[..., Any]: ...


ModelLike: TypeAlias = str | HasCall
"""A name, a `BaseLLM`, or any object with `call(messages)`."""
ToolLike: TypeAlias = IsCallable | HasCode | HasAsTool
"""A `Tool`, a function, or an object such as an agent that can make a tool of itself."""


class _MixedList(Protocol):
    """mypy takes a variable with both functions and tools for a `list[object]`."""

    def append(self, item: object, /) -> None: ...


Tools: TypeAlias = Sequence[ToolLike] | _MixedList


class _UnionOfTypes(Protocol[T_co]):
    """mypy takes `A | B` for either this or the class `A`, and would make every answer an `A`."""

    @property
    def __args__(self) -> tuple[T_co, ...]: ...


MYPY = False  # mypy takes this name for true. Before it knew `TypeForm`, it took that for `Any`.
if not MYPY:
    _Hint: TypeAlias = "type[T] | TypeForm[T]"
else:
    _Hint: TypeAlias = "type[T]"

OutputType: TypeAlias = "_Hint[T] | _UnionOfTypes[T] | _SpecialForm | Mapping[str, Any] | None"
"""A type hint for answers of the type `T`, or a JSON Schema."""


class Converted(Generic[T]):
    """A field that is given a `T` and converts it, as it does a model's name into the model."""

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: type) -> Any: ...
        def __set__(self, instance: object, value: T) -> None: ...
