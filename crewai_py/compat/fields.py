"""The base of classes whose annotated attributes are their constructor's keywords.

In CrewAI those are pydantic models, and projects give them validators and private attributes. So
where pydantic is installed, the base is its `BaseModel`. Without it, a project has only annotations
and defaults, and a plain class does.
"""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
import inspect
import typing
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

from crewai_py.compat.keywords import default_of, warn_if_idle
from crewai_py.errors import ConfigError

_FUNCTION = "__crewai_function__"


class _Plain:
    model_fields: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        hints = inspect.get_annotations(cls).items()
        own = {n: h for n, h in hints if not n.startswith("_") and "ClassVar" not in str(h)}
        cls.model_fields = cls.model_fields | own

    def __init__(self, **keywords: Any) -> None:
        for name in self.model_fields:
            setattr(self, name, keywords[name] if name in keywords else self._default(name))
        self.model_post_init(None)

    def model_post_init(self, context: Any, /) -> None:
        pass

    def model_dump(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields}

    def _default(self, name: str) -> Any:
        if (default := default_of(self, name)) is dataclasses.MISSING:
            raise ConfigError(f"{type(self).__name__}() needs {name}=, which has no default.")
        return default


def _base() -> type:
    pydantic = importlib.util.find_spec("pydantic") and importlib.import_module("pydantic")
    model: Any = getattr(pydantic, "BaseModel", None)
    if not hasattr(model, "model_validate"):
        return _Plain
    settings = {"model_config": {"arbitrary_types_allowed": True}, "__module__": __name__}
    made: type = type(model)("Model", (model,), settings)
    return made


if TYPE_CHECKING:
    _Base = _Plain
else:
    _Base = _base()


class Fields(_Base):
    def __init__(self, /, **keywords: Any) -> None:
        fields = type(self).model_fields
        aliases = [each.alias for each in fields.values() if getattr(each, "alias", "")]
        known = [*fields, *aliases]
        if getattr(self, "model_config", {}).get("extra") != "allow":
            for name in keywords:
                if name not in known:
                    warn_if_idle(type(self).__name__, name, keywords[name], known)
        super().__init__(**keywords)


def arguments_model(name: str, function: Callable[..., Any]) -> Any:
    """A pydantic model of a function's parameters. None without pydantic, or if it makes none."""
    if _Base is _Plain:
        return None
    pydantic = importlib.import_module("pydantic")
    try:
        fields: dict[str, Any] = {
            each.name: (_hint(function, each), ... if each.default is each.empty else each.default)
            for each in inspect.signature(function).parameters.values()
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        }
        config = {"arbitrary_types_allowed": True, "protected_namespaces": ()}
        if fields and takes_any_keyword(function):
            config["extra"] = "allow"
        with warnings.catch_warnings(action="ignore"):  # Of a parameter named `json` or `copy`.
            model = pydantic.create_model(
                "".join(name.title().split()), __config__=config, **fields
            )
    except (NameError, TypeError, ValueError):  # Such as for a name with a leading underscore.
        return None
    setattr(model, _FUNCTION, [function])  # In a list, so that it is not taken for a method.
    return model


def function_behind(model: Any) -> Callable[..., Any] | None:
    """The one that `arguments_model` made it from, if it did."""
    function: Callable[..., Any] | None = getattr(model, "__dict__", {}).get(_FUNCTION, [None])[0]
    return function


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(each.kind is each.VAR_KEYWORD for each in parameters)


def _hint(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    names = getattr(inspect.unwrap(function), "__globals__", {})
    hint = typing.get_type_hints(holder, names, include_extras=True)["hint"]
    return hint | None if parameter.default is None else hint  # As in `limit: int = None`.
