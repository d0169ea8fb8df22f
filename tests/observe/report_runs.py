"""Runs to report on. Each takes kickoff options, and gives the result or the error."""

import asyncio
import itertools

from crewai_py import Agent, Crew, CrewError, Fact, Flow, ModelError, Task, tool
from crewai_py.flow import listen, start
from crewai_py.journal import Decision
from crewai_py.testing import MockLLM, ToolCall

MARKUP = '</pre></title><script>document.title="owned"</script><img src=x>"\'&amp; <b>bold</b>'


def outcome(runner, inputs=None, **options):
    try:
        return runner.kickoff(inputs, **options)
    except Exception as error:
        return error


def after(seconds, reply):
    async def later(request):
        await asyncio.sleep(seconds)
        return reply

    return later


def parallel(pace=0.0, **options):
    @tool
    async def price(market: str) -> Fact:
        """The price of honey in a market."""
        await asyncio.sleep(2 * pace)
        if market == "Mars":
            raise LookupError("no such market")
        return Fact(
            f"Honey costs 9 euros in {market}.", "Market board", "https://example.com/honey"
        )

    def asks(market, slow):
        return after(slow * pace, ToolCall("price", {"market": market}))

    replies = {
        "France": [asks("France", 2), after(3 * pace, "Dear in France.")],
        "Spain": [asks("Mars", 1), asks("Spain", 2), after(4 * pace, "Cheap in Spain.")],
        "Italy": [ToolCall("prize", {}), asks("Italy", 3), after(pace, "Fair in Italy.")],
        "Advice": [after(4 * pace, "Sell in France, and buy in Spain.")],
    }
    llm = MockLLM(replies, native_tools=True, model="qwen3:8b")
    analyst = Agent("Analyst", "Find prices", llm=llm, tools=[price])
    writer = Agent("Writer", "Give advice", llm=llm)
    tasks = [
        Task(
            f"Price {{good}} in {name}.", "A line.", agent=analyst, name=name, async_execution=True
        )
        for name in ("France", "Spain", "Italy")
    ]
    tasks.append(Task("Say where to sell.", "A line.", agent=writer, name="Advice"))
    return outcome(Crew([analyst, writer], tasks, name="Honey"), {"good": "honey"}, **options)


def failed(last=None, **options):
    @tool
    def stock(product: str) -> int:
        """Units in stock."""
        return 12

    last = last or ModelError("The server is overloaded (HTTP 503).")
    llm = MockLLM({"Count": [ToolCall("stock", {"product": "lamps"}), "Twelve."], "Order": [last]})
    clerk = Agent("Clerk", "Keep the shelves full", llm=llm, tools=[stock])
    tasks = [Task("Count the lamps.", name="Count"), Task("Order more lamps.", name="Order")]
    return outcome(Crew([clerk], tasks, name="Stock"), **options)


def rejected(**options):
    def has_figure(output):
        return False, "Give a figure."

    clerk = Agent("Clerk", llm=MockLLM(["Many.", "Lots."]))
    task = Task("Count.", name="Count", guardrail=has_figure, guardrail_max_retries=1)
    return outcome(Crew([clerk], [task]), **options)


def paused(**options):
    @tool(requires_approval=True)
    def refund(order: str, amount: int) -> str:
        """Pay money back."""
        return "Refunded."

    def reply(request):
        done = request.messages[-1].role == "tool"
        return "Settled." if done else ToolCall("refund", {"order": "A7", "amount": 250})

    support = Agent("Support", llm=MockLLM(reply, native_tools=True), tools=[refund])
    return outcome(Crew([support], [Task("Settle A7.", name="Settle")], name="Refunds"), **options)


def long(steps=1000, **options):
    """One task, whose last model call fails."""
    turns = itertools.count(1)

    @tool
    async def read(page: int) -> str:
        """Read a page."""
        if page % 97 == 0:
            raise TimeoutError("the archive is busy")
        return f"Page {page} says nothing new."

    def reply(request):
        turn = next(turns)
        return (
            ToolCall("read", {"page": turn}) if turn <= steps // 2 else ModelError("Out of credit.")
        )

    reader = Agent("Reader", llm=MockLLM(reply, native_tools=True), tools=[read], max_iter=steps)
    return outcome(Crew([reader], [Task("Read it all.", name="Read")], name="Archive"), **options)


def chain(tasks, **options):
    """Each prompt holds all the answers before it."""
    writer = Agent("Writer", llm=MockLLM(lambda request: f"{request.task} is done. " * 20))
    return outcome(Crew([writer], [Task(f"Write part {n}.") for n in range(tasks)]), **options)


def flow(**options):
    llm = MockLLM(["Bees.", "A poem on bees."])

    class Poem(Flow):
        @start()
        def choose(self):
            return llm.call("Name a topic.")

        @listen(choose)
        def write(self, topic):
            return Agent("Poet", llm=llm).kickoff(f"Write on {topic}").raw

        @listen(write)
        def publish(self):
            return {}["printer"]

    return outcome(Poem(), **options)


def hostile(**options):
    """Markup in every text that a user, a model or a tool supplies."""

    @tool(requires_approval=True)
    def echo(text: str) -> Fact:
        """Say it back."""
        return Fact(text, MARKUP, f"javascript:{MARKUP}")

    def refuse(output, context):
        context.warn(MARKUP)
        return False, MARKUP

    def reviewer(request):
        return Decision(True, by=MARKUP, feedback=MARKUP)

    calls = [ToolCall("echo", {"text": MARKUP}), ToolCall(MARKUP, {MARKUP: MARKUP})]
    replies = [calls, f"{MARKUP} \x00 \ud83d", CrewError(MARKUP)]
    llm = MockLLM(replies, native_tools=True, model=MARKUP)
    agent = Agent(MARKUP, MARKUP, llm=llm, tools=[echo])
    crew = Crew([agent], [Task(MARKUP, name=MARKUP, guardrail=refuse)], name=MARKUP)
    return outcome(crew, {MARKUP: MARKUP}, reviewer=reviewer, **options)
