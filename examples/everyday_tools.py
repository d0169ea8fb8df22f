"""An agent reads an order, adds it up and writes an invoice, with the tools in the box.

The model is scripted, so this needs no key. The tools are real. For a real model, pass
`llm="ollama/qwen3"` or the like.
"""

import tempfile
from pathlib import Path

from crewai_py import Agent, Crew, Task
from crewai_py.testing import MockLLM, ToolCall
from crewai_py.tools import CalculatorTool, FileListTool, FileReadTool, FileWriteTool

llm = MockLLM(
    [
        ToolCall("file_list", {}),
        ToolCall("file_read", {"path": "../payroll.csv"}),  # Refused: it is outside the folder.
        ToolCall("file_read", {"path": "order.csv"}),
        ToolCall("calculator", {"expression": "3 × 19.99 + 2 × 1,249.50"}),
        ToolCall("file_write", {"path": "invoice.txt", "content": "Total: 2558.97"}),
        "The order comes to 2558.97. The invoice is in invoice.txt.",
    ]
)

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "order.csv").write_text("item,count,price\nlamp,3,19.99\ndesk,2,1249.50\n")
    files = [FileListTool(folder), FileReadTool(folder), FileWriteTool(folder)]
    clerk = Agent(role="Clerk", goal="Bill orders", llm=llm, tools=[*files, CalculatorTool()])
    bill = Task(
        description="Add up the order in the folder, and write the total to invoice.txt.",
        expected_output="The total.",
        agent=clerk,
    )
    result = Crew(agents=[clerk], tasks=[bill]).kickoff()

    for trace in result.tasks_output[0].tool_traces:
        print(f"{trace.tool} {'failed' if trace.failed else 'gave'} {trace.output!r}")
    print(result.raw)
    print("invoice.txt:", Path(folder, "invoice.txt").read_text())
