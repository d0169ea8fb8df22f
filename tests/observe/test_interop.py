"""Against the official protobuf classes, the official SDK, and an MLflow server."""

import base64
import contextlib
import json
import os
import signal
import subprocess
import time
import urllib.request

import pytest

from crewai_py.observe import OTLPExporter, trace_headers
from tests.observe.collector import searching_crew
from tests.support.peers import _installed, bare_environment, free_port
from tests.support.shared import ROOT

pytestmark = pytest.mark.interop

PARENTS = {
    "invoke_agent Clerk": "invoke_workflow shop",
    "chat mock": "invoke_agent Clerk",
    "execute_tool query": "invoke_agent Clerk",
    "SELECT": "execute_tool query",
}


def with_the_sdk(scenario):
    command = [_installed("otel/bin/python"), "-m", "tests.observe.with_the_sdk", scenario]
    environment = bare_environment(OTEL_BSP_SCHEDULE_DELAY="600000")
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def test_both_encodings_parse_to_the_same_request():
    found, _ = with_the_sdk("encodings")
    as_json, as_protobuf = found["requests"]
    assert as_json == as_protobuf
    assert found["lost"] == 2
    chat, call, _, task, run = as_json["resourceSpans"][0]["scopeSpans"][0]["spans"]
    assert base64.b64decode(run["traceId"]) == b"\xaa" * 16
    assert base64.b64decode(run["parentSpanId"]) == b"\xbb" * 8
    assert (chat["kind"], chat["parentSpanId"]) == ("SPAN_KIND_CLIENT", task["spanId"])
    values = {pair["key"]: pair["value"] for pair in chat["attributes"]}
    assert values["gen_ai.usage.input_tokens"] == {"intValue": str(2**40)}
    assert values["gen_ai.usage.output_tokens"] == {"intValue": "0"}
    assert values["crewai_py.cost"]["doubleValue"] == pytest.approx(2**40 * 1.5e-6)
    assert (call["status"]["code"], call["traceState"]) == ("STATUS_CODE_ERROR", "shop=1")
    assert task["events"][0]["name"] == "tool_refused"


def test_spans_nest_in_the_apps_and_a_tools_nest_in_ours():
    found, log = with_the_sdk("bridge")
    for case, root in [("blocking", "request"), ("async", "request"), ("called", "b" * 16)]:
        spans = found[case]
        parents = {name: span["parent"] for name, span in spans.items() if name != "request"}
        assert parents == PARENTS | {"invoke_workflow shop": root}
        assert spans["chat mock"]["kind"] == "CLIENT"
        assert spans["chat mock"]["attributes"]["gen_ai.usage.output_tokens"] == 4
        assert spans["execute_tool query"]["status"] == "ERROR"
        assert spans["invoke_agent Clerk"]["events"] == ["tool_refused"]
    own = found["called"]["execute_tool query"]["traceparent"]
    assert found["sent"] == {"traceparent": own, "tracestate": "shop=1"}
    assert found["broken"].keys() == {*PARENTS, "invoke_workflow shop"} - {"chat mock"}
    assert log.count("OTelBridge could not record a span") == 1
    assert "\nopentelemetry." not in f"\n{log}"  # The SDK has no complaint.


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        url, timeout=60
    ) as reply:
        return reply.read()


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command = [_installed("otel/bin/mlflow"), "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--workers", "1", "--backend-store-uri", "sqlite:///m.db"]
    environment = bare_environment(
        HOME=str(folder),
        MLFLOW_DISABLE_TELEMETRY="true",
        MLFLOW_MODEL_CATALOG_URI="",
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )
    url, log, deadline = f"http://127.0.0.1:{port}", folder / "log", time.monotonic() + 400

    def is_up():
        with contextlib.suppress(OSError):
            return get(f"{url}/health")

    # In a group of its own, since the server is a child of the command.
    options = {"cwd": folder, "env": environment, "start_new_session": True}
    with (
        log.open("w") as out,
        subprocess.Popen(command, stdout=out, stderr=out, **options) as first,
    ):
        try:
            while not is_up():
                assert first.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            yield url
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(first.pid, signal.SIGKILL)


@pytest.mark.parametrize("protocol", ["http/json", "http/protobuf"])
def test_mlflow_has_the_tree_and_the_token_counts(mlflow, protocol):
    headers = {"x-mlflow-experiment-id": "0"}
    exporter = OTLPExporter(
        mlflow, headers=headers, protocol=protocol, capture_content=True, timeout=90
    )
    seen = []
    crew = searching_crew(
        on_event=exporter, agent={"step_callback": lambda _: seen.append(trace_headers())}
    )
    crew.kickoff()
    assert exporter.flush(120)
    trace_id = seen[0]["traceparent"].split("-")[1]
    trace = json.loads(get(f"{mlflow}/api/3.0/mlflow/traces/get?trace_id=tr-{trace_id}"))["trace"]
    names = {span["span_id"]: span["name"] for span in trace["spans"]}
    links = [(span["name"], names.get(span.get("parent_span_id"))) for span in trace["spans"]]
    assert sorted(link for link in links if link[0] != "publish") == [
        ("chat mock", "invoke_agent Clerk"),
        ("chat mock", "invoke_agent Clerk"),
        ("execute_tool search", "invoke_agent Clerk"),
        ("invoke_agent Clerk", "invoke_workflow hive"),
        ("invoke_workflow hive", None),
    ]
    usage = json.loads(trace["trace_info"]["trace_metadata"]["mlflow.trace.tokenUsage"])
    assert (usage["input_tokens"], usage["output_tokens"]) == (220, 16)
    assert trace["trace_info"]["state"] == "OK"
