"""The public API as text. To accept a change: python3 -m tests.project.public_api"""

import ast
import enum
import functools
import importlib
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import crewai_py
import crewai_py.integrations

SNAPSHOT = Path(__file__).with_suffix(".txt")
INTERNAL = {"crewai_py.net"}  # Its `__all__` is for the other subpackages.
ONLY_RECEIVED = (crewai_py.RunContext, crewai_py.RunStream)  # A user never builds one.


def public_modules():
    names = [
        found.name
        for parent in (crewai_py, crewai_py.integrations)
        for found in pkgutil.iter_modules(parent.__path__, f"{parent.__name__}.")
        if found.name not in INTERNAL
    ]
    modules = map(importlib.import_module, ["crewai_py", *sorted(names)])
    return [module for module in modules if hasattr(module, "__all__")]


def describe():
    lines, first_names = [], {}
    for module in public_modules():
        for name in sorted(module.__all__):
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            first = first_names.setdefault(id(value), full)
            lines += _entry(full, value) if first == full else [f"{full} = {first}"]
    return "\n".join(lines) + "\n"


def _entry(name, value):
    if not inspect.isclass(value):
        return [name + _parameters(value)]
    if issubclass(value, enum.Enum):
        return [name, *(f"    {member}" for member in value.__members__)]
    # What comes from the standard library differs between Pythons, and is not ours to promise.
    ours = [each for each in value.__mro__ if each.__module__.startswith("crewai_py")]
    members = {name for each in ours for name in _members(each)}
    built = any("__init__" in vars(each) for each in ours if typing.Protocol not in each.__bases__)
    built = built and value not in ONLY_RECEIVED
    return [name + (_parameters(value.__init__) if built else "")] + [
        f"    {member}{_parameters(getattr(value, member, None))}"
        for member in sorted(members)
        if not member.startswith("_")
    ]


def _members(cls):
    """Those of the class itself, and the attributes that its code sets on `self`."""
    yield from (*vars(cls), *inspect.get_annotations(cls))
    for node in ast.walk(_classes_in(inspect.getfile(cls))[cls.__name__]):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


@functools.cache
def _classes_in(file):
    statements = ast.parse(Path(file).read_bytes()).body
    return {node.name: node for node in statements if isinstance(node, ast.ClassDef)}


def _parameters(function):
    """Their names; `=` marks those with a default, and `*` the start of the keyword-only ones."""
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return ""
    shown = []
    for each in inspect.signature(function).parameters.values():
        if each.name == "self" or each.name.startswith("_"):
            continue
        keywords = _unpacked(each, function) if each.kind is each.VAR_KEYWORD else []
        if (keywords or each.kind is each.KEYWORD_ONLY) and not any("*" in x for x in shown):
            shown.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        shown += keywords or [stars + each.name + "=" * (each.default is not each.empty)]
    return f"({', '.join(shown)})"


def _unpacked(parameter, function):
    """The keywords behind `**options: Unpack[SomeOptions]`, which is defined or imported lazily."""
    hint = parameter.annotation
    if not (isinstance(hint, str) and hint.startswith("Unpack[")):
        return []
    name = re.findall(r"\w+", hint)[1]
    options = inspect.unwrap(function).__globals__.get(name) or _find_options(name)
    return [f"{key}=" for key in sorted(options.__required_keys__ | options.__optional_keys__)]


def _find_options(name):
    for found in pkgutil.walk_packages(crewai_py.__path__, "crewai_py."):
        if typing.is_typeddict(value := vars(importlib.import_module(found.name)).get(name)):
            return value
    raise LookupError(name)


if __name__ == "__main__":
    SNAPSHOT.write_text(describe(), encoding="utf-8")
