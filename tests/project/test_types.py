"""mypy and pyright find the mistakes in a user's program, and nothing else."""

import ast
import dataclasses
import inspect
import json
import re
import shutil
import typing
from pathlib import Path

import pytest

from crewai_py import LLM, Hooks, Task
from crewai_py.llm.keywords import ModelOptions
from crewai_py.run.events import EventType, StepKind
from tests.project.programs import python
from tests.support.shared import ROOT

PROGRAM = Path(__file__).with_name("typed_program.py")


def mypy(folder):
    arguments = "--strict", "--follow-imports=silent", "--output=json", "program.py"
    done = python("-m", "mypy", *arguments, cwd=folder, MYPYPATH=str(ROOT), PYTHONPATH="")
    reports = map(json.loads, done.stdout.splitlines())
    return {each["line"]: each["message"] for each in reports if each["severity"] == "error"}


def pyright(folder):
    settings = {"extraPaths": [str(ROOT)], "reportUnnecessaryComparison": "error"}
    (folder / "pyrightconfig.json").write_text(json.dumps(settings))
    # With JSON output it does not look for a newer version of itself.
    done = python("-m", "pyright", "--outputjson", cwd=folder)
    reports = json.loads(done.stdout)["generalDiagnostics"]
    return {each["range"]["start"]["line"] + 1: each["message"] for each in reports}


@pytest.mark.interop
@pytest.mark.parametrize("check", [mypy, pyright])
def test_a_checker_reports_the_wrong_lines_and_no_others(check, tmp_path):
    pytest.importorskip(check.__name__)
    shutil.copy(PROGRAM, tmp_path / "program.py")
    lines = dict(enumerate(PROGRAM.read_text(encoding="utf-8").splitlines(), 1))
    wrong = {n for n, line in lines.items() if re.search(f"# wrong(: {check.__name__})?$", line)}
    errors = check(tmp_path)
    assert [lines[n] for n in sorted(wrong - errors.keys())] == []
    assert [(lines[n], errors[n]) for n in sorted(errors.keys() - wrong)] == []


# What is spelt out for the checkers agrees with what runs.


@pytest.mark.parametrize("kind", [Task, Hooks])
def test_a_constructor_for_the_checkers_has_every_field(kind):
    nodes = ast.walk(ast.parse(inspect.getsource(kind)))
    [stub] = [each.args for each in nodes if getattr(each, "name", "") == "__init__"]
    names = [each.arg for each in (*stub.args[1:], *stub.kwonlyargs)]
    assert names == [each.name for each in dataclasses.fields(kind) if each.init]


def test_a_provider_passes_on_every_keyword_of_a_model():
    assert list(ModelOptions.__annotations__) == inspect.getfullargspec(LLM.__init__).kwonlyargs


def test_every_event_has_its_type():
    kinds = set(typing.get_args(StepKind)) - {"state", "turn", "call", "setback"}
    endings = "started", "completed", "failed", "paused"
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "crewai_py").rglob("*.py"))
    named = re.findall(r'(?:step|call|self)\.(?:emit|event)\(\s*"(\w+)"', sources)
    expected = {f"{kind}_{ending}" for kind in kinds for ending in endings} | set(named)
    assert expected - set(typing.get_args(EventType)) == set()
