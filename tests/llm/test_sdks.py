"""Our requests beside those of the official SDKs, for one conversation with one recorder."""

import json
import os
import subprocess
from dataclasses import asdict
from pathlib import Path

import pytest

from crewai_py.llm import Image, Message, Reply, ToolCall
from tests.llm.helpers import COUNT, PNG, STOCK, ask, history
from tests.support.model_server import APIS, KEY, model_server

pytestmark = pytest.mark.interop

SCRIPT = [
    Reply(
        "Let me see.", [ToolCall("stock", {"product": "lämps"}, "call_1")], reasoning="Look it up"
    ),
    '{"count": 7}',
]
GIVEN = {
    "key": KEY,
    "system": "Be brief.",
    "question": "How many of these?",
    "image": Image.load(PNG).base64,
    "tool": asdict(STOCK),
    "schema": COUNT | {"additionalProperties": False},
    "result": "7",
}
# The only differences allowed, by the name of the field.
OURS_ALONE = {"ollama": {"truncate", "shift", "id", "tool_call_id"}}  # The package lacks them.
THEIRS_ALONE = {"completions": {"index"}}  # Left over from assembling a streamed call.


def without(names, value):
    """Also without what says nothing: a null, an empty list, or `stream: false`."""
    if isinstance(value, list):
        return [without(names, each) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        name: without(names, each)
        for name, each in value.items()
        if name not in names and each not in (None, []) and (name, each) != ("stream", False)
    }


def summary(request, ignored):
    # Anthropic takes the key in either header. Its SDK uses the other one, and a newer version of
    # the API, which refuses `temperature` even for the models that support it.
    sent = request.headers
    key = sent.get("authorization") or f"Bearer {sent['x-api-key']}"
    headers = (key, sent["content-type"], "anthropic-version" in sent)
    return request.method, request.target, headers, without(ignored, request.json)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", APIS)
def test_our_requests_agree_with_the_sdks(api, stream):
    if not (python := os.environ.get("CREWAI_PY_SDK_PYTHON")):
        pytest.skip("needs CREWAI_PY_SDK_PYTHON: a Python with .ci/interop-sdks.txt installed")
    with model_server(SCRIPT * 2) as server:
        program = Path(__file__).with_name("sdk_conversation.py")
        arguments = [api, server.url, json.dumps(stream), json.dumps(GIVEN)]
        subprocess.run([python, "-I", program, *arguments], check=True, timeout=120)

        tuning = {"thinking": True} if api == "messages" else {"temperature": 0.5}
        llm = server.llm(api, max_tokens=99, stop="END", stream=stream, **tuning)
        opening = [
            Message("system", GIVEN["system"]),
            Message("user", GIVEN["question"], [Image.load(PNG)]),
        ]
        turns = opening + history(ask(llm, opening, tools=[STOCK]))[1:]
        ask(llm, turns, tools=[STOCK], tool_choice="none", output_schema=GIVEN["schema"])

    theirs = [summary(each, THEIRS_ALONE.get(api, ())) for each in server.requests[:2]]
    ours = [summary(each, OURS_ALONE.get(api, ())) for each in server.requests[2:]]
    assert ours == theirs
