"""Right and wrong lines, for `test_types.py` to give to the type checkers. It is never run.

Each line that ends in `# wrong` must get an error, and no other line may. After `# wrong:` stands
the only checker that can see the mistake.
"""

import functools
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict, assert_type

from crewai_py import (
    LLM,
    Agent,
    AgenticLoop,
    Conversation,
    Crew,
    CrewOutput,
    Event,
    Flow,
    Guardrail,
    HistoryPolicy,
    Hooks,
    Process,
    RunContext,
    Task,
    TaskOutput,
    ToolContext,
    ToolTrace,
    grounded,
    tool,
)
from crewai_py.evals import Judge
from crewai_py.flow import start
from crewai_py.knowledge import Knowledge
from crewai_py.llm import Anthropic, Bedrock, Fallback, Ollama, OpenAI, Request
from crewai_py.testing import MockLLM
from crewai_py.tools import FileReadTool


@dataclass
class Invoice:
    total: float


class Refusal(TypedDict):
    reason: str


class Shouter:
    def call(self, messages: list[dict[str, str]]) -> str:
        return messages[-1]["content"].upper()


def add(a: int, b: int) -> int:
    return a + b


@tool
def look_up(name: str, context: ToolContext) -> str:
    return name


def short(output: TaskOutput) -> bool:
    return len(output.raw) < 100


async def affordable(output: TaskOutput[Invoice], context: RunContext[float]) -> bool:
    return output.value.total < context.deps


def within(limit: int, output: TaskOutput) -> bool:
    return len(output.raw) < limit


def of_text(text: str) -> bool:
    return bool(text)


def watch(step: ToolTrace | TaskOutput) -> None: ...


agent = Agent("Clerk", llm="ollama/qwen3")
task = Task("Read it.", agent=agent, output_type=Invoice)
crew = Crew([agent], [task])


async def typed_answers(schema: dict[str, Any]) -> None:
    chat = Conversation(agent)
    assert_type(agent.kickoff("Hi", output_type=Invoice).value, Invoice)
    assert_type(agent.kickoff("Hi", response_format=list[Invoice]).value, list[Invoice])
    assert_type(agent.kickoff("Hi", output_type=Refusal).value["reason"], str)
    assert_type(agent.kickoff("Hi", output_type=Invoice, guardrails=[short]).value, Invoice)
    assert_type((await agent.kickoff_async("Hi", output_type=Invoice)).value, Invoice)
    assert_type(agent.kickoff_stream("Hi", output_type=Invoice).result.value, Invoice)
    assert_type(chat.send("Hi", output_type=Invoice).value, Invoice)
    assert_type((await chat.send_async("Hi", output_type=Invoice)).value, Invoice)
    assert_type(agent.kickoff("Hi").value, Any)
    assert_type(crew.kickoff().value, Any)
    print(agent.kickoff("Hi", output_type=schema).value["total"])
    print(agent.kickoff("Hi", output_type=Literal["yes", "no"]).value.upper())
    print(agent.kickoff("Hi", output_type=Annotated[int, "In cents."]).value + 1)
    print(agent.kickoff("Hi", output_type=Invoice | None).value)
    print(agent.kickoff("Hi", output_type=Invoice | Refusal).value)
    plain: CrewOutput = agent.kickoff("Hi", output_type=Invoice)
    stated: CrewOutput[Invoice] = crew.kickoff()
    print(plain.raw, stated.value.total)

    print(agent.kickoff("Hi", output_type=Invoice).value.totl)  # wrong
    print((await agent.kickoff_async("Hi", output_type=Invoice)).value.totl)  # wrong
    print(chat.send("Hi", output_type=Invoice).value.totl)  # wrong
    print(stated.value.totl)  # wrong
    agent.kickoff("Hi", output_typ=Invoice)  # wrong
    agent.kickoff("Hi", output_type=42)  # wrong


def models() -> None:
    for llm in ("ollama/qwen3", LLM("ollama/qwen3"), MockLLM(), Shouter(), None):
        Crew([Agent("Clerk", llm=llm)], llm=llm).kickoff(llm=llm)
    LLM("anthropic/a", temperature=1, thinking=True)
    LLM("bedrock/a", region_name="eu-west-1")
    Bedrock("a", base_url="http://localhost", api_key="k", max_tokens=9)
    Fallback("openai/a", OpenAI("b", api="responses"), Shouter())
    agent.llm = MockLLM()
    print(agent.llm.requests, crew.llm.model)

    Agent("Clerk", llm=42)  # wrong
    Crew(llm=42)  # wrong
    Crew(manager_llm=42)  # wrong
    Crew(planning_llm=42)  # wrong
    crew.kickoff(llm=42)  # wrong
    crew.test(eval_llm=42)  # wrong
    agent.kickoff("Hi", llm=42)  # wrong
    Guardrail("Be brief.", llm=42)  # wrong
    HistoryPolicy(llm=42)  # wrong
    Fallback("openai/a", 42)  # wrong
    Judge(42)  # wrong
    LLM("openai/a", temprature=1)  # wrong
    LLM("openai/a", temperature="hot")  # wrong
    OpenAI("a", temprature=1)  # wrong
    OpenAI("a", thinking=True)  # wrong
    Anthropic("a", temprature=1)  # wrong
    Bedrock("a", temprature=1)  # wrong
    Ollama("a", temprature=1)  # wrong


def tools() -> None:
    functions, made, both = [add, of_text], [look_up, FileReadTool(".")], [add, look_up]
    Agent("Clerk", tools=both)
    Agent("Clerk", tools=functions)
    Agent("Clerk", tools=made)
    Agent("Clerk", tools=[add, look_up, FileReadTool("."), agent, Knowledge(texts=["Bees hum."])])
    print(agent.tools[0].name)
    tool(add, enabled=lambda context: context.deps, requires_approval=lambda a: a > 9)

    Agent("Clerk", tools=[42])  # wrong
    Agent("Clerk", tools=["add"])  # wrong
    Agent("Clerk", tools=[add, 42])  # wrong: pyright
    Task("Add.", tools=[42])  # wrong
    tool(add, idempotent="no")  # wrong
    tool(add, enabled=lambda context: context.dps)  # wrong
    look_up(42, ToolContext())  # wrong


def choices() -> None:
    Agent("Clerk", tool_mode="native", on_max_iter="accept", loop=AgenticLoop(evaluator=crew))
    Crew(process="hierarchical", on_max_reviews="accept", on_shared_file="replace")
    Crew(process=Process.sequential).reset_memories("knowledge")

    Agent("Clerk", tool_mode="nativ")  # wrong
    Agent("Clerk", on_max_iter="acept")  # wrong
    Crew(process="hierarchial")  # wrong
    Crew(on_max_reviews="acept")  # wrong
    Crew(on_shared_file="overwrite")  # wrong
    crew.reset_memories("knowlege")  # wrong
    Task("Add.", human_input="no")  # wrong
    Task("Add.", human_inptu=True)  # wrong
    AgenticLoop(evaluator="Reviewer")  # wrong


def events(event: Event) -> None:
    print(event.type == "task_completed", event.type.endswith("_failed"))
    print([each.text for each in crew.kickoff_stream() if each.type in ("token", "reasoning")])

    print(event.type == "task_complete")  # wrong
    print([each.text for each in crew.kickoff_stream() if each.type == "tokn"])  # wrong
    Crew(on_event=lambda each: each.tpye)  # wrong
    crew.kickoff(on_event=lambda each: each.type == "tool_startd")  # wrong


def callbacks(outputs: list[TaskOutput]) -> None:
    Task("Add.", output_type={"type": "object"}, guardrail=lambda out: out.value["total"])
    Task("Add.", guardrail=lambda out: out.value.total, output_type=Invoice)
    agent.kickoff("Hi", guardrails=[lambda out: out.value.total], output_type=Invoice)
    agent.kickoff("Hi", guardrails=[lambda out: out.value["total"]], output_type={"type": "object"})
    Task("Add.", guardrails=[short, affordable, "Be brief.", grounded(), lambda out: out.raw])
    Task("Add.", guardrails=[lambda out: out.raw, lambda out, context: context.deps])
    Task("Add.", guardrail=affordable, output_type=Invoice, callback=outputs.append)
    Task("Add.", guardrail=functools.partial(within, 100), callback=print)
    Task("Add.", guardrail=lambda out, context: context.deps, callback=lambda out: out.value.any)
    Task("Add.", condition=lambda last: last.raw, callback=lambda out, n=3: out.raw[:n])
    tasks = [Task("Add.", output_type=Invoice, guardrail=short)]
    tasks.append(Task("Refuse.", output_type=Refusal))
    task.guardrail = short
    HistoryPolicy(keep=lambda result: result.answers.name == "read_plan")
    Hooks(before_tool=lambda call, context: call.name, after_tool=lambda trace: trace.output)
    Agent("Clerk", step_callback=watch, instructions=lambda context: context.deps)
    Crew(task_callback=lambda out, context: out.raw, reviewer=lambda pending: pending.kind)
    Crew(before_kickoff_callbacks=[lambda inputs: inputs | {"year": 2026}], step_callback=print)

    Task("Add.", guardrail=lambda out: out.rwa)  # wrong
    Task("Add.", guardrail=lambda out, context: out.rwa)  # wrong
    Task("Add.", output_type=Invoice, guardrail=lambda out: out.value.totl)  # wrong
    Task("Add.", output_type=Refusal, guardrail=affordable)  # wrong
    Task("Add.", callback=lambda out: out.rwa)  # wrong
    Task("Add.", condition=lambda last: last.rwa)  # wrong
    Guardrail(lambda out: out.rwa)  # wrong
    Hooks(before_model=lambda request: request.mesages)  # wrong
    Hooks(after_model=lambda reply: reply.txt)  # wrong
    Hooks(before_tool=lambda call: call.nmae)  # wrong
    Hooks(after_tool=lambda trace, context: trace.ouput)  # wrong
    Agent("Clerk", instructions=lambda context: context.dps)  # wrong
    crew.kickoff_for_each([], on_row=lambda row: row.stauts)  # wrong
    Task("Add.", guardrail=of_text)  # wrong
    Task("Add.", guardrails=[of_text])  # wrong
    Hooks(before_model=short)  # wrong
    Crew(task_callback=of_text)  # wrong
    Crew(step_callback=short)  # wrong
    Crew(reviewer=short)  # wrong
    Task("Add.", guardrails=[lambda out: out.rwa])  # wrong: pyright
    agent.kickoff("Hi", guardrails=[lambda out: out.rwa])  # wrong: pyright
    Crew(task_callback=lambda out: out.rwa)  # wrong: pyright
    Crew(task_callback=lambda out, context: context.dps)  # wrong: pyright
    Crew(after_kickoff_callbacks=[lambda result: result.rwa])  # wrong: pyright
    Crew(reviewer=lambda pending: pending.knd)  # wrong: pyright


def count_messages(request: Request) -> None:
    print(len(request.messages))


Hooks(before_model=count_messages)


class Billing(Flow[Invoice]):
    @start()
    def begin(self) -> None:
        print(self.state.total, self.ask("Why?").upper(), self.ask("Which?", Invoice).total)

        print(self.state.totl)  # wrong
        print(self.ask("Which?", Invoice).totl)  # wrong


class Untyped(Flow): ...


Billing(reviewer=lambda pending: True).kickoff(llm=MockLLM())
Billing(verbose="no")  # wrong
Billing().kickoff(llm=42)  # wrong
