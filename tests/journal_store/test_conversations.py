"""Conversations with a journal."""

import asyncio

import pytest

from crewai_py import (
    Agent,
    ConfigError,
    Conversation,
    Crew,
    ModelError,
    RunBusy,
    RunCancelled,
    RunDiverged,
    RunPaused,
    Task,
)
from crewai_py.testing import MockLLM, ToolCall
from tests.journal_store.helpers import clerk, hang, kill, outcome, short_leased

PNG = b"\x89PNG\r\n\x1a\n" + b"pixels" * 100


def chat(journal, agent=None, id="c", **options):
    return Conversation(agent or clerk(), id=id, journal=journal, **options)


def said(conversation):
    return [message.content for message in conversation.messages]


def scripted(replies, paid):
    return Agent("Clerk", llm=MockLLM(replies, True), tools=clerk(paid.append).tools)


def test_a_conversation_is_found_by_its_id_and_owner(journal):
    chat(journal, owner="ann").send("I am Ann.", images=[PNG])
    chat(journal, owner="bo").send("I am Bo.")
    agent = clerk()
    ann = chat(journal, agent, owner="ann")
    list(ann.send_stream("Who am I?"))
    first, answer, _ = agent.llm.requests[0].messages[1:]
    assert (first.content, len(first.images), answer.content) == ("I am Ann.", 1, "Done: I am Ann.")
    assert (len(said(ann)), said(chat(journal)), said(chat(journal, id="d"))) == (4, [], [])

    assert len(journal.runs(batch=ann.key, owner="ann")) == 2
    journal.delete(ann.key)
    assert (said(ann), journal.runs(owner="ann")) == ([], [])
    assert said(chat(journal, owner="bo")) == ["I am Bo.", "Done: I am Bo."]


def test_a_crews_own_journal_stores_it(journal):
    crew = Crew([clerk()], [Task("{message} {x}")], journal=journal)
    Conversation(crew, id="\udcff\0").send("a", inputs={"x": 1})
    assert said(Conversation(crew, id="\udcff\0")) == ["a", "Done: a 1"]


def test_mistakes_are_named_and_store_nothing(journal):
    with pytest.raises(ConfigError, match="needs a journal="):
        chat(None)
    with pytest.raises(ConfigError, match="give run_id= to send"):
        chat(journal, run_id="r")
    for options in ({"owner": "bo"}, {"journal": None}, {"inputs": 3}, {"inputs": {"a": object()}}):
        with pytest.raises(ConfigError, match=next(iter(options))):
            chat(journal).send("hi", **options)
    assert journal.runs() == []
    with pytest.raises(ConfigError, match="no unfinished turn"):
        chat(journal).resume()


def test_a_message_during_a_pause_is_refused_until_the_decision(journal):
    paid = []
    talk = chat(journal, clerk(paid.append))
    paused = outcome(talk.send, "refund 500")
    with pytest.raises(RunPaused) as again:
        talk.send("Hello?")
    assert (again.value.pending, said(talk)) == (paused.pending, [])

    [waiting] = journal.runs(status="paused")
    journal.decide(waiting.run_id, waiting.pending[0])
    found = chat(journal, clerk(paid.append), id=journal.run(waiting.batch).name)
    assert found.send("Thanks.").raw == "Done: Thanks."
    assert said(talk) == ["refund 500", "Done: refunded 500", "Thanks.", "Done: Thanks."]
    assert paid == [500]


@pytest.mark.parametrize("id", ["c", None])
@pytest.mark.parametrize("go_on", [Conversation.resume, lambda talk: talk.send("refund 500")])
def test_resume_or_the_same_message_finishes_the_paused_turn(journal, id, go_on):
    talk = chat(journal, id=id)
    paused = outcome(talk.send, "refund 500")
    journal.decide(paused.run_id, paused.pending[0])
    assert go_on(talk).run_id == paused.run_id
    assert said(talk) == ["refund 500", "Done: refunded 500"]


def test_cancelling_a_paused_turn_frees_the_conversation(journal):
    talk = chat(journal)
    journal.cancel(outcome(talk.send, "refund 500").run_id)
    assert "dropped. RunCancelled" in talk.send("hi").warnings[0]
    journal.cancel(outcome(talk.send, "refund 500").run_id)
    assert isinstance(outcome(talk.resume), RunCancelled)
    assert isinstance(outcome(talk.send, "refund 500"), RunPaused)
    assert said(talk) == ["hi", "Done: hi"]


def test_a_cancelled_conversation_can_be_read_and_takes_no_message(journal):
    talk = chat(journal)
    talk.send("hi"), outcome(talk.send, "refund 500")
    journal.cancel(talk.key)
    assert isinstance(outcome(talk.send, "hi"), RunCancelled)
    assert (len(said(talk)), journal.runs(status="paused")) == (2, [])


def test_a_paused_turn_outlasts_code_that_cannot_resume_it(journal):
    paused = outcome(chat(journal).send, "refund 500")
    journal.decide(paused.run_id, paused.pending[0])
    assert isinstance(outcome(chat(journal, output_type=int).send, "hi"), RunDiverged)
    assert isinstance(outcome(chat(journal).resume, typo=1), ConfigError)
    assert chat(journal).resume().raw == "Done: refunded 500"


def test_retrying_a_failed_turn_repeats_no_tool_and_another_message_leaves_it(journal):
    paid, refund = [], ToolCall("refund", {"amount": 5})
    script = [refund, ModelError("Down."), "Paid.", ModelError("Down."), "Bye."]
    talk = chat(journal, scripted(script, paid))
    assert (type(outcome(talk.send, "Pay me.")), said(talk)) == (ModelError, [])
    assert (talk.send("Pay me.").raw, paid) == ("Paid.", [5])
    assert isinstance(outcome(talk.send, "Lost"), ModelError)
    talk.send("Bye.")
    assert said(talk) == ["Pay me.", "Paid.", "Bye.", "Bye."]


def test_a_message_that_is_delivered_twice_under_one_run_id_is_one_turn(journal):
    paid = []
    talk = chat(journal, clerk(paid.append))
    answers = [talk.send("refund 5", run_id=id).raw for id in ("m1", "m2", "m1")]
    assert (answers, paid, len(said(talk))) == (["Done: refunded 5"] * 3, [5, 5], 4)
    assert isinstance(outcome(talk.send, "other", run_id="m1"), RunDiverged)
    assert isinstance(outcome(chat(journal, id="d").send, "refund 5", run_id="m1"), RunDiverged)


def test_a_turn_that_the_caller_stops_is_not_finished_behind_their_back(journal):
    async def main():
        started = asyncio.Event()

        async def slow(_):
            started.set()
            await asyncio.sleep(60)

        talk = chat(journal, Agent("A", llm=MockLLM([slow, "two"])))
        turn = asyncio.create_task(talk.send_async("one"))
        await started.wait()
        with pytest.raises(RunBusy):
            await chat(journal).send_async("meanwhile")
        turn.cancel()
        await asyncio.wait([turn])
        await talk.send_async("next")
        assert said(talk) == ["next", "two"]

    asyncio.run(main())


def hang_in_second_turn(journal):
    talk = chat(journal, clerk(hang))
    talk.send("hi"), talk.send("refund 5")


@pytest.mark.slow
def test_another_process_takes_over_a_turn_after_a_crash(journal, spawn):
    child, paid = spawn(hang_in_second_turn, short_leased(journal)), []
    talk = chat(journal, clerk(paid.append))
    child.hear()
    assert (type(outcome(talk.send, "Hello?")), len(said(talk))) == (RunBusy, 2)
    kill(child, journal)
    [doubt] = outcome(talk.send, "Hello?").pending
    journal.decide(doubt.run_id, doubt, result="it went through")
    talk.send("Hello?")
    assert said(talk)[2:] == ["refund 5", "Done: it went through", "Hello?", "Done: Hello?"]
    assert paid == []


def test_a_late_turn_takes_no_more_space_than_an_early_one(journal):
    talk, sizes = chat(journal), []
    for n in range(6):
        turn = talk.send(f"{n:02} " + "word " * 200, images=[PNG])
        sizes.append(len(journal.export(turn.run_id)) + len(journal.export(talk.key)))
    assert sizes[-1] - sizes[-2] < 1.05 * (sizes[1] - sizes[0])
