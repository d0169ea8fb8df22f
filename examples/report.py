"""Two agents with tools read a text or CSV file, and write report.md about it.

    python3 -m examples.report [FILE]

It uses the model that MODEL or an API key names, else a running Ollama, else a mock.
"""

import argparse
import re
import sys
import textwrap
import unicodedata
from collections import Counter
from pathlib import Path

if not __package__:  # Run as a file, in a clone that is not installed.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from crewai_py import Agent, BaseLLM, Crew, CrewError, Hooks, ModelError, Task, TaskOutput, tool
from crewai_py.llm import Ollama, Request, default_llm
from crewai_py.testing import MockLLM, ToolCall
from crewai_py.tools import FileReadTool

SAMPLE = Path(__file__).parent / "data" / "reviews.csv"
REPORT = Path("report.md")
MAX_BYTES = 10_000_000


def whole_text(file: Path) -> str:
    return FileReadTool(file.parent, max_chars=MAX_BYTES)(file.name)


def used_a_tool(output: TaskOutput) -> bool | tuple[bool, str]:
    """A guardrail: an answer written without looking at the file is sent back."""
    return any(not t.failed for t in output.tool_traces) or (False, "Call your tool first.")


def report_crew(file: Path, llm: BaseLLM) -> Crew:
    def count_words(path: str) -> str:
        """Count the lines and words of a file."""
        text = whole_text(file.parent / path)
        lines = sum(1 for line in text.splitlines() if line.strip())
        words = re.findall(r"\w+(?:[.'’]\w+)*", unicodedata.normalize("NFC", text).lower())
        common = Counter(word for word in words if len(word) > 3 and word.isalpha())
        listed = ", ".join(f"{word} ({count})" for word, count in common.most_common(5))
        return f"{lines} lines with text, {len(words)} words. Most common: {listed or 'none'}."

    def read_file(path: str) -> str:
        """Read the text of a file."""
        return FileReadTool(file.parent, max_chars=8_000)(path)

    # Small models do best with one thing to do at a time, so each result is a task's whole answer.
    count, read = (tool(each, result_as_answer=True) for each in (count_words, read_file))
    analyst = Agent(role="Analyst", goal="Measure files", tools=[count], max_iter=5)
    writer = Agent(role="Writer", goal="Report on files", tools=[read], max_iter=5)
    measure = Task(
        name="Figures",
        description="Count the lines and words of the file {name}.",
        agent=analyst,
        guardrail=used_a_tool,
    )
    look = Task(
        name="Contents",
        description="Read the text of the file {name}.",
        agent=writer,
        context=[],
        guardrail=used_a_tool,
    )
    write = Task(
        name="Report",
        description="Write a short report on what the file {name} says.",
        expected_output="A title, a summary in three sentences, and the figures.",
        agent=writer,
        tools=[],
        output_file=REPORT,
    )
    # Whatever path a model asks for, it gets the named file and none of its neighbours.
    only_this_file = Hooks(before_tool=lambda call: call.arguments | {"path": file.name})
    return Crew(
        [analyst, writer], [measure, look, write], llm=llm, hooks=only_this_file, verbose=True
    )


def mock_llm(file: Path) -> MockLLM:
    """It calls each agent's tool, and then repeats the start of what it was told."""

    def reply(request: Request) -> ToolCall | str:
        if request.tools:
            return ToolCall(request.tools[0].name, {"path": file.name})
        told = request.messages[-1].content.partition("## Figures\n")[2]
        figures, _, text = told.rpartition("\n\nWrite a short")[0].partition("\n\n## Contents\n")
        opening = textwrap.indent("\n".join(text[:600].splitlines()[:5]), "    ")
        return f"# Report by the mock\n\n{figures}\n\nThe file begins:\n\n{opening}"

    return MockLLM(reply, native_tools=True)


def real_llm() -> BaseLLM | None:
    if llm := default_llm():
        return llm
    try:
        return next(map(Ollama, Ollama.installed()), None)
    except ModelError:  # Ollama is not running.
        return None


def check(file: Path) -> None:
    """Refuse a file that no report can come of, before any model is called."""
    if not file.is_file():
        sys.exit(f"Error: there is no file {file}. Name a text or CSV file.")
    if file == REPORT.resolve():
        sys.exit(f"Error: the report would replace {file}. Rename that file first.")
    if file.stat().st_size > MAX_BYTES:
        sys.exit(f"Error: {file} is over {MAX_BYTES:,} bytes. Name a smaller file.")
    if whole_text(file).strip() in ("", "[The file is empty.]"):
        sys.exit(f"Error: {file} is empty. Name a file with some text in it.")


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # Not every console can show every character.
    parser = argparse.ArgumentParser(description="Write report.md about a text or CSV file.")
    parser.add_argument("file", nargs="?", type=Path, default=SAMPLE)
    try:
        file = parser.parse_args().file.resolve()
        check(file)
        if llm := real_llm():
            print(f"Model: {llm!r}")
        else:
            print("Model: a mock, since no key, MODEL or Ollama was found. The tools are real.")
        result = report_crew(file, llm or mock_llm(file)).kickoff({"name": file.name})
    except (CrewError, OSError) as error:
        sys.exit(f"Error: {error}")
    print(f"\n{result.raw}\n", *result.warnings, f"Saved as {REPORT}.", sep="\n")


if __name__ == "__main__":
    main()
