"""A server on the official Python SDK, of either generation: `sdk_server.py TRANSPORT [PORT]`."""

import os
import sys
from typing import Literal

import anyio
from pydantic import BaseModel

transport, *ports = sys.argv[1:]
address = {"host": "127.0.0.1", "port": int(ports[0])} if ports else {}
try:
    from mcp.server.mcpserver import Context, Image, MCPServer

    server = MCPServer("shop")
except ImportError:
    from mcp.server.fastmcp import Context, FastMCP, Image

    server, address = FastMCP("shop", **address), {}

cancelled = []


class Line(BaseModel):
    product: Literal["lamp", "desk"]
    units: int


class Total(BaseModel):
    units: int


@server.tool()
def total(lines: list[Line]) -> Total:
    """Add up an order."""
    return Total(units=sum(line.units for line in lines))


@server.tool()
async def count(to: int, context: Context) -> str:
    for done in range(1, to + 1):
        await context.report_progress(done, to, f"at {done}")
    await anyio.sleep(0.1)
    return "counted"


@server.tool()
def picture() -> Image:
    return Image(data=b"\x89PNG\r\n\x1a\n-pixels", format="png")


@server.tool()
def fail() -> str:
    raise ValueError("Out of stock.")


@server.tool()
async def wait(context: Context) -> str:
    try:
        await context.report_progress(0)
        await anyio.sleep(60)
    except anyio.get_cancelled_exc_class():
        cancelled.append(True)
        raise
    return "waited"


@server.tool()
def cancellations() -> int:
    return len(cancelled)


@server.tool()
def die() -> str:
    os._exit(3)


@server.resource("shop://hours")
def hours() -> str:
    return "9 to 5"


@server.resource("shop://stock/{product}")
def stock(product: str) -> str:
    return f"7 of {product}"


@server.prompt()
def greet(name: str) -> str:
    return f"Greet {name}."


server.run(transport, **address)
