"""What every wire format promises, whether it streams or not."""

import asyncio
import copy
import gc
import json
import pickle
import random
import threading
import weakref

import pytest

from crewai_py.errors import ModelError
from crewai_py.llm import Image, Message, Reply, Request, ToolCall
from crewai_py.outputs import Usage
from tests.llm.helpers import COUNT, PNG, STOCK, Heard, ask, history
from tests.support.model_server import APIS, cut_short, error, model_server
from tests.support.server import CLOSE, STALL, Response, eventually

pytestmark = pytest.mark.parametrize("api", APIS)
streaming_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
NO_WAIT = {"retry-after-ms": "0"}


@streaming_or_not
def test_text_reasoning_and_usage_are_read(api, stream):
    said = Reply("Grüße, <think>世界</think> 🙂\n", reasoning="Be kind.", usage=Usage(12, 3))
    with model_server([said]) as server:
        reply = ask(server.llm(api, stream=stream))
    assert (reply.text, reply.reasoning, reply.usage) == (said.text, said.reasoning, said.usage)
    assert reply.finish_reason == "stop"
    assert bool(server.bodies[0].get("stream")) is stream


def test_a_listener_hears_the_reply_in_pieces(api):
    heard = Heard()
    with model_server([Reply("One two three", reasoning="Count up")]) as server:
        ask(server.llm(api), listener=heard)
    assert [delta.text for delta in heard] == ["Count", " up", "One", " two", " three"]
    assert heard.shown("reasoning") == "Count up"


def test_a_reply_is_read_by_its_content_type_whatever_was_asked_for(api):
    def answering(stream):
        def step(request):
            request.body = json.dumps({"stream": stream}).encode()
            return "One two"

        return step

    heard = Heard()
    with model_server([answering(False), answering(True)]) as server:
        assert ask(server.llm(api), listener=heard).text == "One two"
        assert server.llm(api).call("Hello") == "One two"
    assert [delta.text for delta in heard] == ["One two"]


@streaming_or_not
def test_calls_are_read_and_go_back_with_their_results(api, stream):
    calls = (ToolCall("stock", {"product": "tall lamps"}, "a1"), ToolCall("stock", {}, "a2"))
    with model_server([Reply("Looking.", calls), "Done."]) as server:
        llm = server.llm(api, stream=stream)
        reply = ask(llm, tools=[STOCK])
        assert (reply.tool_calls, reply.finish_reason) == (calls, "tool_calls")
        assert ask(llm, history(reply, result="seven left"), tools=[STOCK]).text == "Done."
    first, second = (request.body.decode() for request in server.requests)
    assert STOCK.description in first
    assert [second.count(each) for each in ('"a1"', '"a2"', "seven left")] == [2, 2, 2]
    assert "tall lamps" in second


@streaming_or_not
def test_fault_22_broken_arguments_stay_text_and_absent_ones_are_empty(api, stream):
    calls = [ToolCall("stock", each) for each in ('{"product": "lam', "", None, '{"n": NaN}')]
    with model_server([calls, "Done."]) as server:
        llm = server.llm(api, stream=stream)
        reply = ask(llm, tools=[STOCK])
        ask(llm, history(reply), tools=[STOCK])
    arguments = [call.arguments for call in reply.tool_calls]
    assert arguments == ['{"product": "lam', {}, {}, '{"n": NaN}']


@streaming_or_not
def test_a_reply_cut_by_the_token_limit_says_so(api, stream):
    with model_server([Reply("Once upon", finish_reason="length")]) as server:
        assert ask(server.llm(api, stream=stream, max_tokens=2)).finish_reason == "length"


@streaming_or_not
def test_an_empty_but_well_formed_reply_is_returned_with_its_usage(api, stream):
    with model_server([""]) as server:
        reply = ask(server.llm(api, stream=stream))
    assert (reply.text, reply.usage.total_tokens) == ("", 15)


def test_tools_are_turned_off_in_the_way_that_the_format_needs(api):
    with model_server(["Seven."]) as server:
        ask(server.llm(api), tools=[STOCK], tool_choice="none")
    body = server.bodies[0]
    choice = {"responses": "none", "messages": {"type": "none"}}.get(api)
    assert (body.get("tool_choice"), "tools" in body) == (choice, bool(choice))


def test_system_messages_become_one(api):
    messages = [Message("system", "Be brief."), Message("user", "Hi"), Message("system", "Smile.")]
    with model_server(["Hi"]) as server:
        ask(server.llm(api), messages)
    assert rb"Be brief.\n\nSmile." in server.requests[0].body


def test_images_of_the_user_and_of_a_tool_are_sent(api):
    first, second, call = Image.load(PNG), Image.load(PNG + b"more"), ToolCall("look", {}, "a1")
    messages = [
        Message("user", "Compare.", [first]),
        Message("assistant", tool_calls=[call]),
        Message("tool", "Here.", [second], answers=call),
    ]
    with model_server(["Alike."]) as server:
        ask(server.llm(api), messages)
    assert all(image.base64.encode() in server.requests[0].body for image in (first, second))


def test_a_rejected_schema_is_dropped_and_stays_dropped(api):
    script = [error(400, "This model does not support json_schema"), "{}", "{}"]
    with model_server(script) as server:
        llm = server.llm(api)
        assert [ask(llm, output_schema=COUNT).text for _ in range(2)] == ["{}", "{}"]
    assert [b'"count"' in request.body for request in server.requests] == [True, False, False]


def test_a_rejected_temperature_is_dropped_with_a_warning(api, caplog):
    script = [error(400, "`temperature` is deprecated for this model."), "a", "b"]
    with model_server(script) as server:
        llm = server.llm(api, temperature=0, top_p=0.5)
        assert [llm.call("Hi"), llm.call("Hi")] == ["a", "b"]
    assert [b"temperature" in request.body for request in server.requests] == [True, False, False]
    assert b"top_p" in server.requests[2].body
    assert "temperature" in caplog.text


def test_nothing_is_remembered_from_a_call_that_fails_all_the_same(api):
    refusal = error(400, "Nobody may ask about the temperature")
    with model_server([refusal, refusal, "a"]) as server:
        llm = server.llm(api, temperature=1)
        with pytest.raises(ModelError, match="Nobody may ask"):
            llm.call("Hi")
        llm.call("Hi")
    assert b"temperature" in server.requests[2].body


@streaming_or_not
def test_fault_20_a_rejected_stop_is_dropped_and_the_text_is_cut_here(api, stream):
    def refusing_stop(request):
        if b"Observation" in request.body:
            return error(400, "Unsupported parameter: 'stop'", param="stop", code=None)
        return "Action: look\nOut of it\nObservation: made up"

    with model_server(refusing_stop) as server:
        llm = server.llm(api)
        for _ in range(2):
            heard = Heard()
            reply = ask(llm, stop=["\nObservation: made"], listener=heard if stream else None)
            assert reply.text == "Action: look\nOut of it"
            assert (heard.shown(), heard.restarts) == (reply.text * stream, 0)
    assert len(server.requests) == (2 if api == "responses" else 3)


@pytest.mark.parametrize(
    "fault",
    [
        error(429),
        error(529),
        Response(body="", headers=NO_WAIT),
        Response(json={"choices": []}, headers=NO_WAIT),
        Response(body="<html>Welcome</html>", headers=NO_WAIT),
        Response(chunks=[b"{", CLOSE], headers=NO_WAIT),
    ],
    ids=["429", "529", "empty", "no choices", "html", "broken"],
)
def test_fault_21_a_passing_fault_is_retried_but_not_for_ever(api, fault):
    with model_server([fault, fault, "Fine.", fault, fault]) as server:
        assert server.llm(api).call("Hi") == "Fine."
        with pytest.raises(ModelError):
            server.llm(api, max_retries=1).call("Hi")
    assert len(server.requests) == 5


def test_a_stream_with_no_final_frame_is_withdrawn_and_retried(api):
    heard = Heard()
    with model_server([cut_short("Wrong start"), "Right."]) as server:
        assert ask(server.llm(api), listener=heard).text == "Right."
    assert [delta.text for delta in heard] == ["Wrong", " start", "", "Right."]
    assert heard[2].kind == "restart"


@streaming_or_not
def test_fault_23_reasoning_goes_back_to_its_provider_and_to_no_other(api, stream):
    said = Reply(tool_calls=[ToolCall("stock", {})], reasoning="private musing")
    with model_server([said, "a", "b", "c", "d"]) as server:
        reply = ask(server.llm(api, stream=stream), tools=[STOCK])
        stored = Reply(
            reply.text, reply.tool_calls, provider_data=copy.deepcopy(reply.provider_data)
        )
        for other in APIS:
            ask(server.llm(other), history(stored), tools=[STOCK])
    echoed = [b"private musing" in request.body for request in server.requests[1:]]
    assert echoed == [other == api for other in APIS]


def test_an_edited_reply_keeps_its_reasoning_but_not_its_old_text_or_calls(api):
    said = Reply("old words", [ToolCall("stock", {"product": "old"}, "old_id")], reasoning="musing")
    with model_server([said, "a"]) as server:
        llm = server.llm(api)
        data = ask(llm).provider_data
        edited = Reply("new words", [ToolCall("stock", {"n": 1}, "new_id")], provider_data=data)
        ask(llm, history(edited))
    sent = server.requests[1].body
    assert (b"musing" in sent, b"new words" in sent, sent.count(b"new_id")) == (True, True, 2)
    assert b"old" not in sent


def test_reasoning_that_the_server_disowns_is_left_out_of_that_call_alone(api):
    refusal = error(400, "messages.1.content.0: thinking is bound to a different conversation")
    with model_server([Reply("Hi", reasoning="musing"), refusal, "a", "b"]) as server:
        llm = server.llm(api)
        messages = [*history(ask(llm)), Message("user", "More")]
        assert [ask(llm, messages).text for _ in range(2)] == ["a", "b"]
    assert [b"musing" in request.body for request in server.requests[1:]] == [True, False, True]


def test_a_server_without_tools_is_asked_once(api):
    with model_server([error(400, "library/fake does not support tools"), "Hi"]) as server:
        llm = server.llm(api)
        for _ in range(2):
            with pytest.raises(ModelError, match="tool") as caught:
                ask(llm, tools=[STOCK])
            assert (caught.value.reason, llm.native_tools) == ("no_tools", False)
        assert llm.call("Hi") == "Hi"


def test_an_overflow_is_reported_as_one(api):
    with (
        model_server([error(400, "prompt is too long: 9000 tokens")]) as server,
        pytest.raises(ModelError, match="9000 tokens") as caught,
    ):
        server.llm(api).call("Hi")
    assert (caught.value.reason, caught.value.status) == ("overflow", 400)


@streaming_or_not
def test_lone_surrogates_break_nothing_in_either_direction(api, stream):
    with model_server(["half \ud83d"]) as server:
        assert server.llm(api, stream=stream).call("file\udcff.txt") == "half \ufffd"
    assert "file\ufffd.txt" in server.requests[0].body.decode()


def test_a_listeners_error_is_not_mistaken_for_the_servers(api):
    async def listener(delta):
        raise KeyError("mine")

    with model_server(["Hi"]) as server, pytest.raises(KeyError, match="mine"):
        ask(server.llm(api), listener=listener)


@pytest.mark.slow
def test_a_hung_call_times_out_or_is_cancelled_and_hangs_up(api):
    async def cancelled(llm):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(llm.complete(Request([Message("user", "Hi")])), 0.05)

    with model_server(lambda request: STALL) as server:
        with pytest.raises(ModelError, match="timeout=") as caught:
            server.llm(api, timeout=0.05, max_retries=0).call("Hi")
        assert caught.value.reason == "timeout"
        asyncio.run(cancelled(server.llm(api)))
        assert eventually(lambda: server.http.open_connections == 0)


def test_one_instance_and_its_copy_serve_many_threads_and_loops(api):
    answers = {}

    def work(llm, word):
        answers[word] = asyncio.run(llm.complete(Request([Message("user", word)]))).text

    def echo(request):
        return next(word for word in words if word.encode() in request.body)

    words = [f"word-{letter}" for letter in "abcdefgh"]
    with model_server(echo) as server:
        llm = server.llm(api, stream=True)
        models = [llm, copy.deepcopy(llm)] * 4
        threads = [threading.Thread(target=work, args=a) for a in zip(models, words, strict=True)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert answers == {word: word for word in words}


@pytest.mark.slow
@streaming_or_not
def test_a_reply_of_any_shape_is_a_sound_reply_or_a_model_error(api, stream):
    rng = random.Random(f"{api}{stream}")
    said = Reply("One two", [ToolCall("stock", {"product": "a b"})], reasoning="Hm so")

    def damage(request):
        good = server.render(api, request, said)
        if not stream:
            return Response(json=mutated(good.json, rng))
        frames, at = list(good.chunks), rng.randrange(len(good.chunks) - (api == "completions"))
        head, brace, rest = frames[at].partition("{")
        frames[at] = f"{head}{json.dumps(mutated(json.loads(brace + rest), rng))}\n\n"
        return Response(chunks=frames, headers=good.headers)

    outcomes = set()
    with model_server(damage) as server:
        llm, messages = server.llm(api, stream=stream, max_retries=0), "Hi"
        for _ in range(80):
            try:
                reply = ask(llm, messages)
            except ModelError:
                outcomes.add("error")
                continue
            outcomes.add("reply")
            names = [each for call in reply.tool_calls for each in (call.name, call.id)]
            assert all(isinstance(each, str) for each in (reply.text, reply.reasoning, *names))
            assert isinstance(reply.usage.total_tokens, int)
            messages = history(reply)  # What was read can also be sent back.
    assert outcomes == {"reply", "error"}


@pytest.mark.slow
def test_sending_a_message_neither_changes_it_nor_keeps_it(api):
    with model_server(lambda request: "Hi") as server:
        llm = server.llm(api)
        for number in range(10):  # A new message often has the address of one that has gone.
            message = Message("user", f"Question {number}.")
            before = pickle.dumps(message)
            ask(llm, [message], tools=[STOCK])
            ask(llm, [message], tools=[STOCK])
            assert server.bodies[-1] == server.bodies[-2]
            assert f"Question {number}." in json.dumps(server.bodies[-1])
            assert pickle.dumps(message) == before
            watched = weakref.ref(message)
            del message
        gc.collect()
        assert watched() is None


def mutated(value, rng):
    """With one part, at any depth, removed or swapped for something of another type."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice([None, 7, -1.5, True, "", "x", [], [None], [[]], {}, {"type": []}])
    value = copy.copy(value)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = mutated(value[key], rng)
    return value
