import pickle
import socket
import tomllib
from pathlib import Path

import pytest

from crewai_py.errors import ConfigError
from tests.net.helpers import everything_in, failure, get, redirect
from tests.support.server import CLOSE, STALL, Response, refusing_url, serve


def test_a_request_arrives_as_it_was_written():
    reply = Response(201, json={"id": 7}, headers={"X-Request-Id": "r1"})
    with serve(reply) as server:
        response = get(f"{server.url}/v1?a=1#part", "post", headers={"X-Key": "k"}, body=b'{"n":1}')
    [sent] = server.requests
    assert (sent.method, sent.path, sent.query, sent.json) == ("POST", "/v1", {"a": "1"}, {"n": 1})
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    assert sent.headers == {
        "host": f"127.0.0.1:{server.port}",
        "user-agent": f"crewai_py/{project['project']['version']}",
        "accept-encoding": "gzip",
        "x-key": "k",
        "content-length": "7",
    }
    assert (response.status, response.body) == (201, b'{"id": 7}')
    assert (response.url, response.headers["x-request-id"]) == (f"{server.url}/v1?a=1", "r1")


def test_given_headers_replace_ours_except_for_framing():
    given = {"USER-AGENT": "mine", "Content-Length": "99", "Transfer-Encoding": "chunked"}
    with serve(Response()) as server:
        get(server.url, "POST", headers=given, body=b"abc")
        get(server.url, "POST")
    first, second = (sent.headers for sent in server.requests)
    assert (first["user-agent"], first["content-length"]) == ("mine", "3")
    assert "transfer-encoding" not in first
    assert second["content-length"] == "0"


def test_a_url_outside_ascii_is_encoded_once(names):
    names["xn--bcher-kva.example.test"] = ["127.0.0.1"]
    with serve(Response()) as server:
        get(f" HTTP://Bücher.example.test:{server.port}/a b/é/%2F?q=東&r=%26\n")
    [sent] = server.requests
    assert sent.target == "/a%20b/%C3%A9/%2F?q=%E6%9D%B1&r=%26"
    assert sent.headers["host"] == f"xn--bcher-kva.example.test:{server.port}"


def test_an_ipv6_literal_keeps_its_brackets():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with serve(Response(), host="::1") as server:
        get(server.url)
    assert server.requests[0].headers["host"] == f"[::1]:{server.port}"


def test_a_login_in_the_url_becomes_basic_auth():
    with serve([redirect("/next"), Response()]) as server:
        response = get(server.url.replace("//", "//me:p%40ss@"), max_redirects=1)
    assert [sent.headers["authorization"] for sent in server.requests] == ["Basic bWU6cEBzcw=="] * 2
    assert response.url == f"{server.url}/next"


@pytest.mark.parametrize(
    "url",
    [
        "SECRET",
        "localhost:11434/SECRET",
        "ftp://localhost/SECRET",
        "http:///SECRET",
        "http://me:SECRET/x@localhost",
        "http://localhost:99999/SECRET",
        "http://[SECRET]/",
        "http://[::1]SECRET/",
        "http://local host/SECRET",
        "http://SECRET..test/",
        "http://localhost/\r\nSECRET: 1",
        "http://localhost/SECRET\ud800",
        None,
    ],
)
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(ConfigError, match="URL") as caught:
        get(url)
    assert "secret" not in everything_in(caught.value).lower()


@pytest.mark.parametrize(
    "headers",
    [
        {"X-Key": "SECRET\n"},
        {"X-Key": "a\r\nSECRET: b"},
        {"X-Key": "SECRET\u200b"},
        {"X-Key": "SECRET\0"},
        {"X-Key": b"SECRET"},
        {"X-Key: SECRET": ""},
    ],
)
def test_a_bad_header_is_refused_before_connecting_and_not_shown(headers):
    with serve([]) as server, pytest.raises(ConfigError, match="header") as caught:
        get(server.url, headers=headers)
    assert "secret" not in everything_in(caught.value).lower()
    assert server.connections == 0


def test_a_bad_method_is_refused():
    with serve([]) as server, pytest.raises(ConfigError, match="method"):
        get(server.url, "GET / HTTP/1.1\r\n")


@pytest.mark.parametrize(
    ("reason", "reply"),
    [
        ("closed", CLOSE),
        ("timeout", STALL),
        ("protocol", Response(raw=b"GET /?key=SECRET\r\n")),
        ("protocol", redirect("ftp://localhost/SECRET")),
        ("protocol", redirect("http://[SECRET")),
        ("redirects", redirect("/?key=SECRET")),
        ("too_large", Response(body=b"SECRET")),
    ],
)
def test_errors_name_the_origin_and_no_secret(reason, reply):
    with serve(reply) as server:
        url = server.url.replace("//", "//me:SECRET@") + "/SECRET?key=SECRET"
        limits = {"max_bytes": 1, "max_redirects": 1, "timeout": 0.05 if reply is STALL else None}
        error = failure(reason, url, headers={"X-Key": "SECRET"}, **limits)
    assert server.url in str(error)
    assert "SECRET" not in everything_in(error)
    assert pickle.loads(pickle.dumps(error)).reason == reason


def test_a_stopped_server_and_an_unknown_name_are_told_apart():
    with refusing_url() as url:
        assert f"Cannot connect to {url} " in str(failure("connect", url))
    assert "does not resolve" in str(failure("connect", "http://nowhere.example.test"))


def test_a_redirect_is_an_ordinary_reply_unless_following_is_asked_for():
    with serve([redirect("/next")]) as server:
        assert get(server.url).status == 302


@pytest.mark.parametrize(
    ("status", "then"),
    [*((each, ("GET", b"")) for each in (301, 302, 303)), (307, ("POST", b"x"))],
)
def test_a_redirect_keeps_or_drops_the_body_by_its_status(status, then):
    with serve([redirect("../é?q=1", status), Response(body="here")]) as server:
        response = get(f"{server.url}/a/b/c", "POST", body=b"x", max_redirects=1)
    assert (server.requests[1].method, server.requests[1].body) == then
    assert (response.url, response.body) == (f"{server.url}/a/%C3%A9?q=1", b"here")


def test_no_credential_follows_a_redirect_to_another_origin():
    headers = {"Authorization": "k", "Cookie": "k", "X-Vendor-Token": "k", "Accept": "text/html"}
    with serve(Response()) as other, serve([redirect("/same"), redirect(other.url)]) as first:
        get(first.url, headers=headers, max_redirects=2)
    assert first.requests[1].headers["x-vendor-token"] == "k"
    assert set(other.requests[0].headers) == {"host", "user-agent", "accept-encoding", "accept"}
