"""The page, as someone uses it who has to find out what became of a run."""

import json
import re
import time

import pytest

from crewai_py import Agent, Crew, Flow, Task
from crewai_py.flow import start
from crewai_py.server import create_app
from tests.server.incidents import Essay, Prices, Shipping, beside, calling, guarded, markets
from tests.server.on_the_page import choose, shows, sign_in
from tests.server.support import REVIEWERS, TOKENS, Client, Held, journal_at, new_place, refunds
from tests.support.browser import ENTER, chromium
from tests.support.model_server import error, model_server

ALSO = []
pytestmark = pytest.mark.interop
CAUSE = "row 17 has no price"
MARKUP = "<img/src=x>"
ORDER = {"inputs": {"order": "A7"}}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def as_reviewer(browser, client, run_id):
    browser.click("#sign-out")
    sign_in(browser, client, "token-of-rex")
    shows(browser, "#find", "Open")
    browser.type("#wanted", run_id + ENTER)


def steps(browser):
    script = "return [...document.querySelectorAll('#steps li:not(.inner)')]"
    return dict(browser.run(f"{script}.map(row => [row.firstChild.innerText, row.classList[0]])"))


def test_a_tenant_has_an_id_by_which_a_reviewer_finds_the_cause_and_the_report(
    serve, browser, caplog
):
    client = serve(crews={"prices": Prices})
    client.kickoff({}, "prices")
    sign_in(browser, client)
    choose(browser, "prices")
    shows(browser, "#outcome", "Failed in check")
    run_id = browser.text("#run-id code")
    assert run_id in browser.text("#outcome")
    assert run_id in caplog.text
    assert not re.search(f"{CAUSE}|Full report", browser.text("body"))
    as_reviewer(browser, client, run_id)
    shows(browser, "#outcome", f"ValueError: {CAUSE}")
    browser.click("#filter label:has([value=Failed])")
    shows(browser, "#runs [aria-current]", "prices")
    browser.click("#report")
    page, report = browser.command("GET", "/window/handles")
    browser.command("POST", "/window", {"handle": report})
    try:
        shows(browser, "section", CAUSE)
        assert browser.run("return getComputedStyle(document.body).margin") == "0px"
        browser.click(".go")
        shows(browser, "article:target", CAUSE)
        assert browser.errors() == []
    finally:
        browser.command("DELETE", "/window")
        browser.command("POST", "/window", {"handle": page})
    browser.click("#sign-out")
    assert CAUSE not in browser.run("return document.body.textContent")


def test_the_developer_sees_the_cause_with_no_token(serve, browser):
    crews = {"prices": Prices, "crash": calling(KeyError(MARKUP))}
    client = serve(crews=crews, tokens=None, reviewers=None, insecure_dev=True)
    browser.open(f"{client.url}/#run={client.kickoff({}, 'prices')}")
    shows(browser, "#outcome", CAUSE)
    shows(browser, "#report", "Full report")
    browser.open(f"{client.url}/#run={client.kickoff({}, 'crash')}")
    shows(browser, "#outcome .paused", f"KeyError: {MARKUP!r}")


def test_each_denial_expiry_and_rejection_has_a_row(serve, browser):
    crews = {"denied": refunds([]), "late": refunds([], decision_timeout=0.1), "guarded": guarded()}
    client = serve(crews=crews)
    client.kickoff(ORDER, "late")
    run_id = client.until(client.kickoff({}, "guarded"))["run_id"]
    id = client.kickoff(ORDER, "denied")
    sign_in(browser, client)
    choose(browser, "denied")
    shows(browser, "#steps .paused.inner", "Approval")
    client.decide(id, approve=False, feedback=MARKUP)
    shows(browser, "#decisions", "The call to refund was denied by rex")
    shows(browser, "#decisions .why", MARKUP)
    shows(browser, "#steps .refused", "denied by rex")
    assert browser.run("return document.images.length") == 0
    choose(browser, "late")
    shows(browser, "#decisions", "The call to refund was denied, since the request expired")
    shows(browser, "#steps .refused", "expired")
    choose(browser, "guarded")
    shows(browser, "#decisions", "The answer to Reply was rejected by has_no_pin")
    shows(browser, "#steps .refused", "has_no_pin")
    assert "It is 4921" not in browser.text("body")
    as_reviewer(browser, client, run_id)
    shows(browser, "#decisions .why", "It quotes a PIN: It is 4921.")
    assert browser.errors() == []


def test_of_parallel_tasks_the_failed_one_is_named_and_what_was_done_shows(serve, browser):
    client = serve(crews={"markets": markets})
    client.kickoff({}, "markets")
    sign_in(browser, client)
    choose(browser, "markets")
    shows(browser, "#outcome", "Failed in Spain")
    assert steps(browser) == {"France": "completed", "Spain": "failed", "Italy": "stopped"}
    shows(browser, "#outcome details", "Honey sells.")
    shows(browser, "#facts", "7 tokens")


def test_an_approval_beside_a_long_task_has_its_card_at_once(serve, browser):
    slow, paid = Held(), []
    client = serve(crews={"both": beside(slow, paid)}, ask_caller=True)
    sign_in(browser, client)
    shows(browser, "#new", "New run")
    start_run(browser, "both", order="A7")
    shows(browser, "#pending", "Support wants to call refund")
    shows(browser, "#status", "waiting for you")
    browser.click(".approve")
    shows(browser, "#steps", "approved by ann; goes on when the running steps end")
    assert (steps(browser), paid) == ({"Refund": "paused", "Audit": "running"}, [])
    slow.go.set()
    shows(browser, "#status", "completed")
    assert paid == [("A7", 250)]


def labelled(browser, name):
    """Marks the label whose text begins with `name`, and gives a selector for it."""
    script = """const found = [...document.querySelectorAll('#inputs label')]
        .find(label => label.innerText.split(/\\s/)[0] == arguments[0]);
        return found && (found.dataset.name = arguments[0])"""
    return f"[data-name={browser.wait(script, name)}]"


def start_run(browser, crew, *clicks, **typed):
    browser.click("#new")
    shows(browser, "#start", "Start")
    browser.click(f"#crew [value={crew}]")
    for name, selector in clicks:
        browser.click(f"{labelled(browser, name)} {selector}")
    for name, text in typed.items():
        browser.type(f"{labelled(browser, name)} :is(input, textarea, select)", text)
    browser.click("#start button")


def test_a_flows_inputs_and_answers_are_given_by_choices_and_checkboxes(serve, browser):
    client = serve(crews={"ship": Shipping})
    sign_in(browser, client)
    shows(browser, "#new", "New run")
    clicks = [("gift", "input"), ("insured", "input"), ("ribbon", "input")]
    start_run(browser, "ship", *clicks, size="large", number="1,5", city="Graz", notes="a\n\nb")
    shows(browser, "#start .problem", "number: write a number")
    browser.run("document.querySelector('[data-name=number] input').value = '09007199254740993'")
    browser.run("document.querySelector('[type=date]').value = '2027-03-04'")
    browser.click("#start button")
    shows(browser, "#pending", "By which carrier?")
    browser.type("#pending select", "courier")
    browser.click(".approve")
    shows(browser, "#outcome", "courier")
    shows(browser, "#decisions", "answer\ncourier")
    (listed,) = client.get("sessions").json["sessions"]
    assert client.get(f"sessions/{listed['session_id']}").json["inputs"] == {
        "size": "large",
        "gift": True,
        "number": 2**53 + 1,
        "to": {"city": "Graz"},
        "day": "2027-03-04",
        "insured": False,
        "extras": ["ribbon"],
        "notes": ["a", "b"],
    }
    assert browser.errors() == []


def test_a_dict_state_takes_the_inputs_that_its_flow_names(serve, browser):
    class Given(Essay):
        initial_state = {"topic": True, "words": 300}  # noqa: RUF012

    class Closed(Flow):
        @start()
        def only(self):
            return "Done."

    client = serve(crews={"essay": Essay, "given": Given, "closed": Closed})
    sign_in(browser, client)
    shows(browser, "#new", "New run")
    start_run(browser, "essay", ("words", "+ select [value=number]"), topic="1984", words="50")
    shows(browser, "#status", "completed")
    assert json.loads(browser.text("#outcome pre")) == ["1984", 50]
    start_run(browser, "given")  # What is left alone keeps the flow's own value.
    shows(browser, "#outcome", "300")
    assert json.loads(browser.text("#outcome pre")) == [True, 300]
    browser.click("#new")
    shows(browser, "#start", "Start")
    browser.click("#crew [value=closed]")
    shows(browser, "#start", "caller_inputs")


def test_yesterdays_run_has_its_time_and_its_whole_inputs_by_name(serve, browser, monkeypatch):
    crew = Crew([Agent("Writer")], [Task("Write on {topic} for {reader}.")])
    client, now, topic = serve(crews={"essay": crew}), time.time, "bees " * 50 + MARKUP
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now() - 25 * 3600)
        client.until(client.kickoff({"inputs": {"topic": topic, "reader": "Kim"}}, "essay"))
    sign_in(browser, client)
    choose(browser, "essay")
    shows(browser, "#request", f"topic\n{topic}\nreader\nKim")
    for place in ("#facts", "#runs time"):
        assert re.search(r"\d{4}.* \d+:\d\d", browser.text(place))
    assert browser.text("#title") == "essay"


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "redis"])
def test_the_page_outlasts_a_restart_and_shows_another_workers_runs(kind, browser, tmp_path):
    """The run is refused by its provider, once a reviewer has let it go on."""
    place, refusal = new_place(kind, tmp_path), error(400, f"{MARKUP} is not allowed on pg7")

    def worker(journal, crew):
        return create_app(journal, TOKENS, {"refund": crew}, reviewers=REVIEWERS)

    with journal_at(place) as one, journal_at(place) as two, model_server([refusal]) as model:
        crew = refunds([])
        crew.tasks.append(Task("Reply.", name="Reply", agent=Agent("Writer", llm=model.llm())))
        crew.tasks[0].agent = crew.agents[0]
        with worker(two, crew).serving() as url:
            other = Client(url)
            with worker(one, crew).serving() as url:
                client = Client(url)
                id = other.kickoff(ORDER, "refund")
                sign_in(browser, client)
                shows(browser, "#runs", "waiting")
            browser.click("#runs a")
            shows(browser, "#missing", "Cannot reach the server. Trying again")
            with worker(one, crew).serving(port=client.address[1]):
                shows(browser, "#pending", "waits for a reviewer")
            shows(browser, "#trouble", "may be out of date")
            other.decide(id, approve=True)
            with worker(one, crew).serving(port=client.address[1]):
                shows(browser, "#outcome", "Failed in Reply")
                shows(browser, "#outcome", "ModelError (bad_request)")
                shows(browser, "#decisions", "approved by rex")
                assert steps(browser) == {"Refund": "completed", "Reply": "failed"}
                assert not re.search("pg7|Trying again", browser.text("#run"))
                as_reviewer(browser, client, browser.text("#run-id code"))
                shows(browser, "#outcome", f"{MARKUP} is not allowed on pg7")
                assert browser.run("return document.images.length") == 0


def test_a_providers_errors_are_told_by_their_kind_and_in_full_to_a_reviewer(serve, browser):
    errors = {
        "auth": error(401, "Wrong key for org-77"),
        "quota": error(429, "No credit for org-77", code="insufficient_quota"),
        "server": error(503, "Overloaded in org-77"),
    }
    with model_server(lambda request: errors[request.json["messages"][-1]["content"]]) as model:
        client = serve(crews={"ask": Agent("Clerk", llm=model.llm())})
        ids = [client.kickoff({"inputs": {"message": kind}}, "ask") for kind in errors]
        sessions = [client.until(id, "failed") for id in ids]
    sign_in(browser, client)
    for kind in errors:
        choose(browser, kind)
        shows(browser, "#outcome", f"ModelError ({kind})")
        assert "org-77" not in browser.text("body")
    as_reviewer(browser, client, sessions[1]["run_id"])
    shows(browser, "#outcome", "No credit for org-77")
