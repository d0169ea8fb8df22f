import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from crewai_py import ConfigError, ToolError, tool, tools
from tests.builtin_tools.helpers import crew_calling, traces

# Each tool's name, arguments, parameters, and whether it is idempotent and parallel.
TOOLS = {
    "CalculatorTool": ("calculator", [], "expression", True, True),
    "CurrentTimeTool": ("current_time", [], "timezone", True, True),
    "WordCountTool": ("word_count", [], "text", True, True),
    "HTTPFetchTool": ("http_fetch", [["*"]], "url start", True, True),
    "FileReadTool": ("file_read", [], "path start_line line_count", True, True),
    "FileWriteTool": ("file_write", [], "path content", True, False),
    "FileListTool": ("file_list", [], "path pattern", True, True),
    "FileEditTool": ("file_edit", [], "path old_text new_text replace_all", False, False),
    "FileSearchTool": ("file_search", [], "pattern path files ignore_case", True, True),
    "TodoTool": ("todo", [], "items", True, False),
    "JSONTool": ("json", [], "data path action overlay", True, True),
    "RegexTool": ("regex", [], "pattern text action replacement", True, True),
    "ShellTool": ("shell", [[sys.executable]], "command", False, False),
    "DockerTool": ("docker", [], "code", True, True),
    "WebSearchTool": ("web_search", [], "query", True, True),
}


@pytest.mark.parametrize("kind", TOOLS)
def test_a_model_sees_a_short_description_and_no_setting(kind):
    name, args, parameters, idempotent, parallel = TOOLS[kind]
    made = getattr(tools, kind)(*args)
    assert (made.spec.name, made.idempotent, made.parallel) == (name, idempotent, parallel)
    assert list(made.spec.parameters["properties"]) == parameters.split()
    assert 10 < len(made.spec.description) < 100


@pytest.mark.parametrize("kind", TOOLS)
def test_the_common_options_are_passed_on(kind):
    make, args = getattr(tools, kind), TOOLS[kind][1]
    made = make(*args, name="mine", description="Mine.", cache=True)
    assert (made.spec.name, made.spec.description, made.cache) == ("mine", "Mine.", True)
    assert tool(made, name="other").spec.parameters == made.spec.parameters
    with pytest.raises(ConfigError, match=rf"{kind}\(\) has no keyword 'timout'.*'timeout'"):
        make(*args, timout=1)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("HTTPFetchTool", {"alow": ["*"]}, "Did you mean 'allow'"),
        ("FileListTool", {"rot": "."}, "Did you mean 'root'"),
        ("FileReadTool", {"root": None}, "takes a path"),
        ("FileReadTool", {"encoding": "hex"}, "cp1252"),
        ("FileWriteTool", {"overwrite": "no"}, "True or False"),
        ("RegexTool", {"timeout": 0}, "above 0"),
        ("DockerTool", {"image": "--privileged"}, "name of an image"),
        ("CurrentTimeTool", {"timezone": "Mars/Olympus"}, "no time zone"),
    ],
)
def test_a_bad_setting_is_named_at_once(kind, options, message):
    with pytest.raises(ConfigError, match=message):
        getattr(tools, kind)(**options)


def test_the_built_in_tools_load_on_first_use():
    code = (
        "import sys, crewai_py.tools.base\n"
        "print([m for m in sys.modules if m.startswith(('crewai_py.tools.bu', 'crewai_py.se'))])"
    )
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "[]\n"
    assert all(getattr(tools, name) for name in tools.__all__)


@pytest.mark.slow
def test_one_async_tool_serves_threads_coroutines_and_agents():
    regex = tools.RegexTool()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda text: regex.run(r"\d", text, "match"), "123")) == list("123")

    async def main():
        return regex("a", "a", "test"), await regex.run_async("a", "b", "test")

    assert asyncio.run(main()) == (True, False)
    result = crew_calling(regex, {"pattern": r"\d+", "text": "1 22"}).kickoff()
    assert traces(result)[0].output == '["1", "22"]'


def test_an_agent_uses_the_run_method_of_a_subclass():
    class Digits(tools.RegexTool):
        def run(self, text: str) -> str:
            """The digits in a text."""
            return super().run(r"\D", text, "replace")

    assert traces(crew_calling(Digits(), {"text": "a1b2"}).kickoff())[0].output == "12"


def test_a_timeout_from_a_subclass_or_from_tool_holds_in_a_direct_call():
    class Hasty(tools.RegexTool):
        timeout = 0.01

    for made in (Hasty(), tool(tools.RegexTool(), timeout=0.01), tool(Hasty(), name="other")):
        with pytest.raises(ToolError, match=r"took over 0\.01 seconds"):
            made("(a+)+$", "a" * 40 + "!")
