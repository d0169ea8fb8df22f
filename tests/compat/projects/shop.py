"""Tools of each kind, with hooks and an event listener."""

from pathlib import Path

from crewai import LLM, Agent, Crew, Task
from crewai.events import (
    BaseEventListener,
    CrewKickoffCompletedEvent,
    TaskCompletedEvent,
    crewai_event_bus,
)
from crewai.hooks import after_tool_call, before_tool_call
from crewai.tools import BaseTool, tool
from crewai_tools import FileReadTool, FileWriterTool
from pydantic import BaseModel, Field, PrivateAttr

calls, hooked, heard = [], [], []


class Address(BaseModel):
    city: str


class Order(BaseModel):
    product: str = Field(..., description="What to order.")
    count: int = 1
    to: Address


class PlaceOrder(BaseTool):
    name: str = "Place an Order"
    description: str = "Order a product."
    args_schema: type[BaseModel] = Order
    shop: str = "main"
    book: list = Field(default_factory=list)
    _number: int = PrivateAttr(default=100)

    def _run(self, product, count, to):
        self._number += 1
        self.book.append(product)
        calls.append([self.shop, product, count, to])
        return f"Order {self._number}"


class Receipt(BaseTool):
    name: str = "PrintReceipt"
    description: str = "Print the receipt."
    result_as_answer: bool = True

    async def _run(self, order: int) -> str:
        return f"Receipt {order + 0}"


@tool("Stock Level")
def stock(product: str, site: str = Field("north", description="A warehouse.")) -> str:
    """Units in stock."""
    calls.append([product, site])
    return "7 secret"


@before_tool_call(tools=["Stock Level"])
def in_lower_case(context):
    context.tool_input["product"] = context.tool_input["product"].lower()
    hooked.append([context.tool_name, context.agent.role, context.task.name])


@before_tool_call(agents=["Clerk"])
def no_gold(context):
    return context.tool_input.get("product") != "gold"


@after_tool_call(tools=["stock_level"])
def redact(context):
    return context.tool_result.replace("secret", "***")


class Listener(BaseEventListener):
    def setup_listeners(self, bus):
        bus.on(TaskCompletedEvent)(lambda _, event: heard.append(event.output.raw))
        bus.on(CrewKickoffCompletedEvent)(lambda _, event: heard.append(event.crew_name))


def main():
    Listener()
    Path("prices.txt").write_text("lamp 5\ndesk 9\nsofa 20\n")
    order = PlaceOrder(shop="web")
    clerk = Agent(
        role="Clerk",
        goal="Sell",
        backstory="Kind.",
        llm=LLM(model="openai/gpt-4o-mini", temperature=0.25),
        tools=[stock, order],
    )
    common = {"expected_output": "A word.", "agent": clerk}
    tasks = [
        Task(description="<sell> Sell lamps.", name="sell", **common),
        Task(description="<file> File it.", tools=[FileReadTool(), FileWriterTool()], **common),
        Task(description="<bill> Bill it.", tools=[Receipt()], **common),
    ]
    result = Crew(agents=[clerk], tasks=tasks).kickoff()
    crewai_event_bus.flush()
    direct = order.run(product="desk", count="2", to={"city": "Oslo"})
    return {
        "result": [result.raw, direct, order.book, Path("books/sales.txt").read_text()],
        "calls": calls,
        "hooked": hooked,
        "heard": sorted(heard),
    }
