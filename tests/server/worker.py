"""A server process for the tests: python -m tests.server.worker HOST JOURNAL PORT FOLDER"""

import asyncio
import sys
from pathlib import Path

from crewai_py import Agent, Crew, Task, tool
from crewai_py.server import create_app
from crewai_py.testing import MockLLM, ToolCall
from tests.server.support import REVIEWERS, TOKENS, journal_at, refunds, uvicorn_folder

host, where, port, folder = sys.argv[1:]


@tool
def pay() -> str:
    """Pay, once."""
    with Path(folder, "paid").open("a") as file:
        file.write(f"{port}\n")
    return "Paid."


async def reply(request):
    if request.tools and request.messages[-1].role != "tool":
        return ToolCall("pay", {})
    Path(folder, "waiting").touch()
    while not Path(folder, "go").exists():
        await asyncio.sleep(0.02)
    return f"Finished on {port}."


llm = MockLLM(reply, native_tools=True)
crews = {"pay": Crew([Agent("Payer", tools=[pay])], [Task("Pay.")]), "refund": refunds([])}
app = create_app(
    journal=journal_at(where, lease_seconds=3),
    tokens=TOKENS,
    reviewers=REVIEWERS,
    defined_crews=True,
    crews=crews,
    llm=llm,
    shutdown_timeout=0.1,
)
if host == "uvicorn":
    sys.path.append(uvicorn_folder())
    import uvicorn

    uvicorn.run(app, port=int(port), log_level="warning")
else:
    app.serve(port=int(port))
