import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

from crewai_py import Prompts
from tests.project.public_api import SNAPSHOT, describe, public_modules
from tests.support.shared import ROOT


def test_the_public_api_is_the_snapshot():
    assert describe().splitlines() == SNAPSHOT.read_text(encoding="utf-8").splitlines(), (
        "A released name or parameter must stay. "
        "To accept an addition: python3 -m tests.project.public_api"
    )


def test_the_manual_names_every_public_name():
    manual = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    named = set(re.findall(r"\w+", " ".join(re.findall(r"(?s)```.*?```|`.+?`", manual))))
    promised = re.findall(r"(?m)^[ \w.]*?(\w+?)(?:_async)?(?:\(|$)", SNAPSHOT.read_text("utf-8"))
    # The manual sends the reader to the class itself for each prompt.
    assert set(promised) - named - set(inspect.get_annotations(Prompts)) == set()


def imported(statements):
    """The module that each name comes from."""
    nodes = [node for node in statements if isinstance(node, ast.ImportFrom)]
    return {alias.asname or alias.name: node.module for node in nodes for alias in node.names}


@pytest.mark.parametrize("module", public_modules(), ids=lambda module: module.__name__)
def test_all_the_lazy_table_and_the_imports_for_type_checkers_agree(module):
    tree = ast.parse(Path(module.__file__).read_bytes())
    guarded = [node for node in tree.body if ast.unparse(node).startswith("if TYPE_CHECKING")]
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    tables = [call.args[1] for call in calls if ast.unparse(call.func) == "lazy_names"]
    lazy = {
        name: re.sub(r"^\.", f"{module.__name__}.", home)
        for table in tables
        for home, names in ast.literal_eval(table).items()
        for name in names.split()
    }
    assert lazy == imported(statement for node in guarded for statement in node.body)
    assert sorted(module.__all__) == sorted({*module.__all__, *lazy})
    for name, home in (imported(tree.body) | lazy).items():
        if name in module.__all__:
            assert getattr(module, name) is getattr(importlib.import_module(home), name)
    assert set(module.__all__) <= set(dir(module))
