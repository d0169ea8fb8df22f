import asyncio
import contextlib
import datetime
import enum
import functools
import threading
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest

from crewai_py import (
    Agent,
    ConfigError,
    Crew,
    CrewError,
    Fact,
    OutcomeUnknown,
    RunPaused,
    StopRun,
    Task,
    Tool,
    ToolContext,
    ToolError,
    ToolResult,
    tool,
)
from crewai_py.journal import Decision, SQLiteJournal
from crewai_py.testing import MockLLM, ToolCall
from tests.support.crews import both_modes, crew_of, last_told, spied_tools


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


@dataclass
class Address:
    city: str
    floor: int = 0


def trace_of(function, arguments, **options):
    made = function if isinstance(function, Tool) else tool(function)
    crew = crew_of([ToolCall(made.spec.name, arguments), "done"], [made])
    return crew.kickoff(**options).tool_traces[0]


def test_arguments_arrive_as_the_types_that_the_hints_name():
    got = []

    def order(
        size: Size,
        day: datetime.date,
        to: Address,
        counts: dict[str, int],
        speed: Literal["slow", "fast"] = "slow",
        notes: list[str] | None = None,
    ):
        got.extend([size, day, to, counts, speed, notes])

    given = {"size": "l", "day": "2026-03-01", "to": {"city": "Oslo"}, "counts": {"lamp": "2"}}
    assert not trace_of(order, given).failed
    assert got == [
        Size.LARGE,
        datetime.date(2026, 3, 1),
        Address("Oslo"),
        {"lamp": 2},
        "slow",
        None,
    ]


@pytest.mark.parametrize(
    "parameters",
    [
        "Args:\n    city (str): Where to\n        look.\n    days: How far ahead.",
        "Parameters\n----------\ncity : str\n    Where to look.\ndays : int\n    How far ahead.",
        ":param str city: Where to\n    look.\n:type city: str\n:param days: How far ahead.",
    ],
)
def test_the_docstring_describes_the_tool_and_its_parameters(parameters):
    def weather(city: str, days: int = 1, unit: Annotated[str, "C or F."] = "C"): ...

    weather.__doc__ = f"The forecast.\n\n{parameters}"
    spec = tool(weather).spec
    assert spec.description == "The forecast."
    described = [each["description"] for each in spec.parameters["properties"].values()]
    assert described == ["Where to look.", "How far ahead.", "C or F."]
    assert spec.parameters["required"] == ["city"]


def test_every_kind_of_callable_can_be_a_tool():
    class Shop:
        def __init__(self, stock):
            self.stock = stock

        @tool
        def decorated(self, n: int) -> int:
            return self.stock + n

        def plain(self, n: int) -> int:
            return self.stock + n

        def __call__(self, n: int) -> int:
            return self.stock + n

    class CountUp(Tool):
        """Counts up."""

        async def run(self, n: int) -> int:
            return 10 + n

    class CrewAIStyle(Tool):
        name: str = "Count up, please"
        description: str = "Counts."

        def _run(self, n: int) -> int:
            return 10 + n

    async def later(n: int, /) -> int:
        await asyncio.sleep(0)
        return 10 + n

    def with_key(n: int, key: int) -> int:
        return key + n

    partial = tool(functools.partial(with_key, key=10))
    others = [
        Shop(10).decorated,
        Shop(10).plain,
        Shop(10),
        CountUp(),
        CrewAIStyle(),
        later,
        partial,
    ]
    assert [trace_of(each, {"n": "1"}).output for each in others] == ["11"] * 7
    assert (CountUp().spec.name, CountUp().spec.description) == ("count_up", "Counts up.")
    assert CrewAIStyle().spec.name == "count_up_please"
    assert list(partial.spec.parameters["properties"]) == ["n"]


def test_hints_in_quotes_may_name_local_types():
    @dataclass
    class Point:
        x: int

    @tool("x of")
    def x_of(point: "Point") -> int:
        return point.x

    assert trace_of(x_of, {"point": {"x": 3}}).output == "3"


@pytest.mark.interop
def test_pydantic_models_work_as_parameters_and_as_args_schema():
    pydantic = pytest.importorskip("pydantic")

    class Order(pydantic.BaseModel):
        item: str = pydantic.Field(description="What to buy.")
        count: int = pydantic.Field(1, gt=0)

    def buy(order: Order):
        return order

    flat = tool(lambda item, count: f"{count} {item}", name="flat", args_schema=Order)
    assert trace_of(buy, {"order": {"item": "ink"}}).output == '{"item": "ink", "count": 1}'
    assert trace_of(flat, {"item": "ink"}).output == "1 ink"
    assert "count" in trace_of(flat, {"item": "ink", "count": 0}).output


def test_a_tool_is_still_a_function_for_a_unit_test():
    @tool
    def greet(ctx: ToolContext[dict], name: str) -> str:
        ctx.warn("informal")
        ctx.add_fact(Fact(f"{name} exists"))
        return f"{ctx.deps['greeting']}, {name}"

    context = ToolContext(deps={"greeting": "Hi"})
    assert greet(context, "Ann") == greet.run(ctx=context, name="Ann") == "Hi, Ann"
    assert context.warnings[0] == "informal"
    assert context.added_facts[0].claim == "Ann exists"


def test_deps_reach_the_tool_and_never_the_model():
    @tool
    def whoami(ctx: ToolContext) -> str:
        return f"{len(ctx.deps)} {ctx.owner} {ctx.run_id} {ctx.task} {ctx.agent} {ctx.inputs['x']}"

    llm = MockLLM([ToolCall("whoami", {"ctx": "mine"}), ToolCall("whoami"), "ok"])
    result = crew_of(llm, [whoami]).kickoff({"x": 1}, deps="hunter2", owner="ann", run_id="r1")
    assert [trace.failed for trace in result.tool_traces] == [True, False]
    assert result.tool_traces[1].output == "7 ann r1 Task 1 Clerk 1"
    assert whoami.spec.parameters["properties"] == {}
    assert "hunter2" not in repr(llm.requests)


@both_modes
def test_traces_are_the_same_in_both_modes(native):
    tools, _ = spied_tools()
    llm = MockLLM([ToolCall("add", {"a": "1", "b": 2}), ToolCall("add", {"a": 1}), "3"], native)
    good, bad = crew_of(llm, tools).kickoff().tasks_output[0].tool_traces
    assert (good.tool, good.arguments, good.output, good.failed) == (
        "add",
        {"a": 1, "b": 2},
        "3",
        False,
    )
    assert good.duration > 0
    assert bad.failed
    assert 'missing required property "b"' in bad.output


def broken():
    raise KeyError("secret-table")


@pytest.mark.parametrize(
    ("on_error", "told"),
    [
        (None, "The tool broken failed: KeyError"),
        ("Try later.", "Try later."),
        (lambda error: type(error).__name__, "KeyError"),
    ],
)
def test_a_failure_goes_back_to_the_model_in_the_words_the_user_chose(on_error, told):
    llm = MockLLM([ToolCall("broken"), "sorry"], native_tools=True)
    result = crew_of(llm, [tool(broken, on_error=on_error)]).kickoff()
    assert (result.raw, last_told(llm)) == ("sorry", told)
    assert llm.requests[1].messages[-1].failed


def test_tool_error_is_told_as_it_is_and_a_raising_handler_fails_the_task():
    def refuse():
        raise ToolError("Ask for a smaller refund.")

    def reraise(error):
        raise error

    assert trace_of(refuse, {}).output == "Ask for a smaller refund."
    with pytest.raises(CrewError, match="broken") as caught:
        trace_of(tool(broken, on_error=reraise), {})
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize("error", [SystemExit(3), StopIteration(), TimeoutError()])
def test_no_exception_of_a_tool_escapes_or_hangs(error, caplog):
    def odd():
        raise error

    assert trace_of(odd, {}).failed
    assert type(error).__name__ in caplog.text


def test_a_tool_can_end_the_run_even_one_that_tolerates_failures():
    def halt():
        raise StopRun("Fraud suspected.")

    agent = Agent("A", llm=MockLLM(["first", ToolCall("halt")]), tools=[halt])
    with pytest.raises(StopRun, match="Fraud") as caught:
        Crew([agent], [Task("1"), Task("2"), Task("3")], fail_fast=False).kickoff(run_id="r")
    assert (caught.value.run_id, caught.value.partial.raw) == ("r", "first")


@both_modes
def test_result_as_answer_ends_the_task_with_the_whole_result(native):
    report = tool(lambda: "x" * 500, name="report", result_as_answer=True)
    crew = crew_of(MockLLM([ToolCall("report")], native), [report], agent={"max_tool_output": 50})
    assert crew.kickoff().raw == "x" * 500


def test_a_single_result_can_be_final_but_a_failure_never_is():
    def lookup(n: int):
        return ToolResult({"n": 1 / n}, final=n == 2)

    script = [ToolCall("lookup", {"n": n}) for n in (0, 1, 2)]
    assert crew_of(script, [lookup]).kickoff().raw == '{"n": 0.5}'


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


@both_modes
def test_a_timed_out_tool_is_in_doubt_and_withheld(native, release):
    started = []

    @tool(timeout=0.05)
    def send(ctx: ToolContext):
        started.append(ctx)
        release.wait()

    tools, _ = spied_tools()
    llm = MockLLM([ToolCall("send"), ToolCall("send"), "unsure"], native)
    result = crew_of(llm, [send, *tools]).kickoff()
    assert len(started) == 1
    assert started[0].cancelled
    assert "outcome is unknown" in llm.requests[1].messages[-1].content
    assert "send" not in [spec.name for spec in llm.requests[1].tools]
    assert "Action: send" not in llm.requests[1].messages[0].content
    assert len(result.warnings) == 1
    assert "unknown" in result.warnings[0]


def test_a_timed_out_idempotent_tool_may_run_again():
    attempts = []

    @tool(timeout=0.05, idempotent=True)
    async def fetch():
        attempts.append(1)
        await asyncio.sleep(60 if len(attempts) == 1 else 0)
        return "page"

    result = crew_of([ToolCall("fetch"), ToolCall("fetch"), "ok"], [fetch]).kickoff()
    assert [trace.failed for trace in result.tool_traces] == [True, False]
    assert result.warnings == []


def test_calls_overlap_only_where_the_tools_allow_it():
    meeting, log = threading.Barrier(2, timeout=5), []

    @tool(parallel=True)
    def read(n: int):
        meeting.wait()
        log.append("read")
        return n

    def write():
        log.append("write")

    calls = [ToolCall("read", {"n": 1}), ToolCall("read", {"n": 2}), ToolCall("write")]
    llm = MockLLM([calls + calls[:2], "ok"], native_tools=True)
    result = crew_of(llm, [read, write]).kickoff()
    assert log == ["read", "read", "write", "read", "read"]
    assert [trace.output for trace in result.tool_traces] == ["1", "2", "null", "1", "2"]


@pytest.mark.parametrize(("cache", "runs"), [(False, 6), (True, 4)])
def test_fault_12_caching_is_opt_in_and_lasts_for_one_run(cache, runs):
    tools, calls = spied_tools()
    script = [ToolCall("add", {"a": 1, "b": 2}), "a", ToolCall("add", {"b": "2", "a": 1})]
    agent = Agent(
        "A", llm=MockLLM([*script, ToolCall("add", {"a": 5, "b": 2}), "b"] * 2), tools=tools
    )
    crew = Crew([agent], [Task("1"), Task("2")], cache=cache)
    results = [crew.kickoff(), crew.kickoff()]
    assert len(calls) == runs
    assert [trace.cached for trace in results[1].tool_traces] == [False, cache, False]


def test_task_tools_replace_the_agents():
    (search, add), _ = spied_tools()
    for given, offered in (([add], ["add"]), ([], []), (None, ["search"])):
        llm = MockLLM(["ok"], native_tools=True)
        crew_of(llm, [search], task={"tools": given}).kickoff()
        assert [spec.name for spec in llm.requests[0].tools] == offered


class Empty(Tool):
    @tool
    def method(self): ...


def takes_a_socket(sock: threading.Event): ...
def takes_a_ghost(ghost: "Ghost"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (lambda: [broken, tool(broken, name="Broken")], "two tools named 'Broken'.*rename"),
        (lambda: [tool(broken, timout=1)], "Did you mean 'timeout'"),
        (lambda: [tool(broken, timeout=-1)], "above 0"),
        (lambda: [lambda: 1], "name="),
        (lambda: [Empty], r"Pass an instance: Empty\(\)"),
        (lambda: [Empty()], "needs a `run` method"),
        (lambda: [Empty.method], "from an instance"),
        (lambda: ["search"], "tools or functions"),
        (lambda: [takes_a_socket], "takes_a_socket.*sock"),
        (lambda: [tool(takes_a_ghost)], "Ghost"),
    ],
)
def test_a_mistake_in_a_tool_is_reported_before_any_model_call(tools, message):
    with pytest.raises(ConfigError, match=message):
        crew_of([], tools()).kickoff()


def test_a_tool_class_is_named_after_itself_unless_it_inherits_a_given_name():
    class ShopTool(Tool):
        def run(self) -> str:
            """Look it up."""
            return self.name

    class Stock(ShopTool):
        pass

    class FunctionPlot(ShopTool):
        pass

    class Price(ShopTool):
        name = "price"

    class FakePrice(Price):
        pass

    made = [Stock(), FunctionPlot(), FakePrice()]
    assert [each.spec.name for each in made] == ["stock", "function_plot", "price"]
    assert trace_of(made[1], {}).output == "function_plot"


@pytest.mark.parametrize("given", [lambda fact: fact, lambda fact: iter([fact])])
def test_a_result_takes_one_fact_or_any_iterable_of_them(given):
    def look() -> ToolResult:
        return ToolResult("ok", facts=given(Fact("Lamps cost 12.")))

    result = crew_of([ToolCall("look", {}), "done"], [look]).kickoff()
    assert [fact.claim for fact in result.facts] == ["Lamps cost 12."]


@pytest.mark.parametrize(("said", "calls"), [(True, 1), (Decision(True), 2)])
def test_a_rule_that_allows_a_call_does_not_repeat_it_when_it_is_in_doubt(said, calls, tmp_path):
    paid = []

    @tool(requires_approval=True)
    def pay() -> str:
        """Pay."""
        paid.append(1)
        if len(paid) % 2:
            raise OutcomeUnknown("No answer.")
        return "Paid."

    crew_of([ToolCall("pay"), "Done."], [pay]).kickoff(reviewer=lambda request: said)
    assert len(paid) == calls
    paid.clear()
    with SQLiteJournal(tmp_path / "runs.db") as journal, contextlib.suppress(RunPaused):
        crew = crew_of([ToolCall("pay"), "Done."], [pay], journal=journal)
        crew.kickoff(reviewer=lambda request: said)
        assert said is not True
    assert len(paid) == calls
