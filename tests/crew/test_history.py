"""A long history: what is moved out, what is summarised, and what can be read back."""

import itertools
import random
import re

import pytest

from crewai_py import (
    Agent,
    ConfigError,
    Conversation,
    Crew,
    HistoryPolicy,
    Hooks,
    Limits,
    ModelError,
    RunNotFound,
    Task,
    ToolResult,
    Usage,
    tool,
)
from crewai_py.journal import SQLiteJournal
from crewai_py.llm import Reply
from crewai_py.testing import MockLLM, ToolCall, record, replay
from tests.benchmarks.history import bill
from tests.support.crews import both_modes, last_told

PNG = b"\x89PNG\r\n\x1a\n" + b"pixels"


def page(number, words=600):
    return f"{'abc ' * (words // 2)}KEY-{number}-HERE {'xyz ' * (words // 2)}"


def read(number: int, words: int = 600) -> str:
    """Read a page."""
    return page(number, words)


def reading(count, words=600):
    return [ToolCall("read", {"number": number, "words": words}) for number in range(count)]


def reader(llm, tools=(read,), **keywords):
    return Agent("Reader", llm=llm, tools=tools, max_iter=1000, **keywords)


def turns(llm):
    return [request for request in llm.requests if request.purpose == "task"]


def summaries(llm):
    return [request for request in llm.requests if request.purpose == "compaction"]


def read_back(which=0, **arguments):
    """A reply that follows one of the references in the prompt."""

    def reply(request):
        id = re.findall(r'id="(\w{10})"', request.text)[which]
        return ToolCall("read_from_history", {"id": id, **arguments})

    return reply


@pytest.mark.slow
def test_the_benchmark_meets_its_targets():
    result = bill()
    assert (result.seen_whole, result.readable, result.summaries) == (200, 200, 0)
    assert result.reused >= 0.85
    assert result.times_once <= 1.7


@both_modes
def test_old_results_are_moved_out_and_can_be_read_back(native):
    llm = MockLLM([*reading(20), read_back(), "Done."], native, context_window=6000)
    result = reader(llm).kickoff("Read.")
    assert all(page(n).strip() in turns(llm)[n + 1].text for n in range(20))
    assert "KEY-0-HERE" not in turns(llm)[20].text
    assert page(0).strip() in last_told(llm)
    assert (result.warnings, summaries(llm)) == ([], [])
    assert [m.content for m in result.messages if m.answers][:20] == [*map(page, range(20))]


def test_the_tool_is_offered_only_once_something_has_gone():
    llm = MockLLM([*reading(12), "Done."], True, context_window=6000)
    reader(llm).kickoff("Read.")
    for request in llm.requests:
        is_offered = "read_from_history" in [each.name for each in request.tools]
        assert is_offered == ("moved out" in request.text)
    assert "moved out" in llm.requests[-1].text


def test_all_the_results_of_one_turn_arrive_whole():
    several = [ToolCall("read", {"number": n, "words": 900}) for n in (50, 51, 52, 53)]
    llm = MockLLM([*reading(5), several, "Done."], True, context_window=5000)
    reader(llm).kickoff("Read.")
    assert all(page(n, 900) in llm.requests[-1].text for n in (50, 51, 52, 53))


@pytest.mark.parametrize(
    ("window", "most"), [(2000, 100_000), (None, 900)], ids=["window", "max_tool_output"]
)
def test_a_result_that_is_too_large_is_read_to_its_end_in_pages(window, most):
    whole, pages = "".join(f"line {n}\n" for n in range(3000)), []

    def model(request):
        last = request.messages[-1]
        if not last.answers:
            return ToolCall("dump")
        if last.answers.name == "dump":
            return read_back()(request)
        text, _, footer = last.content.partition("\n[Characters ")
        pages.append(text)
        more = re.search(r'id="(\w+)", start=(\d+)', footer)
        arguments = more and {"id": more[1], "start": int(more[2])}
        return ToolCall("read_from_history", arguments) if more else "Done."

    llm = MockLLM(model, True, context_window=window)
    reader(llm, [tool(lambda: whole, name="dump")], max_tool_output=most).kickoff("Read.")
    assert "".join(pages) == whole


def test_the_history_is_searched_by_phrase_and_by_words():
    def search(query):
        return ToolCall("read_from_history", {"query": query})

    script = [search("key-3-here"), search("HERE key-4"), search("[absent"), search("")]
    unknown = ToolCall("read_from_history", {"id": "nope"})
    llm = MockLLM([*reading(30), *script, unknown, "Done."], True, context_window=20_000)
    phrase, words, none, all_results, wrong = reader(llm).kickoff("Read.").tool_traces[30:]
    assert re.fullmatch(r'id="\w+", start=\d+, from read .*3.*KEY-3-HERE.*', phrase.output)
    assert '"number": 4' in words.output
    assert none.output == "Nothing in the history matches."
    assert all_results.output.endswith("Ask again with start=20.]")
    assert wrong.failed


def test_a_moved_image_comes_back_with_its_result():
    shot = tool(lambda: ToolResult("A screen.", images=[PNG]), name="shot")
    script = [ToolCall("shot"), *reading(9), read_back(), "Done."]
    llm = MockLLM(script, True, context_window=5000)
    reader(llm, [read, shot]).kickoff("Read.")
    shown = [any(message.images for message in request.messages) for request in llm.requests]
    assert (shown[1], shown[-2], shown[-1]) == (True, False, True)


def test_a_summary_comes_only_when_moving_is_not_enough_and_what_it_hides_is_found():
    notes = [ToolCall("note", {"text": f"NOTE-{n} " + "abc " * 300}) for n in range(14)]
    script = {"Reader": [*notes, ToolCall("read_from_history", {"query": "Noted 0"}), "Done."]}
    llm = MockLLM(script | {"compaction": ["FIRST", "SECOND", "THIRD"]}, True, context_window=3000)
    note = tool(lambda text: f"Noted {text[5:7]}.", name="note")
    result = reader(llm, [note]).kickoff("Take notes.")
    first, second, *_ = summaries(llm)
    assert "NOTE-0" in first.text
    assert "FIRST" in second.text
    assert "NOTE-0" not in second.text
    assert re.search(r"Take notes\..*left out.*(SECOND|THIRD)", turns(llm)[-1].text, re.DOTALL)
    assert "Noted 0" in result.tool_traces[-1].output
    assert (result.warnings, result.token_usage.successful_requests) == ([], len(llm.requests))


@pytest.mark.parametrize(
    "script", [["word " * 200] * 20, lambda _: "word " * 200], ids=["list", "f"]
)
def test_a_mock_that_knows_nothing_of_summaries_keeps_working(script):
    llm = MockLLM(script, context_window=2000)
    chat = Conversation(Agent("A", llm=llm))
    assert {chat.send(f"<{n}>").raw for n in range(20)} == {("word " * 200).strip()}
    assert 2 <= len(summaries(llm)) <= 5
    assert not any(request.tools or "Action" in request.text for request in llm.requests)


def test_a_history_of_many_windows_is_summarised_in_parts():
    roles = itertools.cycle(["user", "assistant"])
    given = [{"role": next(roles), "content": f"<{n}> " + "abc " * 200} for n in range(41)]
    llm = MockLLM(["Done."], context_window=3000)
    Agent("A", llm=llm).kickoff(given)
    told = "".join(request.text for request in llm.requests)
    assert all(f"<{n}>" in told for n in range(41))
    assert max(len(request.text) for request in llm.requests) < 12_000


def test_a_refused_summary_leaves_a_count_of_the_calls_and_a_warning():
    notes = [ToolCall("note", {"text": f"{n} " + "abc " * 300}) for n in range(8)]
    refusal = Reply("No.", finish_reason="refusal")
    llm = MockLLM({"Reader": [*notes, "Done."], "compaction": [refusal]}, True, context_window=3000)
    result = reader(llm, [tool(lambda text: "Noted.", name="note")]).kickoff("Take notes.")
    after = llm.requests[llm.requests.index(summaries(llm)[0]) + 1]
    assert re.search(r"left out.*You already called: note \(\dx\)", after.text, re.DOTALL)
    assert "could not be summarised" in result.warnings[0]


def test_hooks_and_limits_hold_for_a_summary():
    seen = []
    agent = Agent(
        "A",
        llm=MockLLM(lambda _: "word " * 200, context_window=2000, model="m"),
        hooks=Hooks(before_model=lambda request: seen.append(request.purpose)),
    )
    chat = Conversation(agent, limits=Limits(prices={"m": (1, 1)}))
    calls = [chat.send("Go on.").token_usage.successful_requests for _ in range(10)]
    assert calls.count(2) == seen.count("compaction") > 0
    assert chat.token_usage.successful_requests == len(seen)


@pytest.mark.parametrize("text", ["汉字" * 300, "a(b[1]);" * 75], ids=["chinese", "code"])
def test_the_estimate_follows_what_the_server_counts(text):
    def model(request):
        tokens = len(request.text)  # One a character.
        assert tokens <= 8000
        if len(llm.requests) > 40:
            return "Done."
        return Reply("", [ToolCall("read", {"number": len(llm.requests)})], usage=Usage(tokens, 5))

    llm = MockLLM(model, True, context_window=8000)
    reader(llm, [tool(lambda number: f"{number}{text}", name="read")]).kickoff("Read.")
    assert max(len(request.text) for request in llm.requests) > 4500


@pytest.mark.slow
def test_a_conversation_carries_the_servers_count_into_its_next_turn(journal):
    def model(request):
        assert len(request.text) <= 6000
        return Reply("x=1;" * 100, usage=Usage(len(request.text), 5))

    agent = Agent("A", llm=MockLLM(model, context_window=6000))
    for _ in range(30):
        Conversation(agent, id="c", journal=journal).send("y=2;" * 50)
    assert summaries(agent.llm)


def test_an_unknown_window_is_learned_from_one_refusal():
    script, refusals = iter([*reading(60), "Done."]), []

    def model(request):
        if len(request.text) > 40_000:
            refusals.append(request)
            raise ModelError("Too long.", reason="overflow")
        return next(script)

    llm = MockLLM(model, True)
    result = reader(llm).kickoff("Read.")
    accepted = [request.text for request in turns(llm) if request not in refusals]
    assert all(page(n) in accepted[n + 1] for n in range(60))
    assert (len(refusals), result.warnings) == (1, [])


def test_context_that_is_cut_can_be_read_by_an_agent_with_tools():
    long = "abc " * 3000 + "NEEDLE " + "xyz " * 3000
    search = ToolCall("read_from_history", {"query": "needle"})
    llm = MockLLM([long, search, "Done."], True, context_window=3000)
    result = Crew([reader(llm)], [Task("Write."), Task("Check.")]).kickoff()
    assert "NEEDLE" not in llm.requests[1].text
    assert "NEEDLE" in last_told(llm)
    assert "cut to fit" in result.warnings[0]


def test_a_policy_sets_the_size_keeps_results_and_writes_the_summary():
    async def summarize(messages, context):
        return f"{context.deps}: {len(messages)} messages"

    policy = HistoryPolicy(
        max_tokens=2500, keep=lambda result: "KEY-1-" in result.content, summarize=summarize
    )
    llm = MockLLM([*reading(40), "Done."], True)
    reader(llm, history=policy).kickoff("Read.", deps="Mine")
    assert re.search(r"Mine: \d+ messages", llm.requests[-1].text)
    assert page(1) in llm.requests[-1].text
    assert max(len(request.text.split()) for request in llm.requests) < 2700
    assert summaries(llm) == []


def test_a_skill_that_was_loaded_stays_when_other_results_go(tmp_path):
    text = f"---\nname: tea\ndescription: Make tea.\n---\n{page('TEA')}"
    (tmp_path / "SKILL.md").write_text(text)
    script = [ToolCall("load_skill", {"skill": "tea"}), *reading(30), "Done."]
    llm = MockLLM(script, True, context_window=8000)
    reader(llm, skills=[tmp_path]).kickoff("Read.")
    assert ("KEY-TEA" in llm.requests[-1].text, "KEY-0-" in llm.requests[-1].text) == (True, False)


def test_a_policy_names_the_model_for_summaries_or_does_without():
    small = MockLLM(lambda _: "By the small one.")
    for policy, note in [(HistoryPolicy(llm=small), True), (HistoryPolicy(summarize=False), False)]:
        llm = MockLLM(lambda _: "word " * 200, context_window=2000)
        chat = Conversation(Agent("A", llm=llm, history=policy))
        warnings = [each for _ in range(10) for each in chat.send("Go on.").warnings]
        assert "left out" in llm.requests[-1].text
        assert ("By the small one." in llm.requests[-1].text, not warnings) == (note, note)
        assert summaries(llm) == []


@pytest.mark.parametrize(
    "keywords", [{"max_tokens": 0}, {"keep": "read"}, {"summarize": "no"}, {"keep_token": 1}]
)
def test_a_wrong_policy_is_refused(keywords):
    with pytest.raises(ConfigError, match=next(iter(keywords))):
        HistoryPolicy(**keywords)


# Resuming


def note_taker(window, fail_at=None, turn_count=30):
    """Its reply depends on the request alone. Both its calls and its results are long."""

    def model(request):
        last = request.messages[-1].answers
        number = last.arguments["number"] + 1 if last else 0
        if number == fail_at:
            raise ModelError("Down.")
        call = ToolCall("note", {"number": number, "text": "abc " * 100})
        return call if number < turn_count else "Done."

    note = tool(lambda number, text: page(number), name="note")
    return reader(MockLLM(model, True, context_window=window), [note])


@pytest.mark.slow
@pytest.mark.parametrize("fail_at", [7, 12, 13, 21, 29])
def test_a_resume_sees_the_same_prompts_and_pays_for_no_second_summary(fail_at, journal):
    unbroken, first, second = note_taker(4000), note_taker(4000, fail_at), note_taker(4000)
    expected = unbroken.kickoff("Go.")
    with pytest.raises(ModelError):
        first.kickoff("Go.", run_id="r", journal=journal)
    result = second.kickoff("Go.", run_id="r", journal=journal)
    assert first.llm.requests[:-1] + second.llm.requests == unbroken.llm.requests
    assert len(summaries(unbroken.llm)) > 1
    assert (result.token_usage, result.messages) == (expected.token_usage, expected.messages)
    again = note_taker(4000).kickoff("Go.", run_id="r", journal=journal)
    assert (again.replayed, again.messages) == (True, expected.messages)


def test_a_resume_with_another_window_makes_no_summary_of_the_recorded_turns(journal):
    with pytest.raises(ModelError):
        note_taker(None, fail_at=12).kickoff("Go.", run_id="r", journal=journal)
    smaller = note_taker(4000, turn_count=12)
    assert smaller.kickoff("Go.", run_id="r", journal=journal).raw == "Done."
    assert [request.purpose for request in smaller.llm.requests] == ["compaction", "task"]


def test_a_recording_with_summaries_replays_with_no_model(tmp_path):
    expected = record(Crew([note_taker(4000)], [Task("Go.")]), tmp_path / "run.jsonl")
    agent = note_taker(None, fail_at=0)
    result = replay(Crew([agent], [Task("Go.")]), tmp_path / "run.jsonl")
    assert (result.token_usage, agent.llm.requests) == (expected.token_usage, [])


@pytest.mark.slow
def test_a_stored_conversation_goes_on_from_its_checkpoint_and_loses_nothing(tmp_path):
    def model(request):
        last = request.messages[-1]
        if last.answers:
            return f"Got {last.content[:400]}"
        if last.content.endswith("Find it."):
            return ToolCall("read_from_history", {"query": "KEY-0-HERE"})
        return ToolCall("read", {"number": int(last.content.split()[-1])})

    def talk(send):
        llm = MockLLM(model, True, context_window=4000)
        results = [send(reader(llm), f"Read {n}") for n in range(40)]
        return llm, results, send(reader(llm), "Find it.")

    def stored(agent, text):
        with SQLiteJournal(tmp_path / "runs.db") as journal:
            return Conversation(agent, id="c", journal=journal).send(text)

    def unstored(agent, text):
        chat.partner = agent
        return chat.send(text)

    chat = Conversation(Agent("Nobody"))
    (llm, results, last), (other, _, _) = talk(stored), talk(unstored)
    assert llm.requests == other.requests
    assert 2 <= len(summaries(llm)) <= 10
    assert "KEY-0-HERE" in last.raw
    assert [m.content for m in last.messages if m.answers][:40] == [*map(page, range(40))]
    assert results[20].messages == last.messages[:84]


@pytest.mark.slow
def test_the_count_of_the_calls_that_have_gone_lasts_through_a_conversation(journal):
    def model(request):
        return "word " * 100 if request.messages[-1].answers else reading(1, words=2)

    llm = MockLLM(model, True, context_window=2000)
    chat = Conversation(reader(llm), id="c", journal=journal)
    *_, last = [chat.send("Go on.") for _ in range(30)]
    gone = int(re.search(r"called: read \((\d+)x", llm.requests[-1].text)[1])
    assert gone + sum(bool(each.answers) for each in llm.requests[-1].messages) == 30
    journal.delete(chat.key)
    with pytest.raises(RunNotFound):
        last.messages  # noqa: B018


def test_a_server_that_does_not_count_what_it_has_cached_is_sent_no_more_than_its_window():
    script = iter([*reading(60), None])

    def model(request):
        assert len(request.text) / 4 < 16_000
        call = next(script)
        return Reply("Done.", [call] if call else [], usage=Usage(620, 5))

    assert reader(MockLLM(model, True, context_window=16_000)).kickoff("Read.").raw == "Done."


def test_a_message_delivered_again_is_known_from_before_the_checkpoint(journal):
    llm = MockLLM(lambda request: f"{len(llm.requests)} " + "word " * 200, context_window=2000)
    chat = Conversation(Agent("A", llm=llm), id="c", journal=journal)
    answers = [chat.send("Go on.", run_id=f"m{n}").raw for n in range(12)]
    count, again = len(llm.requests), chat.send("Go on.", run_id="m1")
    assert (again.raw, len(again.messages), len(llm.requests)) == (answers[1], 4, count)
    assert len(chat.messages) == 24


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_any_history_stays_well_formed_and_within_the_window(seed):
    rng, window, newest = random.Random(seed), random.Random(seed).choice([1500, 4000]), []

    def model(request):
        messages = request.messages
        assert len(request.text) / 4 <= window
        assert [m.role for m in messages[:3]][:3:2] == ["system", "assistant"][: len(messages) - 1]
        assert [m.content for m in messages[:1]] == ["You are Reader.\n\nBe kind."]
        calls = [call.id for m in messages for call in m.tool_calls]
        assert calls == [m.answers.id for m in messages if m.answers]
        assert len(set(calls)) == len(calls)
        assert not any(a.role == b.role != "tool" for a, b in itertools.pairwise(messages))
        if sum(map(len, newest)) / 4 < window * 0.5:
            assert all(text in request.text for text in newest)
        newest.clear()
        if rng.random() < 0.3:
            return Reply("abc " * rng.choice([1, 50, 100]) + "end", usage=Usage(1, 1))
        sizes = rng.choices([2, 100, 400, 1000, 9000], k=rng.choice([1, 1, 2, 4]))
        calls = [ToolCall("read", {"number": rng.randrange(10**9), "words": n}) for n in sizes]
        newest.extend(page(**call.arguments) for call in calls)
        return Reply("abc " * rng.choice([0, 0, 80]), calls, usage=Usage(1, 1))

    agent = reader(MockLLM(model, True, context_window=window), instructions="Be kind.")
    chat = Conversation(agent, guardrails=[lambda _: rng.random() < 0.95])
    results = [chat.send("abc " * rng.choice([1, 100]) + "?") for _ in range(12)]
    outputs = [trace.output for result in results for trace in result.tool_traces]
    assert [m.content for m in results[-1].messages if m.answers] == outputs
