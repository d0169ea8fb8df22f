import os
import subprocess
import sys

import pytest

from crewai_py.llm import ToolCall
from tests.builtin_tools.helpers import PYTHON
from tests.project.programs import python
from tests.support.model_server import model_server
from tests.support.server import CLOSE
from tests.support.shared import ROOT

EXAMPLE = "-m", "examples.mend_test", "scratch"


@pytest.mark.slow
def test_the_mock_mends_the_test(tmp_path):
    done = python(*EXAMPLE, cwd=tmp_path)
    runs = [line for line in done.stdout.splitlines() if line.startswith("shell")]
    assert runs == ["shell: [Exit status 1]", "shell: [Exit status 0]"], done.stderr
    assert done.stderr == ""
    assert python("-m", "unittest", cwd=tmp_path / "scratch" / "project").returncode == 0


@pytest.mark.slow
def test_killed_after_its_edit_it_resumes_with_its_list_and_repeats_nothing(tmp_path):
    def kill(request):
        child.kill()
        child.wait()
        return CLOSE

    # The old text is part of the new, so this edit would succeed a second time.
    old, added = "    subtotal = sum(prices)\n", "    percent_off *= subtotal / 100\n"
    script = [
        ToolCall("todo", {"items": [{"text": "Test again", "status": "pending"}]}),
        ToolCall("file_edit", {"path": "basket.py", "old_text": old, "new_text": old + added}),
        kill,
        ToolCall("todo", {}),
        ToolCall("shell", {"command": f"{PYTHON} -m unittest"}),
        "Mended.",
    ]
    with model_server(script) as server:
        env = {"MODEL": "openai/fake", "OPENAI_BASE_URL": f"{server.url}/v1"}
        whole = os.environ | env | {"PYTHONPATH": str(ROOT)}
        child = subprocess.Popen([sys.executable, *EXAMPLE], cwd=tmp_path, env=whole)
        assert child.wait(60) != 0
        done = python(*EXAMPLE, cwd=tmp_path, **env)
    told = ["todo: 1. [pending] Test again", "shell: [Exit status 0]", "Mended."]
    assert done.stdout.splitlines() == told, done.stderr
    assert server.bodies[3] == server.bodies[2]
    assert (tmp_path / "scratch" / "project" / "basket.py").read_text().count(added) == 1


@pytest.mark.slow
def test_a_model_that_would_change_the_test_is_stopped_and_the_failure_is_told(tmp_path):
    cheat = ToolCall(
        "file_edit", {"path": "./test_basket.py", "old_text": "180", "new_text": "190"}
    )
    with model_server([cheat, *["Mended."] * 4]) as server:
        env = {"MODEL": "openai/fake", "OPENAI_BASE_URL": f"{server.url}/v1"}
        done = python(*EXAMPLE, cwd=tmp_path, **env)
    assert "The test is right" in done.stdout
    assert done.returncode == 1
    assert done.stderr.startswith("Not mended.")
    assert "180" in (tmp_path / "scratch" / "project" / "test_basket.py").read_text()
