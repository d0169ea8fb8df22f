import subprocess

import pytest

from crewai_py.schema import validate
from tests.server.support import FLAT, Client, refunds
from tests.support.peers import _installed

ALSO = []


@pytest.mark.slow
def test_every_route_answers_as_the_document_says(serve):
    client = serve(crews={"refund": refunds([])})
    document, called = Client(client.url, None).get("openapi.json").json, set()

    def call(method, template, *arguments, body=None, **headers):
        path = template.replace("{name}", "{}").replace("{id}", "{}").replace("{pending_id}", "{}")
        operation = document["paths"][f"/api/v1/{template}"][method]
        who = client if {"tenant": []} in operation["security"] else client.rex
        answer = who.call(method.upper(), path.format(*arguments), body, **headers)
        promised = operation["responses"][str(answer.status)]
        if json := promised.get("content", {}).get("application/json"):
            assert (
                validate(answer.json, json["schema"] | {"components": document["components"]}) == []
            )
        called.add((f"/api/v1/{template}", method))
        return answer

    call(
        "post", "crews/{name}/kickoff", "refund", body={"session_id": "s", "inputs": {"order": "A"}}
    )
    pending = client.until("s")["pending"][0]["id"]
    call("get", "sessions/{id}", "s")
    call("post", "sessions/{id}/approvals/{pending_id}", "s", pending, body={"approve": True})
    id = call("get", "reviews").json["reviews"][0]["id"]
    call("post", "reviews/{id}/approvals/{pending_id}", id, pending, body={"approve": True})
    assert call("get", "reviews/{id}", id).json["decisions"]
    assert call("get", "reviews/{id}/stream", id).status == 200
    assert call("get", "reviews/{id}/report", id).status == 200
    for frame in client.frames("s"):
        assert validate(frame, document["components"]["schemas"]["Frame"]) == []
    for _ in range(2):
        client.until(
            call("post", "crews/kickoff", body=FLAT, idempotency_key="k").json["session_id"]
        )
    for path in (
        "me",
        "health",
        "crews",
        "sessions",
        "sessions/{id}",
        "sessions/{id}/approvals",
        "sessions/{id}/report",
        "stream/{id}",
    ):
        call("get", path, "s")
    call("post", "sessions/{id}/cancel", "s")
    assert [call("delete", "sessions/{id}", "s").status for _ in range(2)] == [204, 404]
    assert called == {(path, method) for path, item in document["paths"].items() for method in item}


@pytest.mark.interop
def test_a_real_validator_accepts_the_document(serve, tmp_path):
    (path := tmp_path / "openapi.json").write_bytes(serve().get("/openapi.json").body)
    command = [_installed("openapi/bin/openapi-spec-validator"), path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
