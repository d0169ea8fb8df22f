"""A tool and a crew, served over MCP.

With no argument, it serves on a free port, calls itself and ends. For a real client:

    python3 -m examples.mcp_server stdio    # as the command in the client's settings
    python3 -m examples.mcp_server http     # at http://127.0.0.1:8000/mcp
"""

import sys
from dataclasses import dataclass

from crewai_py import Agent, Crew, Task, ToolError
from crewai_py.mcp import MCPApp, MCPServerHTTP
from crewai_py.testing import MockLLM

INVENTORY = {"lamp": 12, "desk": 3}


@dataclass
class Advert:
    headline: str
    body: str


def stock(product: str) -> int:
    """Units of a product in stock."""
    if product not in INVENTORY:
        raise ToolError(f"There is no such product. The products: {', '.join(INVENTORY)}.")
    return INVENTORY[product]


# For a real model, write llm="ollama/qwen3" or the like.
writer = Agent("Copywriter", llm=MockLLM(lambda _: Advert("Made to last", "A mock wrote this.")))
task = Task("Write an advert for our {product}, aimed at {audience}.", output_type=Advert)

app = MCPApp(
    {"stock": stock, "write_advert": Crew([writer], [task])},
    name="shop",
    descriptions={"write_advert": "Writes a short advert for a product."},
)


def try_it_out():
    with app.serving() as url:
        shop = MCPServerHTTP(url=f"{url}/mcp")
        for each in shop.list_tools():
            print(f"{each.name}({', '.join(each.spec.parameters['properties'])})")
        print("Lamps:", shop.call_tool("stock", {"product": "lamp"}).text)
        advert = shop.call_tool("write_advert", {"product": "lamp", "audience": "students"})
        print("Advert:", advert.value)


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            try_it_out()
        case ["stdio"]:
            app.serve_stdio()
        case ["http"]:
            app.serve()
        case _:
            sys.exit(__doc__)
