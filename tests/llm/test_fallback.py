import asyncio

import pytest

from crewai_py.errors import ConfigError, ModelError
from crewai_py.llm import Fallback, Message, Request
from tests.llm.helpers import STOCK, Heard, ask
from tests.support.model_server import cut_short, error, model_server
from tests.support.server import STALL


def chain(server, **second):
    return Fallback(
        server.llm("completions", "first", max_retries=0),
        server.llm("messages", "second", max_retries=0, **second),
    )


def test_the_next_model_stands_in_for_one_call_and_is_named():
    heard = Heard()
    with model_server([cut_short("Wrong"), "Spare.", "Back."]) as server:
        llm = chain(server)
        replies = [ask(llm, listener=heard), ask(llm)]
    assert [(r.model, r.text) for r in replies] == [("second", "Spare."), ("first", "Back.")]
    assert [delta.kind for delta in heard] == ["text", "restart", "text"]
    assert (llm.model, repr(llm)) == ("first", "Fallback('first', 'second')")


def test_every_failure_is_reported():
    script = [error(402, "Broke"), error(503, "Down")]
    with model_server(script) as server, pytest.raises(ModelError) as caught:
        ask(chain(server))
    assert caught.match("first: .*Broke.*\n- second: .*Down")
    assert (caught.value.reason, caught.value.status) == ("quota", 402)


@pytest.mark.parametrize(
    ("complaint", "reason"),
    [
        (error(400, "prompt is too long"), "overflow"),
        (error(400, code="tool_use_failed"), "bad_call"),
        (error(400, "does not support tools"), "no_tools"),
    ],
)
def test_what_the_caller_can_mend_is_not_hidden(complaint, reason):
    with model_server([complaint]) as server:
        llm = chain(server)
        with pytest.raises(ModelError) as caught:
            ask(llm, tools=[STOCK])
    assert (caught.value.reason, llm.native_tools) == (reason, reason != "no_tools")


def test_a_model_without_tools_is_passed_over_and_then_offered_in_text():
    class Mine:
        def call(self, messages):
            return "In text."

    with model_server([error(503), "Native.", error(503), error(503)]) as server:
        first, second = chain(server).models
        assert ask(Fallback(first, Mine(), second), tools=[STOCK]).text == "Native."
        llm = Fallback(first, Mine())
        with pytest.raises(ModelError, match="HTTP 503") as caught:
            ask(llm, tools=[STOCK])
        assert (caught.value.reason, llm.call("Hi")) == ("no_tools", "In text.")


def test_a_cancelled_call_does_not_go_on_to_the_next_model():
    with model_server([STALL]) as server, pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(chain(server).complete(Request([Message("user", "?")])), 0.05))
    assert all(request.path.endswith("completions") for request in server.requests)


def test_mistakes_show_before_any_call():
    with pytest.raises(ConfigError, match="GROQ_API_KEY"):
        Fallback("ollama/q", "groq/g").check()
    with pytest.raises(ConfigError, match="needs models"):
        Fallback()
    with pytest.raises(ConfigError, match="not a list"):
        Fallback(["ollama/q"])
