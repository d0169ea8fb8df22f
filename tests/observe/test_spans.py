"""The tree of spans, and what each holds."""

import asyncio
import copy
import json
import threading

import pytest

from crewai_py import LLM, Agent, CancelToken, Crew, CrewError, RunPaused, Stage, Task, Usage, tool
from crewai_py.flow import Flow, listen, start
from crewai_py.journal import SQLiteJournal
from crewai_py.llm import Fallback, Reply, ToolCall
from crewai_py.observe import trace_headers
from crewai_py.testing import MockLLM
from tests.observe.collector import (
    SEARCHING,
    collecting,
    input_tokens,
    named,
    outline,
    searching_crew,
)
from tests.support.crews import crew_of
from tests.support.server import Response, serve


@pytest.fixture
def got():
    with collecting() as collected:
        yield collected


def test_a_crew_is_one_trace_by_the_conventions_with_no_content(got):
    result = searching_crew(on_event=got.exporter).kickoff()
    spans = got.take()
    assert outline(spans) == [SEARCHING]
    assert len({span.trace for span in spans}) == 1
    assert "secret" not in json.dumps([span.raw for span in spans])
    assert input_tokens(spans) == result.token_usage.prompt_tokens == 220
    chat = [span for span in spans if span.name == "chat mock"][-1]
    assert chat.raw["kind"] == 3
    assert {key[7:]: each for key, each in chat.attributes.items() if "gen_ai." in key} == {
        "operation.name": "chat",
        "agent.name": "Clerk",
        "conversation.id": result.run_id,
        "provider.name": "custom",
        "request.model": "mock",
        "response.finish_reasons": ["stop"],
        "usage.input_tokens": 120,
        "usage.output_tokens": 9,
        "usage.cache_read.input_tokens": 64,
    }
    assert named(spans, "execute_tool").attributes["gen_ai.tool.call.id"] == "call_7"
    by_id = {span.id: span.raw for span in spans}
    for span in filter(lambda span: span.parent, spans):
        outer = by_id[span.parent]
        assert outer["startTimeUnixNano"] <= span.raw["startTimeUnixNano"]
        assert span.raw["endTimeUnixNano"] <= outer["endTimeUnixNano"]


def test_a_model_call_names_the_provider_and_model_that_answered(got):
    answer = {"choices": [{"message": {"content": "Hi."}, "finish_reason": "stop"}]}
    with serve([Response(503), Response(json=answer)]) as server:
        options = {"base_url": server.url, "api_key": "k", "max_retries": 0}
        llm = Fallback(LLM("openai/a", **options), LLM("mistral/b", **options))
        crew_of(llm, on_event=got.exporter).kickoff()
    attributes = named(got.take(), "chat a").attributes
    assert attributes["gen_ai.provider.name"] == "mistral_ai"
    assert attributes["gen_ai.response.model"] == "b"
    assert "traceparent" not in server.requests[0].headers


def test_bedrock_has_the_name_that_the_conventions_give_it(got):
    message = {"role": "assistant", "content": [{"text": "Hi."}]}
    answer = {"output": {"message": message}, "stopReason": "end_turn"}
    with serve([Response(json=answer)]) as server:
        llm = LLM("bedrock/a", base_url=server.url, api_key="k")
        crew_of(llm, on_event=got.exporter).kickoff()
    assert named(got.take(), "chat a").attributes["gen_ai.provider.name"] == "aws.bedrock"


def test_content_goes_along_on_request():
    with collecting(capture_content=True) as got:
        searching_crew(on_event=got.exporter).kickoff()
        spans = got.take()
    last = [span for span in spans if span.name == "chat mock"][-1].attributes
    *_, asked, told = json.loads(last["gen_ai.input.messages"])
    call = {"id": "call_7", "name": "search", "arguments": {"query": "secret bees"}}
    assert asked["parts"] == [{"type": "tool_call", **call}]
    assert told["parts"][0]["response"] == "results for secret bees"
    [reply] = json.loads(last["gen_ai.output.messages"])
    assert reply["parts"] == [{"type": "text", "content": "secret answer"}]
    ran = named(spans, "execute_tool").attributes
    assert json.loads(ran["gen_ai.tool.call.arguments"]) == {"query": "secret bees"}
    assert ran["gen_ai.tool.call.result"] == "results for secret bees"


def test_huge_or_broken_text_is_cut_and_stays_valid():
    with collecting(capture_content=True) as got:
        crew_of(["\ud83d" + "é" * 2_000_000], on_event=got.exporter).kickoff()
        [reply] = json.loads(named(got.take(), "chat").attributes["gen_ai.output.messages"])
    assert reply["parts"][0]["content"] == "?" + "é" * 31_999 + "[1,968,001 more characters]"


def test_tasks_that_overlap_keep_their_own_children(got):
    together = threading.Barrier(2, timeout=30)

    @tool
    def meet() -> str:
        """Wait for the other."""
        together.wait()
        return "met"

    agents = [Agent(role, llm=MockLLM([ToolCall("meet"), "Done."]), tools=[meet]) for role in "AB"]
    tasks = [Task(f"Job {agent.role}", agent=agent) for agent in agents]
    Crew(agents, stages=[Stage("both", tasks)], name="pair", on_event=got.exporter).kickoff()
    work = ["execute_tool meet", "chat mock", "chat mock"]
    stage = ("stage both", [("invoke_agent A", work), ("invoke_agent B", work)])
    assert outline(got.take()) == [("invoke_workflow pair", [stage])]


@pytest.mark.parametrize("inner_options", [{}, {"run_id": "own"}], ids=["joined", "alone"])
def test_a_crew_in_a_tool_nests_once_though_both_have_the_exporter(got, inner_options):
    @tool
    def consult() -> str:
        """Ask the hive."""
        return searching_crew(on_event=got.exporter).kickoff(**inner_options).raw

    outer = crew_of([ToolCall("consult"), "Done."], [consult], name="o", on_event=got.exporter)
    outer.kickoff(on_event=got.exporter)
    work = [("execute_tool consult", [SEARCHING]), "chat mock", "chat mock"]
    assert outline(got.take()) == [("invoke_workflow o", [("invoke_agent Clerk", work)])]


def test_a_flow_holds_its_steps_and_their_crews(got):
    class Pipeline(Flow):
        @start()
        def research(self):
            return searching_crew().kickoff().raw

        @listen(research)
        async def write(self):
            return (await searching_crew().kickoff_async()).raw

    Pipeline().kickoff(on_event=got.exporter)
    steps = [("step research", [SEARCHING]), ("step write", [SEARCHING])]
    assert outline(got.take()) == [("invoke_workflow Pipeline", steps)]


def test_runs_on_one_loop_stay_apart_even_with_one_run_id(got):
    async def main():
        crews = [searching_crew(on_event=got.exporter) for _ in range(3)]
        await asyncio.gather(*(crew.kickoff_async(run_id="same") for crew in crews))
        await searching_crew(on_event=got.exporter).kickoff_async()
        return trace_headers()

    assert asyncio.run(main()) == {}
    spans = got.take()
    assert outline(spans) == [SEARCHING] * 4
    assert len({span.trace for span in spans}) == 4


def test_two_exporters_each_get_a_whole_trace_and_leave_nothing_open(got):
    async def main():
        await searching_crew(on_event=[got.exporter, other.exporter]).kickoff_async()
        return trace_headers()

    with collecting() as other:
        assert asyncio.run(main()) == {}
        assert outline(got.take()) == outline(other.take()) == [SEARCHING]


def test_events_that_other_code_passes_on_make_the_same_tree(got):
    searching_crew(on_event=lambda event: got.exporter(event)).kickoff()
    for event in searching_crew().kickoff_stream():
        got.exporter(event)
    spans = got.take()
    assert outline(spans) == [SEARCHING] * 2
    assert [span.events for span in spans if span.events] == []
    assert trace_headers() == {}


def test_a_copy_of_a_crew_shares_the_exporter(got):
    assert (
        copy.deepcopy(Crew([Agent("A")], [Task("Do.")], on_event=got.exporter)).on_event
        is got.exporter
    )


def test_a_pause_is_no_error_and_a_resume_counts_no_token_twice(got, tmp_path):
    @tool(requires_approval=True)
    def refund() -> str:
        """Refund."""
        return "Refunded."

    replies = [Reply("", [ToolCall("refund")], usage=Usage(50, 1)), Reply("Ok", usage=Usage(70, 1))]
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        crew = crew_of(replies, [refund], journal=journal, on_event=got.exporter)
        with pytest.raises(RunPaused) as pause:
            crew.kickoff(run_id="r")
        before = got.take()
        journal.decide("r", pause.value.pending[0].id, approve=True)
        crew.kickoff(run_id="r")
        after = got.take()
        crew.kickoff(run_id="r")
        again = got.take()
    paused = [s.attributes["crewai_py.kind"] for s in before if "crewai_py.paused" in s.attributes]
    assert paused == ["decision", "task", "kickoff"]
    assert not any(span.failed for span in before + after)
    assert [input_tokens(spans) for spans in (before, after, again)] == [50, 70, 0]
    assert [s.name for s in after if "crewai_py.replayed" in s.attributes] == ["chat mock"]


@pytest.mark.parametrize("content", [False, True])
def test_a_failure_marks_its_spans_and_its_message_is_content(content):
    @tool
    def broken() -> str:
        """Fail."""
        raise KeyError("secret")

    replies = [ToolCall("broken"), ToolCall("unknown"), ValueError("secret")]
    with collecting(capture_content=content) as got:
        with pytest.raises(CrewError):
            crew_of(replies, [broken], on_event=got.exporter).kickoff()
        spans = got.take()
    errors = [span.attributes["error.type"] for span in spans if span.failed]
    assert errors == ["KeyError", "ModelError", "ModelError", "ModelError"]
    assert all(("secret" in s.raw["status"]["message"]) == content for s in spans if s.failed)
    assert "tool_refused" in named(spans, "invoke_agent").events


@pytest.mark.parametrize("how", ["token", "task"])
def test_a_cancel_ends_every_span(got, how):
    async def main():
        entered, token = asyncio.Event(), CancelToken()

        @tool(idempotent=True)
        async def hang() -> str:
            """Never return."""
            entered.set()
            await asyncio.Event().wait()

        crew = crew_of([ToolCall("hang")], [hang], name="c", on_event=got.exporter)
        running = asyncio.create_task(crew.kickoff_async(cancel=token))
        await entered.wait()
        (token if how == "token" else running).cancel()
        await asyncio.gather(running, return_exceptions=True)

    asyncio.run(main())
    spans = got.take()
    task = ("invoke_agent Clerk", ["execute_tool hang", "chat mock"])
    assert outline(spans) == [("invoke_workflow c", [task])]
    assert [span.name for span in spans if not span.failed] == ["chat mock"]


def test_a_skipped_task_is_an_event_of_its_run(got):
    agent = Agent("A", llm=MockLLM(["One."]))
    tasks = [Task("One."), Task("Two.", condition=lambda output: False)]
    Crew([agent], tasks, on_event=got.exporter).kickoff()
    spans = got.take()
    assert named(spans, "invoke_workflow").events == ["task_skipped"]
    assert len(outline(spans)) == 1


def test_each_row_of_a_batch_is_a_trace(got):
    agent = Agent("A", llm=MockLLM(lambda request: Reply("Ok", usage=Usage(5, 1))))
    crew = Crew([agent], [Task("Do {n}.")], name="b", on_event=got.exporter)
    crew.kickoff_for_each([{"n": n} for n in range(3)])
    row = ("invoke_workflow b", [("invoke_agent A", ["chat mock"])])
    assert outline(got.take()) == [row] * 3
