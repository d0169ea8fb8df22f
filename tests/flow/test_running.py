import json
import threading
import time

import pytest

from crewai_py import (
    CancelToken,
    ConfigError,
    Flow,
    LimitExceeded,
    Limits,
    RunCancelled,
    StopRun,
    tool,
)
from crewai_py.flow import and_, listen, start
from crewai_py.journal import Decision
from crewai_py.testing import ToolCall
from tests.support.crews import crew_of


class Brittle(Flow):
    @start()
    def breaks(self):
        self.state["half"] = "done"
        time.sleep(0.01)
        raise self.state.get("error", ValueError)("no data")

    @start()
    def works(self):
        time.sleep(0.05)
        self.state["worked"] = True

    @listen(works)
    def goes_on(self):
        return "went on"

    @listen(and_(breaks, works))
    def needs_both(self): ...


def test_a_failure_raises_the_steps_own_error_once_the_steps_beside_it_have_ended():
    flow = Brittle()
    with pytest.raises(ValueError, match="no data") as caught:
        flow.kickoff(run_id="r")
    assert (caught.value.run_id, caught.value.__notes__) == ("r", ["In the step Brittle.breaks."])
    assert caught.value.partial is flow.output
    assert [step.status for step in flow.output.steps] == ["failed", "completed"]


def test_without_fail_fast_a_failure_skips_only_its_dependents_and_leaves_no_changes():
    flow = Brittle(fail_fast=False)
    assert flow.kickoff() == "went on"
    assert (flow.state, flow.output.skipped) == ({"worked": True}, ["needs_both"])
    assert repr(flow.output.errors) == "{'breaks': ValueError('no data')}"
    assert flow.output.warnings == [
        "The step 'breaks' failed with ValueError. The log has the cause."
    ]


def test_stop_run_ends_even_a_flow_that_goes_on_after_errors():
    with pytest.raises(StopRun):
        Brittle(fail_fast=False).kickoff({"error": StopRun})


def test_with_no_step_completed_there_is_no_result():
    class Hopeless(Flow):
        @start()
        def only(self):
            raise KeyError("x")

    with pytest.raises(KeyError):
        Hopeless(fail_fast=False).kickoff()


class WithCrews(Flow):
    @start()
    def plain(self):
        return crew_of(["One"]).kickoff()

    @listen(plain)
    async def blocks_in_a_coroutine(self, output):
        return output.raw + crew_of(["Two"]).kickoff().raw

    @listen(blocks_in_a_coroutine)
    async def awaits(self, text):
        return text + (await crew_of(["Three"]).kickoff_async()).raw


def test_fault_26_crews_join_the_flows_run_from_any_kind_of_step():
    events = []
    flow = WithCrews(on_event=events.append)
    assert flow.kickoff(run_id="r") == "OneTwoThree"
    assert {event.run_id for event in events} == {"r"}
    assert [e.type for e in events[:3]] == ["flow_started", "step_started", "kickoff_started"]
    assert flow.output.token_usage.successful_requests == 3
    assert [step.token_usage.successful_requests for step in flow.output.steps] == [1, 1, 1]


def test_a_limit_covers_all_the_crews_and_a_step_cannot_catch_it():
    class Stubborn(WithCrews):
        async def awaits(self, text):
            with pytest.raises(LimitExceeded):
                await super().awaits(text)
            return "carried on"

    with pytest.raises(LimitExceeded, match="model_calls"):
        Stubborn(limits=Limits(model_calls=2)).kickoff()


def test_a_stream_has_the_steps_the_tokens_and_the_result_as_json():
    class Opaque(WithCrews):
        @listen("awaits")
        def last(self):
            return threading.Lock()

    events = list(stream := WithCrews().kickoff_stream())
    assert "".join(event.text for event in events if event.type == "token") == "OneTwoThree"
    assert [e.name for e in events if e.type == "step_completed"][-1] == "awaits"
    assert json.loads(events[-1].to_json())["output"]["value"] == stream.result.value
    assert "value" not in list(Opaque().kickoff_stream())[-1].to_dict()["output"]


@pytest.mark.parametrize("error", [RunCancelled, LimitExceeded])
def test_a_hung_step_does_not_hold_up_a_cancel_or_a_deadline(error):
    release, token = threading.Event(), CancelToken()

    class Hangs(Flow):
        @start()
        def hang(self):
            if error is RunCancelled:
                token.cancel()
            release.wait(60)

        @listen(hang)
        def later(self): ...

    flow = Hangs(limits=Limits(seconds=0.05 if error is LimitExceeded else 60))
    with pytest.raises(error):
        flow.kickoff(cancel=token)
    release.set()
    assert ([step.status for step in flow.output.steps], flow.output.skipped) == (
        ["stopped"],
        ["later"],
    )


def test_a_flow_can_run_inside_a_tool():
    @tool
    def pipeline() -> str:
        """Run the pipeline."""
        return WithCrews().kickoff()

    result = crew_of([ToolCall("pipeline", {}), "Done"], [pipeline]).kickoff()
    assert result.tool_traces[0].output == "OneTwoThree"
    assert result.token_usage.successful_requests == 5


class Asks(Flow):
    @start()
    def plain(self):
        return self.ask("How many?", int)

    @listen(plain)
    async def in_a_coroutine(self, count):
        return count, await self.ask_async("Go on?", bool)


@pytest.mark.parametrize(
    ("decisions", "result"),
    [
        ([Decision(result="3"), True], (3, True)),
        ([False, False], (None, False)),
        ([Decision(result=0), Decision(result=False)], (0, False)),
    ],
)
def test_a_step_asks_a_person_and_gets_a_typed_answer(decisions, result):
    answers = dict(zip(["How many?", "Go on?"], decisions, strict=True))
    assert Asks(reviewer=lambda pending: answers[pending.text]).kickoff() == result


def test_with_nobody_to_ask_no_step_runs():
    events = []
    with pytest.raises(ConfigError, match="'plain' asks a person, but there is nobody to ask"):
        Asks(on_event=events.append).kickoff()
    assert events == []


def test_an_error_that_cannot_be_shown_still_ends_its_step_and_reaches_the_caller():
    class Unprintable(Exception):
        def __str__(self):
            return self.never_set

    class Broken(Flow):
        @start()
        def begin(self):
            raise Unprintable

    events = []
    with pytest.raises(Unprintable):
        Broken().kickoff(on_event=events.append)
    assert [(e.type, e.error) for e in events[2:]] == [
        ("step_failed", "Unprintable"),
        ("flow_failed", "Unprintable"),
    ]
