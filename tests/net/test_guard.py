"""`check` never connects, and no name here is really resolved."""

import asyncio

import pytest

from crewai_py.errors import ConfigError
from crewai_py.net import AddressGuard, NetError
from tests.net.helpers import everything_in, failure, fetch, get, redirect
from tests.support.server import Response, serve, trusting_context

PUBLIC = "93.184.216.34"
LOCAL = """
    127.0.0.1 127.255.255.254 10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 ::1 0:0:0:0:0:0:0:1
    fc00::1 fd12::1 ::ffff:127.0.0.1 ::ffff:a00:1
"""
NEVER = """
    169.254.169.254 169.254.0.1 168.63.129.16 100.100.100.200 100.64.0.0 100.127.255.255 0.0.0.0
    0.1.2.3 224.0.0.1 240.0.0.1 255.255.255.255 192.0.0.192 192.0.2.1 198.18.0.1 198.51.100.1
    203.0.113.1 :: fe80::1 fec0::1 ff02::1 fd00:ec2::254 fd20:ce::254 2001:db8::1 3fff::1 100::1
    ::ffff:169.254.169.254 ::127.0.0.1 ::ffff:0:7f00:1 64:ff9b::7f00:1 64:ff9b::a9fe:a9fe
    64:ff9b:1::1 2002:7f00:1:: 2001:0:4136:e378:8000:63bf:80ff:fffe
"""
JUST_OUTSIDE = """
    1.1.1.1 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0
    223.255.255.255 2606:4700::1111 2001:4860::8888 64:ff9b::808:808
"""
SPELLINGS = """
    2130706433 017700000001 0x7f000001 0X7F.0.0.1 0177.0.0.1 127.0.0.01 127.1 127.0.1 0 0x 1.2.3.4.5
    127.0.0.1. 127.0.0.1.. 2130706433. １２７.０.０.１ 127。0。0。1 ①②⑦.0.0.1 %31%32%37.0.0.1
    localhost LOCALHOST. app.localhost ｌｏｃａｌｈｏｓｔ local\u00adhost
    metadata Metadata.Google.Internal. instance-data 127.0.0.1#@a.test
    [fe80::1%25eth0] [2606:4700::1%25eth0] [::ffff:8.8.8.8%1] [127.0.0.1] [v1.a]
    me@example.test @example.test example.test\\@127.0.0.1 127.0.0.1\\.example.test
"""


def check(url, *, allow=(), answer=(PUBLIC,)):
    return asyncio.run(AddressGuard(allow, resolver=lambda name: answer).check(url))


def refusal(url, **options):
    with pytest.raises(NetError) as caught:
        check(url, **options)
    assert caught.value.reason == "blocked"
    return caught.value


def url_of(address):
    return f"http://[{address}]/" if ":" in address else f"http://{address}/"


@pytest.mark.parametrize("address", LOCAL.split())
def test_a_local_address_passes_only_for_a_host_that_is_allowed(address):
    assert "allowed hosts" in str(refusal(url_of(address)))
    refusal("http://site.test", answer=[PUBLIC, address])
    refusal("http://site.test", answer=[address], allow=[address, "www.site.test", "test"])
    assert check(url_of(address), allow=[address])
    assert check("http://site.test.", answer=[address], allow=["Site.Test"])


@pytest.mark.parametrize("address", NEVER.split())
def test_some_addresses_never_pass(address):
    refusal(url_of(address), allow=[address])
    refusal("http://site.test", answer=[PUBLIC, address], allow=["site.test"])


@pytest.mark.parametrize("host", SPELLINGS.split())
def test_no_spelling_gets_through_even_if_the_resolver_vouches_for_it(host):
    refusal(f"http://{host}/")


@pytest.mark.parametrize("address", JUST_OUTSIDE.split())
def test_a_public_address_passes(address):
    assert check(url_of(address)) == check("https://3com.test:8443", answer=[address]) == [address]


@pytest.mark.parametrize(
    "url", ["file:///SECRET", "ftp://a.test/SECRET", "//a.test", "", "http://me:SECRET@a.test"]
)
def test_other_schemes_and_logins_are_refused_and_not_shown(url):
    assert "SECRET" not in everything_in(refusal(url))
    failure("blocked", url, guard=AddressGuard())


def test_a_metadata_name_cannot_be_allowed():
    refusal("http://metadata.google.internal", allow=["metadata.google.internal"])


@pytest.mark.parametrize("answer", [[], None, ["elsewhere.test"], [PUBLIC, "0x7f.1"], PUBLIC])
def test_it_fails_closed_when_the_resolver_makes_no_sense(answer):
    refusal("http://site.test", answer=answer)


def test_the_systems_resolver_is_the_default(names):
    names["site.test"] = [PUBLIC, PUBLIC, "1.1.1.1", "2606:4700::1"]
    addresses = asyncio.run(AddressGuard().check("http://site.test"))
    assert addresses == [PUBLIC, "2606:4700::1", "1.1.1.1"]
    failure("blocked", "http://unknown.test", guard=AddressGuard())


def test_a_hung_resolver_is_within_the_requests_timeout():
    async def hang(name):
        await asyncio.Event().wait()

    failure("timeout", "http://site.test", guard=AddressGuard(resolver=hang), timeout=0.01)


@pytest.mark.parametrize("entry", ["http://localhost", "localhost:80", "*.test", "10.0.0.0/8", 1])
def test_an_allow_entry_that_could_never_match_is_a_mistake(entry):
    with pytest.raises(ConfigError, match="exact host"):
        AddressGuard(allow=[entry])


def test_the_connection_goes_to_the_checked_address_under_the_urls_name():
    asked = []
    guard = AddressGuard("site.example.test", lambda name: asked.append(name) or ["127.0.0.1"])
    with serve(Response(), tls=True) as server:
        host = f"site.example.test:{server.port}"
        get(f"https://{host}", guard=guard, ssl_context=trusting_context())
    [sent] = server.requests
    assert (sent.headers["host"], sent.server_name) == (host, "site.example.test")
    assert asked == ["site.example.test"]


def test_a_kept_connection_is_used_only_if_its_address_was_checked_again(names):
    names["site.test"] = ["127.0.0.1"]
    answers = iter([["127.0.0.1"], ["127.0.0.1"], ["127.0.0.1", "::1"], ["10.0.0.1", "::"]])
    guard = AddressGuard(["site.test"], resolver=lambda name: next(answers))

    async def main(server):
        url, counts = f"http://site.test:{server.port}", []
        for each in (None, guard, guard, guard):
            await fetch(url, guard=each)
            counts.append(server.connections)
        assert counts == [1, 2, 2, 3]
        with pytest.raises(NetError, match="never allowed"):
            await fetch(url, guard=guard)

    with serve(Response()) as server:
        asyncio.run(main(server))


@pytest.mark.parametrize(
    "location", ["http://127.0.0.1:{}", "//localhost:{}", "http://me@site.test:{}", "ftp://a:{}"]
)
def test_each_redirect_is_checked(location):
    guard = AddressGuard(["site.test"], resolver=lambda name: ["127.0.0.1"])
    with serve([]) as inside, serve(redirect(location.format(inside.port))) as site:
        failure("blocked", f"http://site.test:{site.port}", guard=guard, max_redirects=3)
    assert (len(site.requests), inside.connections) == (1, 0)


def test_a_subclass_sees_every_hop_and_fails_closed_if_it_returns_nothing():
    class OnlyTheFrontPage(AddressGuard):
        async def check(self, url):
            return await super().check(url) if url.endswith("/") else None

    with serve([redirect("/other")]) as server:
        failure("blocked", server.url, guard=OnlyTheFrontPage(["127.0.0.1"]), max_redirects=1)
    assert len(server.requests) == 1
