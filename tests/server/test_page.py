import threading
import time
from importlib import resources

import pytest

from crewai_py import Agent, Crew, Task, tool
from crewai_py.testing import MockLLM, ToolCall
from tests.server.on_the_page import choose, shows, sign_in
from tests.server.support import FLAT, Booking, Client, Held, refunds, until
from tests.support.browser import chromium

ALSO = []
MARKUP = "<img/src=x/onerror=document.title='run'>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def test_the_page_needs_no_token_and_nothing_from_elsewhere(serve):
    client = Client(serve().url, None)
    for file in (resources.files("crewai_py.server") / "page").iterdir():
        path = f"/{file.name}".removesuffix("index.html")
        answer = client.get(path)
        assert "default-src 'none'" in answer.headers["content-security-policy"]
        assert "unsafe" not in answer.headers["content-security-policy"]
        assert answer.status == 200
        assert b"://" not in answer.body


@pytest.mark.interop
def test_a_person_approves_denies_and_answers_and_sees_text_as_text(serve, browser):
    paid = []
    client = serve(crews={"refund": refunds(paid), "book": Booking}, ask_caller=True)
    for order in ("A7", MARKUP):
        client.until(client.kickoff({"inputs": {"order": order}}, "refund"))
    client.until(client.kickoff({"inputs": {"name": "Okafor"}}, "book"))
    sign_in(browser, client)
    choose(browser, "A7")
    shows(browser, "#pending", "amount\n250")
    browser.click(".approve")
    shows(browser, "#outcome", "Paid 250.")
    choose(browser, MARKUP)
    browser.type("#pending textarea", "<b>Too much.</b>")
    browser.click(".deny")
    shows(browser, "#outcome", "<b>Too much.</b>")
    assert paid == [("A7", 250)]
    assert browser.run("return document.querySelectorAll('img, b').length") == 0
    choose(browser, "Okafor")
    browser.type("#pending input", "4")
    browser.click(".approve")
    shows(browser, "#outcome", '"seats": 4')
    assert browser.errors() == []


@pytest.mark.interop
def test_a_person_starts_a_run_watches_it_and_sees_no_other_tenants(serve, browser):
    llm = Held()
    client = serve(crews={"essay": Crew([Agent("Writer", llm=llm)], [Task("Write on {topic}.")])})
    client.bob.kickoff(FLAT)
    sign_in(browser, client, "wrong")
    shows(browser, "#refused", "does not accept")
    sign_in(browser, client)
    shows(browser, "#no-runs", "No runs")
    browser.click("#new")
    shows(browser, "#inputs", "topic")
    browser.type("#inputs textarea", "bees")
    browser.click("#start button")
    shows(browser, "#steps .running.inner", "Model")
    llm.go.set()
    shows(browser, "#outcome", "Let go.")
    shows(browser, "#runs", "completed")
    shows(browser, "#steps .completed", "Task 1")
    assert browser.errors() == []
    browser.click("#sign-out")
    assert browser.run("return sessionStorage.length + document.querySelectorAll('li').length") == 0


@pytest.mark.interop
def test_what_is_approved_is_shown_exactly(serve, browser):
    @tool(requires_approval=True)
    def send(account: int, note: str) -> str:
        """Send a note."""

    call = ToolCall("send", {"account": 2**53 + 1, "note": 'Dear "Kim",\nsee \u202efdp.exe'})
    agent = Agent("Clerk", llm=MockLLM([call], native_tools=True), tools=[send])
    client = serve(crews={"send": Crew([agent], [Task("Send.")])}, ask_caller=True)
    id = client.kickoff({}, "send")
    sign_in(browser, client)
    choose(browser, id)
    shows(browser, "#pending dl", str(2**53 + 1))
    shows(browser, "#pending dl", 'Dear "Kim",\nsee \\u{202e}fdp.exe')


@pytest.mark.interop
def test_steps_stay_under_their_tasks_and_a_phone_has_a_way_back(serve, browser):
    client = serve()
    agents, tasks = [{"role": "A"}, {"role": "B"}], [{"description": "Vote.", "agent_role": "A"}]
    client.until(client.kickoff({"agents": agents, "tasks": tasks, "crew_process": "consensual"}))
    sign_in(browser, client)
    choose(browser, "Vote.")
    browser.wait("return document.querySelectorAll('#steps .completed').length == 6")
    rows = "[...document.querySelectorAll('#steps li')]"
    assert browser.run(f"return {rows}.map(row => row.matches('.inner'))") == [False, True] * 3
    browser.resize(375, 700)
    browser.click("#back")
    shows(browser, "#runs", "Vote.")
    browser.run("location.hash = 'run=gone'")
    shows(browser, "#missing", "no such session")
    browser.resize(1280, 900)


def paying(pay, *orders):
    """A crew whose model asks for a refund of each order at once."""

    @tool(requires_approval=True)
    def refund(order: str) -> str:
        """Pay money back."""
        pay(order)
        return "Paid."

    calls = [ToolCall("refund", {"order": order}) for order in orders]
    agent = Agent("Support", llm=MockLLM([calls, "Done."], native_tools=True), tools=[refund])
    return {"refund": Crew([agent], [Task("Settle {case}.")])}


CASE = {"inputs": {"case": "Lamps"}}
ROLES = pytest.mark.parametrize("name", ["rex", "ann"])


def opened(browser, serve, crews, name):
    """The page of a paused run: a reviewer's, or that of a tenant who may decide."""
    client = serve(crews=crews, ask_caller=name == "ann")
    session = client.until(client.kickoff(CASE, "refund"), "paused")
    sign_in(browser, client, f"token-of-{name}")
    choose(browser, "Lamps")
    shows(browser, "#pending", "Approve")
    return client, session


def middle_of(browser, selector):
    script = "const box = document.querySelector(arguments[0]).getBoundingClientRect();"
    return browser.run(script + "return {x: box.x + 9, y: box.y + 9}", selector)


def click_at(browser, point, count=1):
    for kind in ("mousePressed", "mouseReleased"):
        browser.devtools(
            "Input.dispatchMouseEvent", type=kind, button="left", clickCount=count, **point
        )


@pytest.mark.interop
def test_a_tenant_sees_that_it_waits_and_a_reviewer_decides(serve, browser):
    paid = []
    client = serve(crews=paying(paid.append, "A7"))
    client.kickoff(CASE, "refund")
    sign_in(browser, client)
    choose(browser, "Lamps")
    shows(browser, "#pending", "The call to refund waits for a reviewer.")
    assert "A7" not in browser.text("body")
    assert browser.run("return document.querySelectorAll('#pending button').length") == 0
    browser.click("#sign-out")
    sign_in(browser, client, "token-of-rex")
    choose(browser, "Lamps")
    shows(browser, "#facts", "Asked by ann")
    shows(browser, "#pending", "order\nA7")
    browser.click(".approve")
    shows(browser, "#decisions", "approved by rex")
    shows(browser, "#status", "completed")
    shows(browser, "#no-runs", "Nothing waits")
    assert (paid, browser.errors()) == (["A7"], [])


@pytest.mark.interop
@ROLES
def test_a_double_click_approves_one_of_two_refunds(name, serve, browser):
    paid = []
    client, session = opened(browser, serve, paying(paid.append, "A7", "B2"), name)
    # The second click comes from the page itself, the moment that the next card is there.
    browser.run("""new MutationObserver((_, observer) => {
        const card = document.querySelector('#pending form');
        if (!card?.innerText.includes('B2')) return;
        card.querySelector('.approve').click();
        observer.disconnect();
    }).observe(document.querySelector('#pending'), {childList: true})""")
    point = middle_of(browser, ".approve")
    click_at(browser, point)
    time.sleep(0.25)
    click_at(browser, point, count=2)
    shows(browser, "#pending form:has(.approve:enabled)", "B2")
    click_at(browser, middle_of(browser, ".approve"), count=3)
    shows(browser, "#pending form:has(.approve:enabled)", "B2")
    assert (len(client.until(session["session_id"], "paused")["pending"]), paid) == (1, ["A7"])
    browser.click(".approve")
    shows(browser, "#status", "completed")
    assert paid == ["A7", "B2"]


@pytest.mark.interop
@ROLES
def test_a_denial_that_comes_too_late_says_who_decided_what(name, serve, browser):
    client, session = opened(browser, serve, paying([].append, "A7"), name)
    # In one script, so that the page hears of nothing in between.
    script = """const request = new XMLHttpRequest();
        request.open('POST', `api/v1/${arguments[0]}`, false);
        request.setRequestHeader('authorization', 'Bearer token-of-sue');
        request.send('{"approve": true}');
        document.querySelector('.deny').click()"""
    browser.run(script, client.sue.place_of(session))
    shows(browser, "#status", "completed")
    shows(browser, "#late", "“Deny” came too late")
    shows(browser, "#late", "already approved by 'sue'")
    shows(browser, "#decisions", "The call to refund was approved by sue")


@pytest.mark.interop
def test_a_cancel_says_that_a_tool_may_have_done_its_work(serve, browser):
    started, go = threading.Event(), threading.Event()
    opened(browser, serve, paying(lambda _: (started.set(), go.wait(90)), "A7"), "ann")
    try:
        browser.click(".approve")
        until(started.is_set)
        browser.click("#cancel")
        assert "not stopped" in browser.command("GET", "/alert/text")
        browser.command("POST", "/alert/accept", {})
        shows(browser, "#outcome", "The tool refund had started, and may have done its work.")
    finally:
        go.set()


LOSE_A_REPLY = """const real = fetch;
    window.fetch = async (path, options) => {
        const reply = await real(path, options);
        if (options.method !== 'POST') return reply;
        window.fetch = real;
        throw new TypeError('Failed to fetch');
    }"""


@pytest.mark.interop
@pytest.mark.parametrize("has_ended", [False, True])
def test_start_pressed_again_after_a_lost_reply_starts_one_run(has_ended, serve, browser):
    llm = Held()
    client = serve(crews={"essay": Crew([Agent("Writer", llm=llm)], [Task("Write on {topic}.")])})

    def press_start(topic):
        browser.click("#new")
        shows(browser, "#inputs", "topic")
        browser.run("document.querySelector('#inputs textarea').value = arguments[0]", topic)
        browser.click("#start button")

    sign_in(browser, client)
    shows(browser, "#no-runs", "No runs")
    browser.run(LOSE_A_REPLY)
    press_start("bees")
    shows(browser, "#start .problem", "Press Start again")
    if has_ended:
        llm.go.set()
        client.until(client.get("sessions").json["sessions"][0]["session_id"])
        browser.command("POST", "/refresh", {})
        shows(browser, "#runs", "bees")
    press_start("bees")
    shows(browser, "#request", "bees")
    assert len(client.get("sessions").json["sessions"]) == 1
    browser.run(LOSE_A_REPLY)
    press_start("ants")
    shows(browser, "#start .problem", "Press Start again")
    press_start("wasps")
    shows(browser, "#start .problem", "did arrive")
    press_start("wasps")
    shows(browser, "#request", "wasps")
    assert [each["title"] for each in client.get("sessions").json["sessions"]] == [
        "wasps",
        "ants",
        "bees",
    ]


@pytest.mark.interop
def test_a_run_that_is_held_up_says_why(serving, serve, browser):
    with serving(crews={"refund": refunds([])}) as client:
        client.until(id := client.kickoff({"inputs": {"order": "A7"}}, "refund"))
    changed = refunds([])
    changed.tasks[0].description = "Repay {order}."
    (client := serve(crews={"refund": changed})).decide(id, approve=True)
    sign_in(browser, client)
    choose(browser, "A7")
    shows(browser, "#outcome", "held up by RunDiverged")
    shows(browser, "#cancel", "Cancel")
