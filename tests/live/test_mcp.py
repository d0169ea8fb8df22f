"""An agent on a real model reads a file through the reference filesystem server."""

import tempfile
from pathlib import Path

import pytest

from crewai_py import Agent
from crewai_py.mcp import MCPServerStdio
from tests.llm.test_live import MODEL, URL
from tests.support.model_server import client
from tests.support.peers import node_command

pytestmark = pytest.mark.live


def test_an_agent_reads_a_file_through_the_filesystem_server():
    node, *args = node_command("server-filesystem")
    llm = client("ollama", URL, MODEL, temperature=0, max_tokens=80)
    # A small model makes up a folder unless it is given one, and miscopies one as long as pytest's.
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "door.txt")).write_text("The door code is 48213.")
        files = MCPServerStdio(node, [*args, folder], tool_filter=["read_text_file"])
        # With native calls it reads the file too, but then again and again, and never answers.
        options = {"max_iter": 2, "tool_mode": "react"}
        clerk = Agent("Clerk", "Answer from files", llm=llm, mcps=[files], **options)
        result = clerk.kickoff(f'What is the door code? It is in the file "{path}".')

    assert "The door code is 48213." in [trace.output for trace in result.tool_traces]
    assert "48213" in result.raw
