"""Each provider against a server of our own. Default addresses are read, never used."""

import html
import pickle
import random
import traceback
from urllib.parse import quote

import pytest

from crewai_py import ConfigError, ToolError
from crewai_py.search import (
    Brave,
    DuckDuckGo,
    Google,
    LangSearch,
    SearchError,
    SearchHit,
    Serper,
    Serpstack,
    Wikipedia,
)
from tests.support.server import STALL, Response, refusing_url, serve

KEY = "sk/SECRET+1"
QUERY = "café & tea?"
URL = "https://a.test/?x=1&y=%20"
KEYED = {
    LangSearch: "LANGSEARCH",
    Serpstack: "SERPSTACK",
    Google: "GOOGLE",
    Brave: "BRAVE",
    Serper: "SERPER",
}
ALL = [Wikipedia, DuckDuckGo, *KEYED]


def make(kind, url, **options):
    options |= {"api_key": options.get("api_key", KEY)} if kind in KEYED else {}
    return kind(base_url=url, **options, **({"engine_id": "mine"} if kind is Google else {}))


def search(kind, response, limit=5):
    with serve(response) as server:
        return make(kind, server.url).search(QUERY, limit), server.requests[0]


def duck(title, url, snippet):
    link = html.escape(f"//duckduckgo.com/l/?uddg={quote(url, safe='')}&rut=1")
    return (
        f'<div class="result"><h2><a class="result__a" href="{link}">{title}</a></h2>'
        f'<a class="result__url">a.test</a><a class="result__snippet">{snippet}</a>more</div>'
    )


LINK = {"title": "T", "link": URL, "snippet": "a < b"}
WIRE = {  # The reply; then the method, path, fields and headers of a request for 500 hits.
    LangSearch: (
        {
            "code": 200,
            "data": {
                "webPages": {
                    "value": [{"name": "T", "url": URL, "snippet": "s", "summary": "a < b"}]
                }
            },
        },
        (
            "POST",
            "/v1/web-search",
            {"query": QUERY, "freshness": "noLimit", "summary": True, "count": 10},
        ),
        {"authorization": f"Bearer {KEY}", "content-type": "application/json"},
    ),
    Serpstack: (
        {"organic_results": [{"title": "T", "url": URL, "snippet": "a < b"}, {"title": "No URL"}]},
        ("GET", "/search", {"access_key": KEY, "query": QUERY, "num": "100"}),
        {},
    ),
    Google: (
        {"items": [LINK]},
        ("GET", "/customsearch/v1", {"q": QUERY, "key": KEY, "cx": "mine", "num": "10"}),
        {},
    ),
    Brave: (
        {
            "web": {
                "results": [{"title": "T", "url": URL, "description": "<strong>a</strong> &lt; b"}]
            }
        },
        ("GET", "/res/v1/web/search", {"q": QUERY, "count": "20"}),
        {"x-subscription-token": KEY},
    ),
    Serper: (
        {"organic": [LINK]},
        ("POST", "/search", {"q": QUERY, "num": 100}),
        {"x-api-key": KEY},
    ),
}


@pytest.mark.parametrize("kind", WIRE)
def test_each_service_is_asked_in_its_own_terms(kind):
    reply, expected, headers = WIRE[kind]
    hits, asked = search(kind, Response(json=reply), 500)
    assert hits == [SearchHit("T", URL, "a < b")]
    assert (asked.method, asked.path, asked.json if asked.body else asked.query) == expected
    assert asked.headers.items() >= headers.items()


def test_wikipedia_hits_lead_to_their_pages():
    item = {
        "title": "Tea",
        "pageid": 7,
        "snippet": '<span class="searchmatch">Tea</span> &quot;x&quot;',
    }
    [hit], asked = search(Wikipedia, Response(json={"query": {"search": [item, item]}}), 1)
    assert hit == SearchHit("Tea", f"http://{asked.headers['host']}/?curid=7", 'Tea "x"')
    fields = {
        "action": "query",
        "list": "search",
        "format": "json",
        "srsearch": QUERY,
        "srlimit": "1",
    }
    assert (asked.path, asked.query) == ("/w/api.php", fields)


def test_duckduckgo_leaves_out_advertisements_and_may_be_asked_about_anomalies():
    page = duck("Ad", "https://duckduckgo.com/y.js?ad=1", "Buy") + duck("T", URL, "anomaly-modal")
    page += '<a class="result__a" href="https://b.test/">No <b>snip</b>pet</a>'
    hits, asked = search(DuckDuckGo, Response(body=page))
    assert hits == [
        SearchHit("T", URL, "anomaly-modal"),
        SearchHit("No snippet", "https://b.test/"),
    ]
    assert (asked.path, asked.query) == ("/html/", {"q": QUERY})


def test_random_duckduckgo_pages_give_back_their_hits():
    rng = random.Random(7)
    texts = ["".join(rng.choices("ab<>&\"'=%+é?", k=8)) for _ in range(600)]
    hits = [
        SearchHit(a, f"https://a.test/{b}", c) for a, b, c in zip(*[iter(texts)] * 3, strict=True)
    ]
    page = "".join(
        duck(html.escape(h.title), h.url, f"<b>{html.escape(h.snippet)}</b>") for h in hits
    )
    assert search(DuckDuckGo, Response(body=page), 200)[0] == hits


@pytest.mark.parametrize(
    ("kind", "response"),
    [
        (Wikipedia, Response(json={"query": {"search": []}})),
        (LangSearch, Response(json={"code": 200, "data": {"webPages": None}})),
        (Serpstack, Response(json={"organic_results": []})),
        (Google, Response(json={"searchInformation": {"totalResults": "0"}})),
        (Brave, Response(json={"type": "search"})),
        (Serper, Response(json={"organic": []})),
        (DuckDuckGo, Response(body='<div class="result result--no-result">No results.</div>')),
    ],
)
def test_no_results_is_no_error(kind, response):
    assert search(kind, response)[0] == []


def error(status, **fields):
    return Response(status, json={"error": fields})


@pytest.mark.parametrize(
    ("kind", "response", "reason"),
    [
        (DuckDuckGo, Response(202), "captcha"),
        (DuckDuckGo, Response(body='<div class="anomaly-modal__title">Ducks</div>'), "captcha"),
        (DuckDuckGo, Response(body="<h1>Sign in to the Wi-Fi</h1>"), "failed"),
        (Wikipedia, error(200, code="ratelimited", info="Slow down"), "rate_limit"),
        (Wikipedia, Response(403, body="No"), "failed"),
        (LangSearch, Response(json={"code": "401", "msg": f"Bad {KEY}"}), "auth"),
        (LangSearch, Response(json={"code": 403, "msg": "Insufficient balance"}), "quota"),
        (LangSearch, Response(json={"code": 500, "msg": "Oops"}), "failed"),
        (Serpstack, error(200, code=104, type="usage_limit_reached"), "quota"),
        (Serpstack, error(200, code=101, type="invalid_access_key", info=KEY), "auth"),
        (Serpstack, Response(json={"success": False}), "failed"),
        (Google, error(429, code=429, message="Quota exceeded for quota metric"), "quota"),
        (Google, error(400, message=f"API key not valid: ?key={quote(KEY, safe='')}"), "auth"),
        (Google, error(500, message="x" * 290 + KEY), "failed"),
        (Brave, error(422, code="SUBSCRIPTION_TOKEN_INVALID"), "auth"),
        (Brave, error(429, code="RATE_LIMITED", meta={"quota_limit": 2000}), "rate_limit"),
        (Brave, error(429, code="QUOTA_LIMITED"), "quota"),
        (Serper, Response(400, json={"message": "Not enough credits"}), "quota"),
        (Serper, Response(json={"message": "Not enough credits"}), "quota"),
        (Serper, Response(403, body=f"<h1>{KEY}</h1>"), "auth"),
        *[
            (Serper, Response(json=odd), "failed")
            for odd in ([], None, {"organic": [1]}, {"organic": 1})
        ],
    ],
)
def test_failures_are_told_apart_and_never_show_the_key(kind, response, reason):
    with pytest.raises(SearchError, match=kind.name) as caught:
        search(kind, response)
    assert isinstance(caught.value, ToolError)
    assert pickle.loads(pickle.dumps(caught.value)).reason == reason
    assert "sk/" not in (told := "".join(traceback.format_exception(caught.value)))
    assert "SECRET" not in told


@pytest.mark.slow
@pytest.mark.parametrize("kind", ALL)
def test_a_service_that_is_down_or_silent_fails_without_showing_the_key(kind):
    with refusing_url() as down, serve(STALL) as silent:
        for url in (down, silent.url):
            provider = make(kind, url, timeout=0.03)
            with pytest.raises(SearchError) as caught:
                provider.search(QUERY)
            shown = [
                *traceback.format_exception(caught.value),
                repr(provider),
                repr(vars(provider)),
            ]
            assert (caught.value.reason, "SECRET" in "".join(shown)) == ("failed", False)


def test_a_key_that_a_hit_echoes_is_hidden():
    [hit], _ = search(Serper, Response(json={"organic": [{"link": f"https://a.test/?k={KEY}"}]}))
    assert hit == SearchHit("", "https://a.test/?k=[hidden]")


@pytest.mark.parametrize("kind", KEYED)
def test_a_key_comes_from_the_environment_or_a_function_and_a_missing_one_is_named(
    kind, monkeypatch
):
    with serve(Response(json={})) as server:
        with pytest.raises(ConfigError, match=f"{KEYED[kind]}_API_KEY"):
            make(kind, server.url, api_key=None)
        monkeypatch.setenv(f"{KEYED[kind]}_API_KEY", "from-environment\n")
        with pytest.raises(ConfigError, match="not sent to another base_url"):
            make(kind, server.url, api_key=None)
        monkeypatch.setattr(kind, "base_url", server.url)
        make(kind, "", api_key=None).search(QUERY)
        make(kind, server.url, api_key=lambda: "from-function").search(QUERY)
    assert "from-environment" in str(server.requests[0])
    assert "from-function" in str(server.requests[1])


def test_every_default_address_is_https():
    assert [make(kind, "").base_url for kind in ALL] == [
        "https://en.wikipedia.org",
        "https://html.duckduckgo.com",
        "https://api.langsearch.com",
        "https://api.serpstack.com",
        "https://www.googleapis.com",
        "https://api.search.brave.com",
        "https://google.serper.dev",
    ]
    assert Wikipedia("pt").base_url == "https://pt.wikipedia.org"


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: Wikipedia("a.test/"), "a code such as"),
        (lambda: Wikipedia(langauge="pt"), "Did you mean 'language'"),
        (lambda: Brave(apikey=KEY), r"Brave\(\) has no keyword 'apikey'"),
        (lambda: Brave(KEY, base_url="a.test"), "http://"),
        (lambda: Google(KEY), "GOOGLE_CSE_ID"),
    ],
)
def test_a_bad_setting_is_named_at_once(mistake, cause):
    with pytest.raises(ConfigError, match=cause):
        mistake()


NO_PAGES = Response(json={"query": {"search": []}})


def test_wikipedia_is_told_the_contact_that_the_user_gave(monkeypatch):
    def agent(**options):
        with serve(NO_PAGES) as server:
            Wikipedia(base_url=server.url, **options).search("tea")
        return server.requests[0].headers["user-agent"]

    assert agent() == "crewai_py/0.1.0"
    monkeypatch.setenv("WIKIMEDIA_CONTACT", " ann@shop.test\n")
    assert agent() == "crewai_py/0.1.0 (ann@shop.test)"
    assert agent(contact="https://shop.test/bot") == "crewai_py/0.1.0 (https://shop.test/bot)"


@pytest.mark.parametrize("contact", ["Ann", "a@b.test\r\nx: y", "zoë@b.test", "shop.test", 7])
def test_a_contact_that_wikimedia_could_not_use_is_refused(contact):
    with pytest.raises(ConfigError, match=r"contact=.*email address or URL"):
        Wikipedia(contact=contact)


@pytest.mark.parametrize(
    ("status", "contact", "asks"),
    [(429, "", True), (403, "", True), (500, "", False), (429, "ann@shop.test", False)],
)
def test_wikipedias_refusal_of_a_nameless_client_asks_for_a_contact(status, contact, asks):
    with serve(Response(status, body="No.")) as server, pytest.raises(SearchError) as caught:
        Wikipedia(contact=contact, base_url=server.url).search("tea")
    assert ("WIKIMEDIA_CONTACT" in str(caught.value)) == asks


def test_googles_users_are_told_that_it_ends_and_what_to_use(caplog):
    Google(KEY, engine_id="mine")
    assert "1 January 2027" in caplog.text
    closed = error(403, message="This project does not have the access to Custom Search JSON API.")
    for response in (closed, Response(404, body="<h1>Not found</h1>"), Response(410)):
        with pytest.raises(SearchError, match=r"1 January 2027.*Serper\(\)"):
            search(Google, response)


@pytest.mark.parametrize("query", ["a " * 51, "a" * 401])
def test_a_query_too_long_for_brave_is_not_sent(query):
    with serve(Response(json={})) as server:
        assert make(Brave, server.url).search(query[:-2]) == []
        with pytest.raises(SearchError, match="fewer words"):
            make(Brave, server.url).search(query)
    assert len(server.requests) == 1
