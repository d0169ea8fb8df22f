"""`stream=True`: a crew's chunks, and a flow's frames."""

import asyncio
import json
import threading

import pytest
from crewai import BaseLLM
from crewai.flow import Flow, listen, start
from crewai.tools import tool
from crewai.types.streaming import StreamChunkType

from crewai_py import ModelError
from crewai_py.testing import MockLLM, ToolCall
from tests.compat.helpers import agent, crew, script, task


@tool
def stock(product: str) -> int:
    """Units in stock."""
    return 7


def counting(**keywords):
    clerk = agent(script("A plan.", ToolCall("stock", {"product": "lamps"}), "Seven lamps."))
    tasks = task(clerk, name="plan"), task(clerk, "Count.", tools=[stock])
    return crew(*tasks, **keywords)


def test_a_crew_gives_chunks_of_text_and_tool_calls_and_then_its_result():
    team = counting(stream=True)
    stream = team.kickoff()
    with pytest.raises(RuntimeError, match="not completed"):
        _ = stream.result
    first, *_, last = chunks = list(stream)
    assert (stream.get_full_text(), stream.result.raw) == ("A plan.Seven lamps.", "Seven lamps.")
    assert (first.task_index, first.task_name, first.agent_role) == (0, "plan", "Clerk")
    assert (last.task_index, last.task_id) == (1, str(team.tasks[1].id))
    (call,) = (each.tool_call for each in chunks if each.chunk_type is StreamChunkType.TOOL_CALL)
    assert (call.tool_name, json.loads(call.arguments)) == ("stock", {"product": "lamps"})


def test_a_crews_error_is_raised_to_the_reader():
    stream = crew(task(agent(script(ModelError("Down.")))), stream=True).kickoff()
    with pytest.raises(ModelError):
        list(stream)
    with pytest.raises(ModelError):
        _ = stream.result


def test_rows_at_once_share_one_stream():
    llm = MockLLM(lambda request: "Tea." if "tea" in request.text else "Milk.")
    team = crew(task(agent(llm), "Name {drink}."), stream=True)

    async def read():
        stream = await team.kickoff_for_each_async([{"drink": "tea"}, {"drink": "milk"}])
        return [chunk.content async for chunk in stream], stream.results

    texts, results = asyncio.run(read())
    assert sorted("".join(texts)) == sorted("Tea.Milk.")
    assert [each.raw for each in results] == ["Tea.", "Milk."]


class Blocking(Flow):
    stream = True

    @start()
    def count(self):
        return counting().kickoff().raw


class Awaiting(Blocking):
    @start()
    async def count(self):
        return (await counting().kickoff_async()).raw


async def frames_async(flow):
    async with await flow.kickoff_async() as stream:
        return [frame async for frame in stream], stream.result


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("kind", [Blocking, Awaiting])
def test_a_flow_gives_all_that_happens_in_it_in_order(kind, is_async):
    if is_async:
        frames, result = asyncio.run(frames_async(kind()))
    else:
        with kind().kickoff() as stream:
            frames, result = list(stream), stream.result
        assert [each.event["tool_name"] for each in stream.tools] == ["stock", "stock"]
    assert ("".join(each.content for each in frames), result) == (
        "A plan.Seven lamps.",
        "Seven lamps.",
    )
    types = [each.type for each in frames]
    assert (
        types[:2] == ["flow_started", "method_execution_started"] and types[-1] == "flow_finished"
    )
    assert types.index("task_started") < types.index("llm_stream_chunk")
    assert frames[1].namespace == ["flow", kind.__name__, "count"]
    assert [each.seq for each in frames] == list(range(1, len(frames) + 1))
    assert all(json.loads(each.model_dump_json())["data"] == each.data for each in frames)


def test_a_models_own_call_can_be_streamed():
    class Speller(BaseLLM):
        def call(self, messages, **_):
            for letter in messages if self.stream else "":
                self._emit_stream_chunk_event(letter)
            return messages

    llm = Speller("speller")
    with llm.stream_events("Hi") as stream:
        assert [frame.content for frame in stream.llm] == ["H", "i"]
    assert stream.result == "Hi" and not llm.stream


def test_closing_the_stream_cancels_the_flow():
    closed, ran = threading.Event(), []

    class Slow(Flow):
        @start()
        def wait(self):
            closed.wait(30)

        @listen(wait)
        def after(self):
            ran.append("after")

    with Slow().stream_events() as stream:
        assert next(stream.flow).type == "flow_started"
    closed.set()
    assert (stream.is_cancelled, stream.is_completed, ran) == (True, True, [])


def test_streams_at_once_keep_to_their_own_frames():
    class Echo(Flow):
        @start()
        async def echo(self):
            await asyncio.sleep(0)
            return self.state["word"]

    async def results(word):
        frames = [each async for each in Echo().astream({"word": word}).flow]
        return [each.data["result"] for each in frames if "result" in each.data]

    async def both():
        return await asyncio.gather(results("a"), results("b"))

    assert asyncio.run(both()) == [["a", "a"], ["b", "b"]]
