import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl

import pytest

from crewai_py.errors import ConfigError, ModelError
from crewai_py.llm import XAI, XAIOAuth, oauth
from tests.support.model_server import error, model_server
from tests.support.server import Response, refusing_url, serve
from tests.support.shared import ROOT

SAMPLE = Path(__file__).with_name("samples") / "xai-token-v1.json"
GRANT = {
    "device_code": "device-secret",
    "user_code": "AB-12",
    "verification_uri": "https://x.example",
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "folder" / "token.json"


@pytest.fixture
def waits(monkeypatch):
    """A clock that moves only by sleeping."""
    slept = []
    clock = SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept), time=time.time)
    monkeypatch.setattr(oauth, "time", clock)
    return slept


def sign_in(url, file):
    return XAIOAuth("my-app", token_file=file, device_url=f"{url}/code", token_url=f"{url}/token")


def save(file, **changes):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(json.loads(SAMPLE.read_text()) | changes))


def saying(word, **more):
    return Response(400, json={"error": word, **more})


def form(request):
    return dict(parse_qsl(request.body.decode()))


def test_login_polls_at_the_servers_pace_and_saves_a_private_file(file, waits, capsys):
    script = [
        Response(json=GRANT | {"interval": 2}),
        saying("authorization_pending"),
        saying("slow_down"),
        Response(503),
        Response(json={"access_token": "new-access", "refresh_token": "new-refresh"}),
    ]
    with serve(script) as server:
        source = sign_in(server.url, file)
        assert not source.signed_in
        source.login()
    assert (source.signed_in, source(), waits) == (True, "new-access", [2, 2, 7, 12])
    assert "https://x.example and enter the code AB-12" in capsys.readouterr().out
    assert form(server.requests[0]) == {"client_id": "my-app", "scope": source.scope}
    assert form(server.requests[1]) == {
        "client_id": "my-app",
        "grant_type": "urn:ietf:params:oauth:grant-type:device_code",
        "device_code": "device-secret",
    }
    saved = json.loads(file.read_text())
    assert saved.keys() == json.loads(SAMPLE.read_text()).keys()
    assert 3500 < saved["expires_at"] - time.time() <= 3600
    assert os.name == "nt" or file.stat().st_mode & 0o777 == 0o600
    assert "new-" not in f"{source!r} {vars(source)}"


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ([saying("invalid_client")], "invalid_client.*client_id="),
        ([Response(404, body="<html>")], "HTTP 404.*device_url="),
        ([Response(json=GRANT), saying("access_denied")], "access_denied"),
        (
            [Response(json=GRANT | {"expires_in": 11}), *[saying("authorization_pending")] * 2],
            "expired",
        ),
    ],
)
def test_a_login_that_fails_says_why_and_saves_nothing(file, waits, script, words):
    with serve(script) as server, pytest.raises(ModelError, match=words):
        sign_in(server.url, file).login(show=lambda url, code: None)
    assert not file.exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_signs_requests(file, encoding):
    file.parent.mkdir()
    file.write_text(SAMPLE.read_text(), encoding=encoding, newline="\r\n")
    with model_server(["Hi"]) as server:
        XAI("grok", base_url=server.url, api_key=sign_in(server.url, file)).call("Hi")
    assert server.requests[0].headers["authorization"] == "Bearer sample-access"


@pytest.mark.parametrize("rotated", [{}, {"refresh_token": "next-refresh"}])
def test_a_token_is_refreshed_a_minute_early(file, rotated):
    save(file, expires_at=time.time() + 50)
    with serve([Response(json={"access_token": "next", "expires_in": "600", **rotated})]) as server:
        source = sign_in(server.url, file)
        assert [source(), source()] == ["next", "next"]
    assert form(server.requests[0])["refresh_token"] == "sample-refresh"
    assert os.name == "nt" or file.stat().st_mode & 0o777 == 0o600
    kept = json.loads(file.read_text())["refresh_token"]
    assert kept == rotated.get("refresh_token", "sample-refresh")


@pytest.mark.slow
def test_threads_and_processes_share_one_refresh(file):
    def slowly(request):
        time.sleep(0.4)
        return Response(json={"access_token": "next"})

    save(file, expires_at=0)
    program = (
        "import sys; from crewai_py.llm import XAIOAuth;"
        "print(XAIOAuth('my-app', token_file=sys.argv[1], token_url=sys.argv[2])(), end='')"
    )
    with serve([slowly]) as server, ThreadPoolExecutor(5) as pool:
        command = [sys.executable, "-c", program, str(file), server.url]
        jobs = [pool.submit(subprocess.check_output, command, cwd=ROOT, text=True)]
        jobs += [pool.submit(sign_in(server.url, file)) for _ in range(4)]
        assert [job.result() for job in jobs] == ["next"] * 5


def test_a_token_that_the_api_refuses_is_refreshed_at_once(file):
    save(file)
    renewal = Response(json={"access_token": "next"})
    with serve([renewal]) as auth, model_server([error(401), "Hi"]) as server:
        assert XAI("grok", base_url=server.url, api_key=sign_in(auth.url, file)).call("Hi") == "Hi"
    assert server.requests[1].headers["authorization"] == "Bearer next"


def test_a_failed_refresh_keeps_the_file_and_shows_no_token(file):
    save(file, expires_at=0)
    before = file.read_bytes()
    with serve([saying("invalid_grant", error_description="sample-refresh is revoked")]) as server:
        with pytest.raises(ModelError, match=r"\[hidden\] is revoked.*login") as caught:
            sign_in(server.url, file)()
        assert caught.value.reason == "auth"
    with refusing_url() as url, pytest.raises(ModelError) as caught:
        sign_in(url, file)()
    assert (caught.value.reason, file.read_bytes()) == ("unreachable", before)


def test_without_a_refresh_token_an_expired_sign_in_is_over(file):
    save(file, expires_at=0, refresh_token="")
    with serve([]) as server, pytest.raises(ModelError, match="expired"):
        sign_in(server.url, file)()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"version": 2}, "newer"),
        ({"access_token": 7}, "Delete it"),
        ({"expires_at": "x"}, "Delete"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_and_never_overwritten(file, changes, words):
    save(file, **changes)
    with serve([]) as server:
        for action in (sign_in(server.url, file), sign_in(server.url, file).login):
            with pytest.raises(ConfigError, match=words):
                action()


def test_mistakes_show_before_any_call(file):
    source = XAIOAuth("my-app", token_file=file)
    assert source.device_url == "https://auth.x.ai/oauth2/device/code"
    assert source.token_url == "https://auth.x.ai/oauth2/token"
    with pytest.raises(ConfigError, match=r"login\(\)"):
        XAI("grok", api_key=source).check()
    with pytest.raises(ConfigError, match="client_id="):
        XAIOAuth("")
