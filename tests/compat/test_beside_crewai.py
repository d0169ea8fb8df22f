"""Five small projects, unchanged, on CrewAI and on us, against one scripted server.

Each task's text has a `<tag>`, which picks its replies. What a request holds in `<<marks>>`, as
earlier answers and filled inputs are, is compared; the libraries' own wording is not.
"""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from crewai_py.llm import ToolCall
from tests.compat.helpers import crewai_python
from tests.support.model_server import KEY, model_server
from tests.support.shared import ROOT

pytestmark = pytest.mark.interop

LAMP = '{"price":5,"parts":[{"name":"<<bulb>>"}]}'
OSLO = {"to": {"city": "Oslo"}}
SCRIPTS = {
    "newsroom": {tag: [f"<<{tag}>>"] for tag in ("research", "draft", "aside", "headline")},
    "checks": {
        "model": [LAMP],
        "slogan": ["<<Far too many words>>", "<<Bright>>"],
        "loud": ["<<Loud>>"],
        "json": [LAMP],
    },
    "fan_out": {tag: [f"<<{tag}>>"] * 2 for tag in ("north", "south", "merge", "city", "later")},
    "editor": {"write": ["Poor.", "Fine."], "title": ["Bees."]},
    "shop": {  # The last, since its hooks and listeners are global.
        "sell": [
            ToolCall("stock_level", {"product": "LAMP"}),
            ToolCall("place_an_order", {"product": "gold", **OSLO}),
            ToolCall("place_an_order", {"product": "lamp", "count": "3", **OSLO}),
            "<<sold>>",
        ],
        "file": [
            ToolCall("read_a_files_content", {"file_path": "prices.txt", "start_line": 2}),
            ToolCall(
                "file_writer_tool", {"filename": "sales.txt", "content": "3", "directory": "books"}
            ),
            "<<filed>>",
        ],
        "bill": [ToolCall("print_receipt", {"order": "101"})],
    },
}
REPLIES = {tag: replies for script in SCRIPTS.values() for tag, replies in script.items()}
QUIET = {
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_TRACKING": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "CREWAI_TESTING": "true",
    "OTEL_SDK_DISABLED": "true",
}


def asked(body):
    text = "\n".join(message.get("content") or "" for message in body["messages"])
    marked = list(dict.fromkeys(re.findall("<<(.*?)>>", text)))
    tools = [each["function"] for each in body.get("tools", ())]
    results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
    return {
        "task": re.findall(r"(?<!<)<(\w+)>", text)[-1],
        "model": [body["model"], body.get("temperature")],
        "context": [each for each in marked if f"<<{each}>>" in str(REPLIES)],
        "marked": sorted(marked),
        "tools": {each["name"]: list(each["parameters"]["properties"]) for each in tools},
        "results": ["blocked" if re.search("blocked|allowed", each) else each for each in results],
    }


def run_on(library, python, folder, server):
    first = len(server.requests)
    environment = QUIET | {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "PYTHONPATH": str(ROOT) if library == "crewai_py" else "",
        "PYTHONDONTWRITEBYTECODE": "1",
        "MODEL": "openai/gpt-4o-mini",
        "OPENAI_API_BASE": f"{server.url}/v1",
        "OPENAI_API_KEY": KEY,
    }
    command = [python, Path(__file__).with_name("projects") / "launch.py", library, *SCRIPTS]
    pipes = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    done = subprocess.run(command, cwd=folder, env=environment, timeout=300, **pipes)
    assert done.returncode == 0, done.stderr
    reports = json.loads((folder / "reports.json").read_text())
    assert reports["library"] == library
    requests = [asked(body) for body in server.bodies[first:]]
    side_by_side = [at for at, each in enumerate(requests) if each["task"] in ("north", "south")]
    first, second = side_by_side
    requests[first : second + 1] = sorted(requests[first : second + 1], key=str)
    return reports, requests


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    python = crewai_python()
    pytest.importorskip("pydantic")
    turns = Counter()

    def reply(request):
        tag = asked(request.json)["task"]
        turns[tag] += 1
        return REPLIES[tag][turns[tag] - 1]

    with model_server(reply) as server:
        theirs = run_on("crewai", python, tmp_path_factory.mktemp("theirs"), server)
        turns.clear()
        return run_on("crewai_py", sys.executable, tmp_path_factory.mktemp("ours"), server), theirs


@pytest.mark.parametrize("project", SCRIPTS)
def test_the_same_tasks_ask_in_the_same_order_with_the_same_context_and_tools(runs, project):
    ours, theirs = ([r for r in requests if r["task"] in SCRIPTS[project]] for _, requests in runs)
    assert {each["task"] for each in theirs} == SCRIPTS[project].keys()
    if project == "checks":  # The one difference: after a guardrail, CrewAI loses the context.
        assert theirs[2]["marked"] == ["Far too many words", "Too long."]
        kept = {"context": ["bulb", "Far too many words"], "marked": [*theirs[2]["marked"], "bulb"]}
        theirs[2] = theirs[2] | kept
    assert ours == theirs


@pytest.mark.parametrize("project", SCRIPTS)
def test_the_project_sees_the_same_results(runs, project):
    (ours, _), (theirs, _) = runs
    assert ours[project] == theirs[project]
