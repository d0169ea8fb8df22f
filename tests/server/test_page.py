import pytest

from crewai_py import Agent, Crew, Task, tool
from crewai_py.testing import MockLLM, ToolCall
from tests.server.support import FLAT, Booking, Client, Held, refunds
from tests.support.browser import chromium

ALSO = []
MARKUP = "<img/src=x/onerror=document.title='run'>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def shows(browser, selector, text):
    script = "const e = document.querySelector(arguments[0]);"
    script += "return e?.checkVisibility() && e.innerText.includes(arguments[1])"
    return browser.wait(script, selector, text)


def sign_in(browser, client, token="token-of-ann"):
    browser.open(client.url)
    shows(browser, "#sign-in", "token")
    browser.errors()  # The first look, with no token, was refused.
    browser.type("#token", token)
    browser.click("#sign-in button")


def choose(browser, text):
    shows(browser, "#runs", text)
    script = "[...document.querySelectorAll('#runs a')].find(a => a.text.includes(arguments[0]))"
    browser.run(f"{script}.click()", text)
    shows(browser, "#title", text)


def test_the_page_needs_no_token_and_nothing_from_elsewhere(serve):
    client = Client(serve().url, None)
    for path in ("/", "/page.js", "/page.css"):
        answer = client.get(path)
        assert "default-src 'none'" in answer.headers["content-security-policy"]
        assert "unsafe" not in answer.headers["content-security-policy"]
        assert answer.status == 200
        assert b"://" not in answer.body


@pytest.mark.interop
def test_a_person_approves_denies_and_answers_and_sees_text_as_text(serve, browser):
    paid = []
    client = serve(crews={"refund": refunds(paid), "book": Booking})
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
    browser.type("#pending textarea", "4")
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
    client = serve(crews={"send": Crew([agent], [Task("Send.")])})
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
