"""Against a2a-sdk 1.x ("new") and 0.3 ("old"), as client and as server."""

import json
import subprocess
from pathlib import Path

import pytest

from crewai_py import ModelError
from crewai_py.a2a import A2AApp, RemoteAgent
from crewai_py.journal import Decision
from tests.a2a.helpers import Order
from tests.support.peers import bare_environment, free_port, listening, sdk_python
from tests.support.shared import ROOT

pytestmark = pytest.mark.interop

HERE = Path(__file__).parent
PNG = b"\x89PNG\r\n\x1a\n"
MOUNTED = """
import sys, fastapi, uvicorn
from crewai_py.a2a import A2AApp
from tests.a2a.helpers import Order
site = fastapi.FastAPI()
site.mount("/agents/order", A2AApp(Order, tokens={"t": "ann"}))
uvicorn.run(site, host="127.0.0.1", port=int(sys.argv[1]))
"""


@pytest.mark.parametrize("how", ["stream", "poll"])
@pytest.mark.parametrize("generation", ["new", "old"])
def test_a_remote_agent_works_on_the_sdks_server(generation, how):
    port = free_port()
    with listening([sdk_python(generation), HERE / "sdk_server.py", port, how], port):
        far = RemoteAgent.discover(f"http://127.0.0.1:{port}")
        assert (far.role, far.goal) == ("Parrot", "Repeats things.")
        far.ping()
        events = far.kickoff_stream("héllo")
        tokens = [event.text for event in events if event.type == "token"]
        assert tokens == (["You said:", " héllo"] if how == "stream" else ["You said: héllo"])
        assert far.kickoff("count", images=[PNG]).raw == '{"parts": 2}'

        def reviewer(request):
            return Decision(result=f"Red, to '{request.text}'")

        assert far.kickoff("ask", reviewer=reviewer).raw == "You said: Red, to 'Which colour?'"
        with pytest.raises(ModelError, match=r"ended as 'failed'\. No seed"):
            far.kickoff("fail")
        with pytest.raises(ModelError, match="no answer in 1 seconds"):
            RemoteAgent(f"http://127.0.0.1:{port}", timeout=1).kickoff("hang")
        assert far.kickoff("cancelled?").raw == "1"


def order_lamps(generation, url, how):
    command = [sdk_python(generation), HERE / "sdk_client.py", url, how]
    ran = subprocess.run(
        command, env=bare_environment(), capture_output=True, text=True, timeout=90
    )
    assert ran.returncode == 0, ran.stderr
    name, asked, done, cancelled, listed, refusal = json.loads(ran.stdout)
    states = [task["status"]["state"] for task in (asked, done, cancelled)]
    assert [state.lower().removeprefix("task_state_").replace("_", "-") for state in states] == [
        "input-required",
        "completed",
        "canceled",
    ]
    assert asked["status"]["message"]["parts"][0]["text"] == "How many?"
    assert done["artifacts"][0]["parts"][0]["data"] == {"of": "lamps", "total": 60}
    assert (name, listed) == ("order", 2 if generation == "new" else False)
    assert "no such task" in refusal


@pytest.mark.parametrize("how", ["stream", "block"])
@pytest.mark.parametrize("generation", ["new", "old"])
def test_the_sdks_client_works_on_our_server(generation, how):
    with A2AApp(Order, tokens={"t": "ann"}).serving() as url:
        order_lamps(generation, url, how)


def test_the_app_mounts_in_fastapi_under_uvicorn(tmp_path):
    port, env = free_port(), {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path)}
    with listening([sdk_python("new"), "-c", MOUNTED, port], port, **env):
        url = f"http://127.0.0.1:{port}/agents/order"
        order_lamps("new", url, "stream")
        assert (
            "36"
            in RemoteAgent(url, token="t").kickoff("x", reviewer=lambda _: Decision(result="3")).raw
        )
