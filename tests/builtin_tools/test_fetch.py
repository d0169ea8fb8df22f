"""Every name here resolves to the test's own server, or is refused before any connection."""

import hashlib
import html
import random

import pytest

from crewai_py import ConfigError
from crewai_py.tools import AddressGuard, HTTPFetchTool
from tests.builtin_tools.helpers import crew_calling, refusal, traces
from tests.support.server import STALL, Response, serve

PAGE = """<!DOCTYPE html><html><head><title>Lamps &amp; more</title>
<style>p > b {color: red}</style><script>if (a<b) write("<p>no</p>")</SCRIPT></head>
<body><!-- <p>no</p> --><h2>Our <b>la</b>mps</h2><svg><svg/><text>no</text></svg>
<p title="a > b">Up to   10<sup>3</sup>&nbsp;lm,
and 1 < 2.<br>New line<ul><li><p>Desk<li>Floor</ul><template><p>no</template>
<table><tr><th>Name<th>Stock<th>Price<tr><td><p>Desk</p><td><td>&euro;5</table>
<pre>
def f():
    return <i>1</i></pre>The end"""
READABLE = """Lamps & more
## Our lamps
Up to 10^3 lm, and 1 < 2.
New line
- Desk
- Floor
Name | Stock | Price
Desk | | €5
def f():
    return 1
The end"""


def page(body, kind="text/html"):
    return Response(body=body, headers={"content-type": kind} if kind else {})


def redirect(url):
    return Response(302, headers={"location": url})


def fetched(body, kind="text/html"):
    with serve(page(body, kind)) as server:
        return HTTPFetchTool("127.0.0.1")(server.url)


def local(*names):
    return AddressGuard(allow=names, resolver=lambda name: ["127.0.0.1"])


def test_a_page_becomes_readable_text_and_other_text_stays_as_it_is():
    assert fetched(PAGE) == fetched(PAGE, "") == READABLE
    assert fetched(PAGE, "text/plain") == fetched(PAGE, "application/ld+json") == PAGE
    assert "no text" in fetched("<script>render()</script>")


@pytest.mark.parametrize(
    ("body", "charset"),
    [
        ("“é”".encode(), ""),
        ("“é”".encode("cp1252"), "; charset=ISO-8859-1"),
        ("<meta charset=windows-1252>“é”".encode("cp1252"), ""),
        ("<meta content='text/html; charset=gb2312'>“é”".encode("gbk"), "; charset=unknown"),
        ('<?xml version="1.0" encoding="latin1"?>“é”'.encode("cp1252"), ""),
        ("<meta charset=latin1>“é”".encode(), "; charset=utf-8"),
        ("<meta charset=utf-16>“é”".encode(), "; charset=punycode"),
        ("“é”".encode("utf-16"), "; charset=utf-8"),
        ("“é”".encode("utf-8-sig"), "; charset=latin1"),
    ],
)
def test_the_charset_comes_from_the_mark_then_the_header_then_the_page(body, charset):
    assert fetched(body, f"text/html{charset}") == "“é”"


def test_random_pages_keep_their_visible_words_in_order_and_no_others():
    rng = random.Random(5)
    markup = [
        "<p>",
        "</P >",
        "<a href='x>y' b=\"'\">",
        "<br/>",
        "<!-- <b>no -->",
        "<i x=y>",
        "</i>",
    ]
    markup += [
        "<script>'<no>'</script>",
        "<svg><g>no</g></svg>",
        "<pre>",
        "</pre>",
        "<!-->",
        "</svg>",
    ]
    for _ in range(10):
        words = ["".join(rng.choices("ab<>&\"'=é", k=4)) for _ in range(300)]
        body = " ".join(rng.choice(markup) + html.escape(word) for word in words)
        assert fetched(body).split() == words


@pytest.mark.slow
@pytest.mark.parametrize("piece", ["<a ", "<a b='", "<!--", "</", "<", "<a =", "<script>", "9"])
def test_a_huge_broken_page_is_read_without_hanging(piece):
    assert fetched("Start<p>&#" + piece * 100_000).startswith("Start\n")


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (page(b"%PDF", "application/pdf"), "application/pdf, not text"),
        (page(b"\x89PNG\0\0", ""), "binary data"),
        (Response(404, body="Gone"), "HTTP 404"),
        (redirect("/"), "5 redirects"),
        (Response(headers={"content-length": 2**24, "content-type": "text/html"}), "the limit"),
    ],
)
def test_a_failure_names_its_cause(response, cause):
    with serve(response) as server:
        assert cause in refusal(HTTPFetchTool("127.0.0.1"), server.url)


def test_the_timeout_holds_in_a_direct_call():
    with serve(STALL) as server:
        assert "in time" in refusal(HTTPFetchTool("127.0.0.1", timeout=0.05), server.url)


def test_a_long_page_is_cut_with_a_mark_that_says_how_to_go_on():
    fetch = HTTPFetchTool("127.0.0.1", max_chars=6)
    with serve(page("0123456789")) as server:
        assert fetch(server.url) == "012345\n[Cut at character 6 of 10. For more, use start=6.]"
        assert fetch(server.url, start=6) == "6789"
        assert "has 10 characters" in refusal(fetch, server.url, start=10)


@pytest.mark.parametrize("allow", [(), None, ["https://a.test"], ["a.test:80"], ["a.test/b"], [""]])
def test_an_allowlist_that_could_never_match_is_a_mistake(allow):
    with pytest.raises(ConfigError, match="no scheme" if allow else r'allow=\["\*"\]'):
        HTTPFetchTool(allow)


def test_hosts_match_the_allowlist_in_any_case_and_only_whole():
    good, bad = ["docs.a.test", "xn--bcher-kva.test"], ["a.test", "xa.test", "docs.a.test.b.test"]
    fetch = HTTPFetchTool(["*.A.test", "Bücher.test"], guard=local(*good, *bad))
    with serve(page("ok")) as server:
        for host in ("DOCS.a.test", "docs.a.test.", "bücher.test"):
            assert fetch(f"http://{host}:{server.port}/") == "ok"
        for host in bad:
            assert "allowed hosts are: *.a.test" in refusal(fetch, f"http://{host}:{server.port}/")
        assert "Refused b.test" in refusal(fetch, f"b.test:{server.port}/no-scheme")
    assert len(server.requests) == 3


def test_every_redirect_meets_the_allowlist_and_the_guard():
    with serve(page("SECRET")) as inner, serve(lambda asked: redirect(asked.query["to"])) as outer:
        url = f"http://a.test:{outer.port}/?to=http://b.test:{inner.port}/"
        assert "Refused b.test" in refusal(
            HTTPFetchTool("a.test", guard=local("a.test", "b.test")), url
        )
        assert "loopback" in refusal(HTTPFetchTool("*", guard=local("a.test")), url)
    assert (len(outer.requests), inner.connections) == (2, 0)


def test_a_wildcard_does_not_open_this_machine():
    with serve(page("SECRET")) as server:
        assert "loopback" in refusal(HTTPFetchTool(["*", "127.0.0.*"]), server.url)
        fetch = HTTPFetchTool("127.0.0.1")
        assert "password" in refusal(fetch, server.url.replace("//", "//me:pw@"))
        assert "http://" in refusal(fetch, server.url.replace("http", "ftp"))
    assert server.connections == 0


def test_a_fetch_makes_a_fact_of_the_final_page():
    with serve([redirect("/final"), page(PAGE), Response(500)]) as server:
        calls = {"url": server.url}, {"url": f"{server.url}/broken"}
        result = crew_calling(HTTPFetchTool("127.0.0.1"), *calls).kickoff()
    [fact] = result.facts
    assert (fact.source_org, fact.source_url) == ("127.0.0.1", f"{server.url}/final")
    assert fact.claim.startswith("Lamps & more")
    assert fact.payload_hash == hashlib.sha256(PAGE.encode()).hexdigest()
    assert [each.failed for each in traces(result)] == [False, True]
