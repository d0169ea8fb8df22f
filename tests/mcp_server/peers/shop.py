"""Our server, for the SDK's clients: `shop.py JOURNAL stdio | own | uvicorn | fastapi [PORT]`."""

import asyncio
import sys
from dataclasses import dataclass

from crewai_py import Agent, Crew, Flow, Task, ToolError, tool
from crewai_py.flow import start
from crewai_py.journal import SQLiteJournal
from crewai_py.mcp import MCPApp
from crewai_py.testing import MockLLM
from crewai_py.tools import ToolResult

story = []


@dataclass
class Review:
    stars: int
    tags: list[str]


def stock(product: str) -> int:
    print("A stray print.")
    if product != "lämp":
        raise ToolError("No such product.")
    return 3


def photo() -> ToolResult:
    return ToolResult("A lamp.", images=[b"\x89PNG\r\n\x1a\n"])


@tool(requires_approval=True)
def refund(amount: int) -> str:
    story.append(f"refunded {amount}")
    return "Refunded."


async def wait():
    try:
        await asyncio.Event().wait()
    finally:
        story.append("cancelled")


def history() -> list[str]:
    return story


class Order(Flow):
    @start()
    def price(self):
        return 12 * self.ask("How many?", int)


critic = Agent("Critic", llm=MockLLM(lambda request: Review(4, ["bright"])))
review = Crew([critic], [Task("Review {product}.", output_type=Review)], name="review")
journal, how, *port = sys.argv[1:]
app = MCPApp(
    [stock, photo, refund, wait, history, review, Order],
    name="shop",
    journal=SQLiteJournal(journal),
    ask_caller=True,
    tokens={"secret": "ann"},
)

if how == "stdio":
    app.serve_stdio()
elif how == "own":
    app.serve(port=int(port[0]))
else:
    import fastapi
    import uvicorn

    outer = fastapi.FastAPI()
    outer.mount("/shop", app)
    served = outer if how == "fastapi" else app
    uvicorn.run(served, host="127.0.0.1", port=int(port[0]), lifespan="on")
