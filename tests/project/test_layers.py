"""A module imports only from its own layer and those below, and no imports form a cycle."""

import ast
import graphlib
import importlib
import re
import sys

import pytest

from tests.project.public_api import public_modules
from tests.support.shared import ROOT

LAYERS = [  # From the bottom. A module imports from its own row and those before it.
    "net schema errors outputs",  # And `_db` and `_util`.
    "run journal",
    "llm",
    "tools search memory knowledge",
    "engine",
    "compile agent task conversation flow grounding",
    "observe evals",
    "crew trials",  # `Crew.test` is an evaluation.
    "project testing",
    "serving",
    "server mcp a2a integrations",
    "compat",
    "crewai_py",  # The package's own `__init__`, which names everything.
]
ROWS = {name: row for row, names in enumerate(LAYERS) for name in names.split()}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


PATHS = {module_name(path): path for path in sorted((ROOT / "crewai_py").rglob("*.py"))}
PACKAGES = [name for name, path in PATHS.items() if path.stem == "__init__"]


def row_of(module):
    top = module.split(".")[:2][-1]
    return 0 if top.startswith("_") else ROWS[top]


def imports_in(path):
    """Also those inside functions, and those for type checkers alone."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = "." * node.level + (node.module or "")
            for alias in node.names:
                submodule = f"{source}.{alias.name}"
                yield submodule if submodule in PATHS else source


@pytest.fixture(scope="module")
def imports():
    """Pairs of importer and imported."""
    return {(module, imported) for module, path in PATHS.items() for imported in imports_in(path)}


def test_only_the_standard_library_is_imported_and_by_absolute_names(imports):
    # Type checkers know `typing_extensions` by themselves. The next test keeps it to them.
    allowed = {"crewai_py", "typing_extensions", *sys.stdlib_module_names}
    assert [pair for pair in imports if pair[1].partition(".")[0] not in allowed] == []


def test_only_type_checkers_import_typing_extensions():
    for path in PATHS.values():
        if "typing_extensions" in (source := path.read_text(encoding="utf-8")):
            tree = ast.parse(source)
            for node in tree.body:
                if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
                    node.body = []
            assert not re.search("(import|from) typing_extensions", ast.unparse(tree)), path


def test_no_module_imports_from_a_row_above_it(imports):
    own = [(module, imported) for module, imported in imports if imported in PATHS]
    assert len(own) > len(PATHS)
    assert [pair for pair in own if row_of(pair[0]) < row_of(pair[1])] == []


def test_no_modules_import_each_other(imports):
    graph = graphlib.TopologicalSorter()
    for module, imported in imports:
        graph.add(module, imported)
    graph.prepare()  # Its CycleError names the modules.


@pytest.mark.parametrize("package", PACKAGES)
def test_no_submodule_shares_a_name_with_an_export(package):
    exported = getattr(importlib.import_module(package), "__all__", ())
    assert [name for name in exported if f"{package}.{name}" in PATHS] == []


def test_no_private_class_shares_a_name_with_a_public_one():
    """`compat` is left out, since its job is to have CrewAI's names."""
    public = {name: getattr(each, name) for each in public_modules() for name in each.__all__}
    namesakes = [
        f"{module}.{name}"
        for module, path in PATHS.items()
        for name in re.findall(r"(?m)^class (\w+)", path.read_text(encoding="utf-8"))
        if name in public and ".compat" not in module
        if not any(
            getattr(each, name).__module__ == module
            for each in public_modules()
            if name in each.__all__
        )
    ]
    assert namesakes == []


def test_only_the_run_package_reads_what_earlier_attempts_recorded():
    users = {
        module
        for module, path in PATHS.items()
        if b".replay" in (source := path.read_bytes())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute) and getattr(node.value, "attr", "") == "replay"
    }
    assert {module.rpartition(".")[0] for module in users} == {"crewai_py.run"}
