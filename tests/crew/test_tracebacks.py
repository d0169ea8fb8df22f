"""A traceback shows the user's frames, and hardly any of the library's."""

import asyncio
import traceback

import pytest

from crewai_py import (
    Agent,
    BaseLLM,
    ConfigError,
    Conversation,
    Crew,
    CrewError,
    Flow,
    ModelError,
    Task,
)
from crewai_py.flow import start
from crewai_py.llm import Embedder, Fallback
from crewai_py.testing import MockLLM
from tests.project.programs import python
from tests.support.model_server import APIS, client, error, model_server
from tests.support.server import refusing_url, serve

MOST = 7  # Frames that are not this file's, with those of the errors behind.


def frames(failure):
    """This file's functions, and a count of the other frames, as Python would print them."""
    shown = [x for x in traceback.format_exception(failure) if x.lstrip().startswith("File")]
    own = [x.partition("\n")[0].rpartition(" in ")[2] for x in shown if __file__ in x]
    return own, len(shown) - len(own)


def crew(llm):
    return Crew([Agent("Clerk", llm=llm)], [Task("Add.", async_execution=True) for _ in "ab"])


class Steps(Flow):
    @start()
    def begin(self):
        return crew(self.llm).kickoff()


def flow(llm):
    made = Steps()
    made.llm = llm
    return made


def streamed(stream):
    list(stream)
    return stream.result


def awaited(coroutine):
    async def main():
        try:
            await coroutine
        except CrewError as failure:
            return failure

    raise asyncio.run(main())


CALLS = {
    "model": lambda llm: llm.call("Hi"),
    "agent": lambda llm: Agent("Clerk", llm=llm).kickoff("Hi"),
    "agent, async": lambda llm: awaited(Agent("Clerk", llm=llm).kickoff_async("Hi")),
    "crew": lambda llm: crew(llm).kickoff(),
    "crew, async": lambda llm: awaited(crew(llm).kickoff_async()),
    "stream": lambda llm: streamed(crew(llm).kickoff_stream()),
    "row": lambda llm: crew(llm).kickoff_for_each([{}])[0].raw,
    "turn": lambda llm: Conversation(Agent("Clerk", llm=llm)).send("Hi"),
    "turn, async": lambda llm: awaited(Conversation(Agent("Clerk", llm=llm)).send_async("Hi")),
    "flow": lambda llm: flow(llm).kickoff(),
    "flow, async": lambda llm: awaited(flow(llm).kickoff_async()),
    "fallback": lambda llm: crew(Fallback(llm, llm)).kickoff(),
}


@pytest.mark.parametrize("way", CALLS)
def test_a_wrong_key_has_a_short_traceback_however_the_model_is_called(way):
    with model_server([error(401)] * 4) as server, pytest.raises(ModelError) as caught:
        CALLS[way](server.llm())
    own, others = frames(caught.value)
    assert caught.value.reason == "auth"
    assert "<lambda>" in own
    assert others <= MOST


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("status", [400, 404, 429, 500, None])
def test_so_has_any_failure_of_any_provider(api, status):
    with model_server([error(status or 500)] * 4) as server, refusing_url() as nowhere:
        llm = client(api, server.url if status else nowhere, max_retries=0)
        with pytest.raises(ModelError) as caught:
            Agent("Clerk", llm=llm).kickoff("Hi")
    assert frames(caught.value)[1] == 2


def test_so_has_an_embedder():
    with serve([error(401)]) as server, pytest.raises(ModelError) as caught:
        Embedder("openai/a", base_url=server.url, api_key="k").embed(["Hi"])
    assert frames(caught.value)[1] <= MOST


@pytest.mark.parametrize("way", ["crew", "crew, async", "turn, async", "flow, async"])
def test_so_has_a_missing_key(way):
    with pytest.raises(ConfigError, match="needs an API key") as caught:
        CALLS[way]("openai/a")
    assert frames(caught.value)[1] <= MOST


def test_so_has_a_mistake_in_a_declaration():
    with pytest.raises(ConfigError) as caught:
        Agent("Clerk", tool_mode="nativ")
    assert frames(caught.value)[1] == 2


def look_up():
    raise KeyError("price")


def test_the_users_frames_stay_between_two_runs():
    with model_server([error(401)] * 2) as server, pytest.raises(ModelError) as caught:
        flow(server.llm()).kickoff()
    assert frames(caught.value)[0] == ["test_the_users_frames_stay_between_two_runs", "begin"]


def test_a_crash_in_the_users_code_keeps_all_of_its_frames():
    class Broken(BaseLLM):
        async def complete(self, request):
            look_up()

    class Crashing(Flow):
        @start()
        def begin(self):
            look_up()

    task = Task("Add.", callback=lambda output: look_up())
    for run, function in [
        (crew(Broken()).kickoff, "complete"),
        (Crashing().kickoff, "begin"),
        (Crew([Agent("Clerk", llm=MockLLM(["5"]))], [task]).kickoff, "<lambda>"),
    ]:
        with pytest.raises((CrewError, KeyError)) as caught:
            run()
        own, others = frames(caught.value)
        assert own[own.index(function) + 1] == "look_up"
        assert others <= MOST


def test_an_unexpected_error_inside_the_library_keeps_the_frames_that_led_to_it():
    class Misuse(Flow):
        @start()
        def begin(self):
            Agent("Clerk", llm=MockLLM(["5"])).kickoff("Add.")["total"]

    with pytest.raises(KeyError) as caught:
        Misuse().kickoff()
    names = [frame.name for frame in traceback.extract_tb(caught.value.__traceback__)]
    assert names[-2:] == ["begin", "__getitem__"]


@pytest.mark.slow
def test_development_mode_keeps_every_frame(tmp_path):
    program = (
        "from crewai_py import Agent, ModelError; from crewai_py.testing import MockLLM; "
        "Agent('Clerk', llm=MockLLM([ModelError('No.')])).kickoff('Hi')"
    )
    assert "call_model" not in python("-c", program, cwd=tmp_path).stderr
    assert "call_model" in python("-X", "dev", "-c", program, cwd=tmp_path).stderr
