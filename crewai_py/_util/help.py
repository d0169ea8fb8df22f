"""Lists a class's keywords, for `help`.

A keyword is described where it is declared, in the text below its annotation. Python does not keep
those texts, so they are read from the source.
"""

from __future__ import annotations

import ast
import functools
import importlib
import inspect
import itertools
import re
import sys
import textwrap
import typing
from collections.abc import Iterable, Mapping
from typing import Any

_WIDTH = 92


def class_help(cls: type[Any], docstring: str) -> str:
    """`docstring`, then the keywords of the constructor, then those behind the methods' `**`."""
    try:
        sections = [_constructor_section(cls), *_method_sections(cls)]
    except OSError:  # The source is not installed.
        return docstring
    return "\n\n".join([inspect.cleandoc(docstring), *sections])


def _constructor_section(cls: type[Any]) -> str:
    _, *parameters = inspect.signature(cls.__init__).parameters.values()
    names = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]
    notes: dict[str, str] = {}
    if options := _options_of(cls.__init__):
        names += options.__annotations__
        # `LLM` spells out the keywords that its subclasses take as a neighbouring `TypedDict`.
        for each in filter(typing.is_typeddict, vars(sys.modules[options.__module__]).values()):
            notes |= _notes(each) if each.__module__ == options.__module__ else {}
        notes |= _notes(options)
    return _section("Keywords:", names, notes | _notes(cls))


def _method_sections(cls: type[Any]) -> Iterable[str]:
    methods: dict[Any, list[str]] = {}
    for name, member in vars(cls).items():
        is_public = inspect.isfunction(member) and not name.startswith("_")
        if is_public and (options := _options_of(member)):
            methods.setdefault(options, []).append(name)
    told: set[tuple[str, str]] = set()
    for options, names in methods.items():
        notes = _notes(options)
        new = {name: note for name, note in notes.items() if (name, note) not in told}
        told |= notes.items()
        title = textwrap.fill(f"Options of {', '.join(names)}:", _WIDTH)
        yield _section(title, options.__annotations__, new)


def _section(title: str, names: Iterable[str], notes: Mapping[str, str]) -> str:
    """Neighbours that have no note share a line."""
    lines = []
    for has_note, same in itertools.groupby(names, notes.__contains__):
        group = list(same)
        lines += [f"{name}: {notes[name]}" for name in group] if has_note else [", ".join(group)]
    wrapper = textwrap.TextWrapper(_WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8)
    return "\n".join([title, *map(wrapper.fill, lines)])


def _options_of(function: Any) -> Any:
    """The `TypedDict` in its `**options: Unpack[...]`, which may be imported for checkers alone."""
    hints = " ".join(map(str, inspect.get_annotations(function).values()))
    if not (found := re.search(r"Unpack\[(\w+)", hints)):
        return None
    home = function.__module__
    for node in ast.walk(_tree(home)):
        if isinstance(node, ast.ImportFrom) and any(x.name == found[1] for x in node.names):
            home = node.module
    return getattr(importlib.import_module(home), found[1])


def _notes(cls: Any) -> dict[str, str]:
    """By attribute. A `TypedDict` does not know its bases, so they are found in the source too."""
    module = sys.modules[cls.__module__]
    classes = (x for x in _tree(cls.__module__).body if isinstance(x, ast.ClassDef))
    declared = next(each for each in classes if each.name == cls.__name__)
    notes: dict[str, str] = {}
    for base in declared.bases:
        if typing.is_typeddict(inherited := vars(module).get(ast.unparse(base))):
            notes |= _notes(inherited)
    for pair in itertools.pairwise(declared.body):
        match pair:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(note))):
                notes[name] = " ".join(note.split())
    return notes


@functools.cache
def _tree(module: str) -> ast.Module:
    return ast.parse(inspect.getsource(sys.modules[module]))
