import asyncio
import json
import sys
import threading
from dataclasses import dataclass

import pytest

from crewai_py import Agent, ConfigError, Crew, Flow, ModelError, Task, tool
from crewai_py.a2a import A2AApp, RemoteAgent
from crewai_py.flow import start
from crewai_py.testing import MockLLM, ToolCall
from tests.a2a.helpers import Order, poets, post, rpc, saying
from tests.durable.helpers import acting, pipeline, refund_call, refund_tool

SOON = {"configuration": {"returnImmediately": True}}


def state(task):
    return task.get("task", task)["status"]["state"].removeprefix("TASK_STATE_")


def said(task):
    return task["status"]["message"]["parts"][0]["text"]


def answer(task):
    return task.get("task", task)["artifacts"][0]["parts"][0]


@pytest.fixture(scope="module")
def url():
    with A2AApp(poets()).serving() as url:
        yield url


@pytest.mark.parametrize("part", ["bees", '{"topic": "bees"}', {"data": {"topic": "bees"}}])
def test_text_or_data_fills_a_crews_inputs(part, url):
    task = rpc(url, "SendMessage", saying(part))["task"]
    assert (state(task), answer(task)) == ("COMPLETED", {"text": "Ode: Write on bees"})
    assert rpc(url, "GetTask", {"id": task["id"]}) == task


@pytest.mark.parametrize(
    ("method", "params", "code"),
    [
        ("Nonsense", {}, -32601),
        ("tasks/nonsense", {}, -32601),
        ("SendMessage", {}, -32602),
        ("SendMessage", saying({"text": 7}), -32602),
        ("SendMessage", saying({"data": {"topic": "a", "admin": True}}), -32602),
        ("SendMessage", saying({"url": "file:///etc/passwd"}), -32005),
        ("SendStreamingMessage", saying("a", taskId="none"), -32001),
        ("GetTask", {"id": "\ud800"}, -32001),
        ("ListTasks", {"pageToken": "none", "contextId": "c"}, -32602),
        ("ListTasks", {"includeArtifacts": True}, -32602),
        ("CreateTaskPushNotificationConfig", {}, -32003),
        ("GetExtendedAgentCard", {}, -32007),
        ("message/send", saying("a"), -32009),
    ],
)
def test_a_wrong_request_gets_the_protocols_own_error(method, params, code, url):
    assert rpc(url, method, params) == code


@pytest.mark.parametrize("message", [None, [], {"parts": 1}, {"parts": [{}]}, {"role": 5}])
def test_a_malformed_message_of_0_3_is_no_server_error(message, url):
    assert rpc(url, "message/send", {"message": message}, version="") == -32602


def test_what_is_not_a_json_request_is_refused(url):
    assert json.loads(post(url, b"{")[1])["error"]["code"] == -32700
    assert post(url, b"{}", **{"content-type": "text/plain"})[0] == 415


def test_a_failed_task_names_only_the_kind_of_error_and_is_over(url):
    task = rpc(url, "SendMessage", saying("a secret"))["task"]
    assert (state(task), said(task)) == ("FAILED", "The run failed with ModelError.")
    assert rpc(url, "SendMessage", saying("Again.", taskId=task["id"])) == -32004
    assert rpc(url, "CancelTask", {"id": task["id"]}) == -32002


def test_a_stream_has_the_task_then_its_answer_then_its_end(url):
    first, *_, artifact, last = rpc(url, "SendStreamingMessage", saying("ants"))
    assert (state(first), state(last["statusUpdate"])) == ("WORKING", "COMPLETED")
    assert artifact["artifactUpdate"]["artifact"]["parts"] == [{"text": "Ode: Write on ants"}]


def test_a_message_that_is_sent_twice_starts_one_run():
    crew, message = poets(), saying("bees")
    with A2AApp(crew).serving() as url:
        assert rpc(url, "SendMessage", message) == rpc(url, "SendMessage", message)
    assert len(crew.agents[0].llm.requests) == 1


def test_cancelling_stops_the_model_and_frees_its_place():
    crew = poets()
    with A2AApp(crew, max_calls=1).serving() as url:
        task = rpc(url, "SendMessage", saying("forever") | SOON)["task"]
        assert crew.hung.wait(10)
        assert rpc(url, "SendMessage", saying("bees")) == -32603
        assert state(rpc(url, "CancelTask", {"id": task["id"]})) == "CANCELED"
        assert crew.freed.wait(10)
        assert state(rpc(url, "GetTask", {"id": task["id"]})) == "CANCELED"


def test_callers_see_only_their_own_tasks(journal):
    with A2AApp(Order, tokens={"a": "ann", "b": "bob"}, journal=journal).serving() as url:
        assert post(url, b"{}")[0] == 401
        ids = [rpc(url, "SendMessage", saying("lamps"), "a")["task"]["id"] for _ in range(3)]
        for method in ("GetTask", "CancelTask", "SubscribeToTask"):
            assert rpc(url, method, {"id": ids[0]}, "b") == -32001
        assert rpc(url, "SendMessage", saying("5", taskId=ids[0]), "b") == -32001
        assert rpc(url, "ListTasks", {}, "b")["totalSize"] == 0
        page = rpc(url, "ListTasks", {"pageSize": 2}, "a")
        rest = rpc(url, "ListTasks", {"pageToken": page["nextPageToken"]}, "a")
    assert [task["id"] for task in page["tasks"] + rest["tasks"]] == ids[::-1]
    assert (page["totalSize"], rest["nextPageToken"]) == (3, "")


def test_a_question_is_input_required_and_the_reply_resumes_it_after_a_restart(journal):
    with A2AApp(Order, journal=journal).serving() as url:
        task = rpc(url, "SendMessage", saying("lamps", contextId="my chat/1"))["task"]
    assert (state(task), said(task), task["contextId"]) == (
        "INPUT_REQUIRED",
        "How many?",
        "my chat/1",
    )
    with A2AApp(Order, journal=journal).serving() as url:
        assert rpc(url, "SendMessage", saying("a few", taskId=task["id"])) == -32602
        done = rpc(url, "SendMessage", saying("5", taskId=task["id"]))
    assert answer(done) == {"data": {"of": "lamps", "total": 60}}


def delegating(inner, journal):
    class Outer(Flow):
        @start()
        def hand_over(self):
            result = inner.kickoff({"message": "lamps"}, run_id="inner", journal=journal)
            return [str(result), self.ask("Anything else?")]

    return Outer


@pytest.mark.parametrize("shared", [True, False])
def test_a_question_in_a_nested_run_of_its_own_is_the_tasks_question(shared, journal):
    app = A2AApp(delegating(Order(), journal), journal=journal if shared else None)
    with app.serving() as url:
        task = rpc(url, "SendMessage", saying("Go."))["task"]
        assert (state(task), said(task)) == ("INPUT_REQUIRED", "How many?")
        assert state(rpc(url, "GetTask", {"id": task["id"]})) == "INPUT_REQUIRED"
        listed = rpc(url, "ListTasks", {"contextId": task["contextId"]})["tasks"]
        assert list(map(state, listed)) == ["INPUT_REQUIRED"]
        reply = saying("5", taskId=task["id"])
        for _ in "12":  # Delivered again, it does not answer the next question.
            assert said(rpc(url, "SendMessage", reply)["task"]) == "Anything else?"
        assert "60" in answer(rpc(url, "SendMessage", saying("No.", taskId=task["id"])))["text"]


def test_after_a_restart_a_nested_request_is_found_and_shown_before_it_is_answered(journal):
    crew, paid = refunds(250)
    options = {"journal": journal, "ask_caller": True}
    with A2AApp(delegating(crew, journal), **options).serving() as url:
        task = rpc(url, "SendMessage", saying("Go."))["task"]
    with A2AApp(delegating(crew, journal), **options).serving() as url:
        again = rpc(url, "SendMessage", saying("yes", taskId=task["id"]))["task"]
        assert (state(again), said(again), paid) == ("INPUT_REQUIRED", said(task), [])
        journal.decide("inner", *journal.run("inner").pending)
        last = rpc(url, "SubscribeToTask", {"id": task["id"]})[-1]["statusUpdate"]
    assert (said(last), paid) == ("Anything else?", [250])


def test_a_run_that_a_shutdown_cut_short_goes_on_when_it_is_asked_for(journal):
    crew = poets(journal=journal)
    with A2AApp(crew).serving() as url:
        task = rpc(url, "SendMessage", saying("forever") | SOON)["task"]
        assert crew.hung.wait(10)
    crew.agents[0].llm = MockLLM(["At last."])
    with A2AApp(crew).serving() as url:
        assert (
            state(rpc(url, "SubscribeToTask", {"id": task["id"]})[-1]["statusUpdate"])
            == "COMPLETED"
        )


def refunds(*amounts):
    refund, paid = refund_tool(requires_approval=True)
    return pipeline(acting(*map(refund_call, amounts)), "Pay.", tools=[refund], name="Shop"), paid


def test_a_caller_cannot_approve_its_own_refund(journal):
    crew, paid = refunds(250)
    with A2AApp(crew, journal=journal).serving() as url:
        task = rpc(url, "SendMessage", saying("Go."))["task"]
        task = rpc(url, "SendMessage", saying("yes", taskId=task["id"]))["task"]
        assert (state(task), "250" in said(task), paid) == ("INPUT_REQUIRED", False, [])
        journal.decide(task["id"], *journal.run(task["id"]).pending)
        assert state(rpc(url, "SendMessage", saying("Now?", taskId=task["id"]))) == "COMPLETED"
    assert paid == [250]


def test_with_ask_caller_one_reply_approves_one_call_however_often_it_arrives():
    crew, paid = refunds(1, 2)
    with A2AApp(crew, ask_caller=True).serving() as url:
        task = rpc(url, "SendMessage", saying("Go."))["task"]
        yes = saying("Yes.", taskId=task["id"])
        for _ in range(2):
            assert '{"amount": 2}' in said(rpc(url, "SendMessage", yes)["task"])
        assert state(rpc(url, "SendMessage", saying("no", taskId=task["id"]))) == "COMPLETED"
    assert paid == [1]


def test_the_card_describes_what_is_served():
    with A2AApp(Agent("Guide", "Show the way"), tokens={"t": "ann"}).serving() as url:
        card = RemoteAgent(url).card()
    assert (card["name"], card["url"]) == ("guide", f"{url}/")
    assert "Show the way" in card["description"]
    assert card["securitySchemes"]["bearer"]["scheme"] == "bearer"


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (len, "an agent, a crew or a flow"),
        (pipeline(None, "Go."), "name="),
        (refunds()[0], "nobody"),
    ],
)
def test_what_cannot_be_served_is_refused_at_the_start(target, message):
    with pytest.raises(ConfigError, match=message):
        A2AApp(target)


@dataclass
class Brief:
    topic: str | None = None
    lines: int = 4


class Briefed(Flow[Brief]):
    caller_inputs = ("topic",)

    @start()
    def begin(self):
        return self.state.topic


class Bare(Flow):
    @start()
    def begin(self):
        return self.state


class Keyed(Bare):
    caller_inputs = ("a", "b")


ECHO = Agent("Echo", llm=MockLLM(lambda request: request.messages[-1].content))


@pytest.mark.parametrize(
    ("target", "parts", "expected"),
    [
        (ECHO, ["Add:", {"data": [1, 2]}], {"text": "Add:\n[1, 2]"}),
        (ECHO, ["Check:", {"data": {"order": 5}}], {"text": 'Check:\n{"order": 5}'}),
        (Briefed, ["bees"], {"text": "bees"}),
        (Bare, ['{"a": 1}', "Go."], {"data": {"message": '{"a": 1}\nGo.'}}),
        (Keyed, ['{"a": 1}', "Go."], {"data": {"a": 1, "b": "Go."}}),
    ],
)
def test_every_part_reaches_a_target_that_has_a_place_for_it(target, parts, expected):
    with A2AApp(target).serving() as url:
        assert answer(rpc(url, "SendMessage", saying(*parts))) == expected


def test_a_field_that_is_null_or_unspecified_is_unset(url):
    message = saying({"text": None, "data": {"topic": "bees"}}, taskId=None, contextId=None)
    task = rpc(url, "SendMessage", message | {"configuration": None})["task"]
    assert answer(task) == {"text": "Ode: Write on bees"}
    wanted = {"contextId": task["contextId"], "status": "TASK_STATE_UNSPECIFIED"}
    assert rpc(url, "ListTasks", wanted)["totalSize"] == 1


class Survey(Flow):
    @start()
    def begin(self):
        return {"sure": self.ask("Sure?", bool), "why": self.ask("Why?")}


def test_a_reply_is_a_repeat_only_with_the_same_id_and_words_even_once_the_task_has_ended():
    with A2AApp(Survey, ask_caller=True).serving() as url:
        id = rpc(url, "SendMessage", saying("Go."))["task"]["id"]
        for words in ("true", "true", "Taste.", "Taste."):
            task = rpc(url, "SendMessage", saying(words, taskId=id, messageId="1"))
    assert answer(task) == {"data": {"sure": True, "why": "Taste."}}


def test_a_flows_yes_or_no_is_an_approval_that_the_caller_cannot_give(journal):
    with A2AApp(Survey, journal=journal).serving() as url:
        id = rpc(url, "SendMessage", saying("Go."))["task"]["id"]
        task = rpc(url, "SendMessage", saying("true", taskId=id))["task"]
        [request] = journal.run(id).pending
        assert (request.text, "Sure?" in said(task)) == ("Sure?", False)
        journal.decide(id, request, approve=False)
        assert "Why?" in said(rpc(url, "SendMessage", saying("Well?", taskId=id))["task"])
        task = rpc(url, "SendMessage", saying("Taste.", taskId=id))
    assert answer(task) == {"data": {"sure": False, "why": "Taste."}}


def test_a_run_that_exits_has_failed_and_is_not_run_again_by_each_look():
    runs = []

    class Quitter(Flow):
        @start()
        async def begin(self):
            runs.append(1)
            sys.exit(1)

    with A2AApp(Quitter).serving() as url:
        id = rpc(url, "SendMessage", saying("Go."))["task"]["id"]
        task = rpc(url, "GetTask", {"id": id})
    assert (state(task), said(task), runs) == ("FAILED", "The run failed with RuntimeError.", [1])


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["ConfigError", "RunDiverged", "ModelError (auth)"])
def test_a_task_outlasts_a_bad_deploy_and_can_be_cancelled(cause, journal, monkeypatch):
    monkeypatch.setattr("crewai_py.serving.runs.FIRST_DELAY", 600)
    (crew, paid), (bad, _), events = refunds(1), refunds(1), []
    if cause == "ModelError (auth)":
        bad.agents[0].llm = MockLLM(lambda _: ModelError("No.", reason="auth"), native_tools=True)
    else:
        bad.tasks[0].description = "{new}" if cause == "ConfigError" else "Something else."
    options = {"journal": journal, "ask_caller": True, "on_event": events.append}
    with A2AApp(crew, **options).serving() as url:
        ids = [rpc(url, "SendMessage", saying(text))["task"]["id"] for text in ("Go.", "Too.")]
    with A2AApp(bad, **options).serving() as url:
        for id in ids:
            task = rpc(url, "SendMessage", saying("no", taskId=id))["task"]
            assert (state(task), f"held up by {cause}" in said(task)) == ("WORKING", True)
        events.clear()
        assert (rpc(url, "GetTask", {"id": id})["status"], events) == (task["status"], [])
        assert state(rpc(url, "CancelTask", {"id": id})) == "CANCELED"
    with A2AApp(crew, **options).serving() as url:
        assert state(rpc(url, "SendMessage", saying("no", taskId=ids[0]))) == "COMPLETED"
    assert paid == []


@pytest.mark.slow
def test_a_reply_to_a_busy_agent_waits_for_room():
    class Slow(Flow):
        @start()
        async def begin(self):
            if self.state["message"] == "forever":
                await asyncio.Event().wait()
            return await self.ask_async("Why?")

    with A2AApp(Slow, max_calls=1).serving() as url:
        id = rpc(url, "SendMessage", saying("Go."))["task"]["id"]
        hog = rpc(url, "SendMessage", saying("forever") | SOON)["task"]["id"]
        reply = saying("Taste.", taskId=id)
        assert state(rpc(url, "SendMessage", reply | SOON)) == "WORKING"
        assert state(rpc(url, "GetTask", {"id": id})) == "WORKING"
        (later := threading.Timer(0.1, rpc, (url, "CancelTask", {"id": hog}))).start()
        assert answer(rpc(url, "SendMessage", reply)) == {"text": "Taste."}
        later.join()


def test_a_cancel_says_that_a_tool_may_have_done_its_work():
    started = threading.Event()

    async def charge() -> str:
        """Charge the card."""
        started.set()
        await asyncio.Event().wait()

    clerk = Agent("Clerk", llm=acting(ToolCall("charge", {})), tools=[charge])
    with A2AApp(clerk).serving() as url:
        id = rpc(url, "SendMessage", saying("Go.") | SOON)["task"]["id"]
        assert started.wait(60)
        assert "charge had started, and may have" in said(rpc(url, "CancelTask", {"id": id}))


def test_a_message_whose_task_was_cancelled_can_be_sent_again(url):
    message = saying("forever") | SOON
    first = rpc(url, "SendMessage", message)["task"]
    rpc(url, "CancelTask", {"id": first["id"]})
    second, third = (rpc(url, "SendMessage", message)["task"] for _ in range(2))
    assert (state(second), first["id"] != second["id"] == third["id"]) == ("WORKING", True)
    rpc(url, "CancelTask", {"id": second["id"]})


def test_with_no_journal_and_no_reviewer_a_task_waits_for_nobody():
    @tool(timeout=0.01)
    async def hang() -> str:
        """Never ends."""
        await asyncio.Event().wait()

    crew, paid = refunds(1)

    class Refunding(Flow):
        @start()
        async def begin(self):
            await crew.kickoff_async()

    doubting = Agent("Clerk", llm=acting(ToolCall("hang", {})), tools=[hang])
    with A2AApp(doubting).serving() as one, A2AApp(Refunding).serving() as other:
        assert "unknown" in answer(rpc(one, "SendMessage", saying("Go.")))["text"]
        assert (state(rpc(other, "SendMessage", saying("Go."))), paid) == ("FAILED", [])


def test_an_answer_that_is_not_whole_says_so(journal):
    def served(*tasks):
        llm = MockLLM(["x" * 3000, RuntimeError()])
        return A2AApp(pipeline(llm, *tasks, name="c", fail_fast=False), journal=journal).serving()

    with served("One.", "Two.") as url:
        assert (
            RemoteAgent(url).kickoff("Go.").raw.endswith("x\n\nThese parts of the run failed: t2.")
        )
    with served("Other.") as url:
        task = rpc(url, "GetTask", {"id": journal.runs()[0].run_id})
    assert "x\n\n[Cut short" in answer(task)["text"]


def test_a_yes_approves_no_call_that_the_caller_has_not_seen(journal):
    refund, paid = refund_tool(requires_approval=True)
    agents = [Agent(f"A{n}", llm=acting(refund_call(n)), tools=[refund]) for n in (5, 9000)]
    tasks = [Task("Pay.", name=each.role, agent=each, async_execution=True) for each in agents]
    crew = Crew(agents, tasks, name="Shop")
    with A2AApp(crew, journal=journal, ask_caller=True).serving() as url:
        id = rpc(url, "SendMessage", saying("Go."))["task"]["id"]
        journal.decide(id, journal.run(id).pending[0], approve=False)
        task = rpc(url, "SendMessage", saying("yes", taskId=id))["task"]
        assert ("9000" in said(task), paid) == (True, [])
        assert state(rpc(url, "SendMessage", saying("yes", taskId=id))) == "COMPLETED"
    assert paid == [9000]
