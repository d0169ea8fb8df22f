"""Draws the manual's picture of a report: `python3 -m tests.observe.report_picture`.

It needs Chromium, and `pngquant` to make the file small. The replies and their delays are scripted.
"""

import asyncio
import subprocess
import tempfile
import time
from pathlib import Path

from crewai_py import Agent, Crew, Task, Usage, tool
from crewai_py.llm import Reply
from crewai_py.observe import RunReport
from crewai_py.testing import MockLLM, ToolCall
from tests.support.browser import chromium
from tests.support.shared import ROOT

LETTER = (
    "Dear Ms Okafor, we are sorry that your desk lamp arrived broken. You are due a full refund of "
    "89 euros for order A-1042,\nand there is no need to send the lamp back."
)


@tool
def find_order(order: str) -> str:
    """An order's goods, price and delivery."""
    time.sleep(0.5)
    return "Desk lamp, 89 euros, delivered on 3 March."


@tool
def search_policy(query: str) -> str:
    """Passages of the returns policy."""
    time.sleep(0.8)
    return "Goods that arrive broken are refunded in full, with no return."


def names_the_amount(output):
    return True if "89" in output.raw else (False, "Say how much the refund is.")


def reply(said, seconds, prompt, completion):
    async def answer(request):
        await asyncio.sleep(seconds)
        content = {"text": said} if isinstance(said, str) else {"tool_calls": [said]}
        usage = Usage(prompt_tokens=prompt, completion_tokens=completion, successful_requests=1)
        return Reply(**content, usage=usage)

    return answer


def run():
    script = {
        "Look up the order": [
            reply(ToolCall("find_order", {"order": "A-1042"}), 0.8, 412, 21),
            reply("A desk lamp for 89 euros, delivered on 3 March.", 0.9, 468, 19),
        ],
        "Check the policy": [
            reply(ToolCall("search_policy", {"query": "arrived broken"}), 0.7, 398, 18),
            reply("A full refund is due, with no return.", 1.2, 655, 14),
        ],
        "Write the reply": [
            reply("Dear Ms Okafor, we are sorry. You are due a refund.", 1.3, 540, 48),
            reply(LETTER, 1.6, 621, 63),
        ],
    }
    clerk = Agent("Clerk", tools=[find_order, search_policy])
    tasks = [
        Task("Find order {order}.", agent=clerk, name="Look up the order", async_execution=True),
        Task("What is due?", agent=clerk, name="Check the policy", async_execution=True),
        Task("Reply.", agent=Agent("Writer"), name="Write the reply", guardrail=names_the_amount),
    ]
    llm = MockLLM(script, native_tools=True, price=(3, 15))
    crew = Crew(tasks=tasks, name="Customer support", llm=llm)
    return crew.kickoff({"order": "A-1042"})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        browser.open(RunReport(run()).save(f"{folder}/run.html"))
        browser.devtools("Emulation.setScrollbarsHidden", hidden=True)
        bottom = "return document.querySelector('.timeline').getBoundingClientRect().bottom"
        size = {"width": 1100, "height": round(browser.run(bottom)) + 16, "mobile": False}
        browser.devtools("Emulation.setDeviceMetricsOverride", **size, deviceScaleFactor=2)
        browser.screenshot(whole := Path(folder, "whole.png"))
        subprocess.run(["pngquant", "-f", "-o", ROOT / "docs/report.png", "64", whole], check=True)
