"""Three agents read a document or a table, and write a report on it.

    python3 -m examples.report [FILE]

It uses the model that MODEL or an API key names, else a running Ollama, else a mock. Each report
gets a folder of its own under reports/. After Ctrl-C or an error, the same command goes on.
"""

import argparse
import hashlib
import logging.handlers
import re
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

if not __package__:  # Run as a file, in a clone that is not installed.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from crewai_py import (
    Agent,
    BaseLLM,
    ConfigError,
    Crew,
    CrewError,
    Flow,
    GuardrailError,
    ModelError,
    Task,
    TaskOutput,
    grounded,
    read_document,
    read_rows,
    tool,
)
from crewai_py.flow import listen, start
from crewai_py.journal import SQLiteJournal
from crewai_py.llm import Ollama, Request, default_llm
from crewai_py.observe import RunReport
from crewai_py.testing import MockLLM, ToolCall
from examples._tables import Table

SAMPLE = Path(__file__).parent / "data" / "reviews.csv"
PART_CHARS = 6_000  # About 1,500 tokens, which even a small model can take in.
# A part ends at a paragraph, or else at a line, or else at a word, or else anywhere.
ENDINGS = "|".join(
    rf".{{{PART_CHARS // 2},{PART_CHARS}}}{end}" for end in (r"\n\n", r"\n", " ", "")
)
PART = re.compile(rf".{{1,{PART_CHARS}}}\Z|{ENDINGS}", re.DOTALL)
# Asked for sentences, a small model joins separate points with a "because" of its own.
MAIN_POINTS = (
    "{text}\n\nWhat are the main points above? Give {length}, with a few words of the text for "
    "each point. Do not join or explain them."
)


@dataclass
class Source:
    """What there is to report on."""

    name: str
    parts: dict[str, str]
    """The texts that the reader takes one at a time, by title."""
    figures: str
    notes: list[str]
    """What was left out or assumed."""


@dataclass
class Findings:
    figures: str = ""
    sections: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Report(Flow[Findings]):
    def __init__(self, source: Source, journal: SQLiteJournal) -> None:
        super().__init__(Findings(notes=source.notes), journal=journal)
        self.source = source

    @start()
    def measure(self) -> None:
        @tool(result_as_answer=True, idempotent=True)  # No model copies the figures out.
        def table_figures() -> str:
            """Get the figures of the table."""
            return self.source.figures

        if self.source.figures:
            show("Working out the figures")
            analyst = Agent("Analyst", "Get a table's figures", tools=[table_figures])
            task = "Get the figures of the table."
            self.state.figures = analyst.kickoff(task, guardrails=[used_a_tool]).raw

    @listen(measure)
    def read(self) -> None:
        for number, (title, text) in enumerate(self.source.parts.items(), 1):
            show(f"Reading {number} of {len(self.source.parts)}: {title}")
            if answer := self.write(title, "Reader", text):
                self.state.sections[title] = answer

    @listen(read)
    def sum_up(self) -> str:
        if len(self.state.sections) + bool(self.state.figures) < 2:
            return ""
        show("Writing the summary")
        # A small model takes cells from the wrong rows of a table, and points from under the wrong
        # heading. So it gets the sentences above the tables, and a line for each section.
        lines = re.findall(r"(?m)^The average .*", self.state.figures)
        for title, text in self.state.sections.items():
            points = re.findall(r"(?m)^ *(?:[-*•] |\d+\. )?(\S.*?)\.?$", text)
            lines.append(f"{title}: {'; '.join(points)}.")
        findings = "\n".join(lines)
        while len(parts := PART.findall(findings)) > 1:  # Too much for one request.
            summaries = (self.write("A part of the summary", "Writer", x) for x in parts)
            findings = "\n\n".join(summaries).strip()
        return self.write("The summary", "Writer", findings)

    def write(self, title: str, role: str, text: str) -> str:
        """An answer with a figure that the text lacks is sent back, and in the end left out."""
        agent = Agent(role, "Report what a text says, and add nothing")
        checks = [is_short, grounded()]
        task = Task(MAIN_POINTS, name=title, guardrails=checks, guardrail_max_retries=2)
        # Asked for five points of a text that has fewer, a small model makes up the rest.
        length = "a list of at most five points" if len(text) > 1_000 else "a short list"
        try:
            return Crew([agent], [task]).kickoff({"text": text, "length": length}).raw
        except GuardrailError as error:
            self.state.notes.append(f"{title} was left out. {error.feedback}")
            return ""


def used_a_tool(output: TaskOutput) -> bool | tuple[bool, str]:
    return any(not trace.failed for trace in output.tool_traces) or (False, "Call your tool.")


def is_short(output: TaskOutput) -> bool | tuple[bool, str]:
    return len(output.raw) < PART_CHARS / 4 or (False, "The answer is too long.")


def show(message: str) -> None:
    print(message, file=sys.stderr)


def load(file: Path, max_parts: int, encoding: str | None, sheet: str | None) -> Source:
    # The readers log what they pass over, such as hidden rows or a scanned page.
    log = logging.handlers.BufferingHandler(capacity=sys.maxsize)
    logging.getLogger("crewai_py").addHandler(log)
    table, notes = None, []
    if file.suffix.lower() in (".csv", ".tsv", ".xlsx", ".xlsm"):
        try:
            rows = read_rows(file, encoding=encoding, sheet=sheet)
            table = Table(rows) if rows else None
        except ConfigError as error:
            notes.append(f"It was read as text, with no figures. {error}")
    texts = table.texts() if table else {"": read_document(file, encoding=encoding)}
    logging.getLogger("crewai_py").removeHandler(log)
    notes += [record.getMessage() for record in log.buffer]
    if not table and not texts[""].strip():
        raise ConfigError(f"{file.name} has no text. Name a file with something in it.")
    parts, unread = split(texts, max_parts)
    figures, assumed = (table.figures(), table.notes) if table else ("", [])
    return Source(file.name, parts, figures, [*notes, *assumed, *unread])


def split(texts: dict[str, str], max_parts: int) -> tuple[dict[str, str], list[str]]:
    """The parts to read, with as many of each text as of any other, and a note on the rest."""
    parts, notes = {}, []
    for name, text in texts.items():
        pieces = PART.findall(text)
        read = pieces[: max(1, max_parts // len(texts))]
        for number, piece in enumerate(read, 1):
            place = f"Part {number} of {len(pieces)}" if pieces[1:] else ""
            parts[", ".join(filter(None, [name, place])) or "Main points"] = piece.strip()
        if len(read) < len(pieces):
            notes.append(
                f"Of {name or 'the text'}, only the first {sum(map(len, read)):,} of {len(text):,} "
                f"characters were read. To read all, add --parts={len(pieces) * len(texts)}."
            )
    return parts, notes


def markdown(name: str, summary: str, findings: Findings) -> str:
    notes = "\n".join(f"- {note}" for note in findings.notes)
    sections = [("Figures", findings.figures), *findings.sections.items(), ("Notes", notes)]
    body = [f"## {title}\n\n{text}" for title, text in sections if text]
    return "\n\n".join(filter(None, [f"# Report on {name}", summary, *body])) + "\n"


def choose_model() -> BaseLLM:
    if llm := default_llm():
        return llm
    try:
        return Ollama(Ollama.installed()[0], temperature=0)
    except (ModelError, IndexError):  # Ollama is not running, or has no model.
        return MockLLM(mock_reply, native_tools=True)


def mock_reply(request: Request) -> ToolCall | str:
    if request.tools:
        return ToolCall(request.tools[0].name, {})
    return "(A mock read this.) " + textwrap.shorten(request.messages[-1].content, 80)


def report(source: Source, llm: BaseLLM) -> Path:
    # The same work has the same folder, whose journal holds all that has been paid for.
    digest = hashlib.sha256(ascii((source, llm)).encode()).hexdigest()[:8]
    folder = Path("reports", f"{Path(source.name).stem[:50]}-{digest}")
    folder.mkdir(parents=True, exist_ok=True)
    journal = SQLiteJournal(folder / "journal.db")
    flow = Report(source, journal)
    text = markdown(source.name, flow.kickoff(llm=llm, run_id="report"), flow.state)
    print(f"\n{text}")
    if not (folder / "report.md").exists():
        (folder / "report.md").write_text(text, encoding="utf-8")
    if not (folder / "run.html").exists():
        RunReport(journal, "report").save(folder / "run.html")
    return folder


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # Not every console can show every character.
    parser = argparse.ArgumentParser(description="Write a report on a document or a table.")
    parser.add_argument("file", nargs="?", type=Path, default=SAMPLE)
    parser.add_argument("--parts", type=int, default=24, help="the most parts of text to read")
    parser.add_argument("--encoding", help="that of a text which is not UTF-8, such as cp1252")
    parser.add_argument("--sheet", help="the sheet of a workbook to work out figures for")
    options = parser.parse_args()
    try:
        source = load(options.file, options.parts, options.encoding, options.sheet)
        llm = choose_model()
        mock = "a mock, since no key, MODEL or Ollama was found. The figures are real."
        show(f"Model: {mock if isinstance(llm, MockLLM) else repr(llm)}")
        folder = report(source, llm)
    except KeyboardInterrupt:
        sys.exit("\nStopped. Run the same command to go on.")
    except (CrewError, OSError) as error:
        sys.exit(f"Error: {error}")
    show(f"The report is {folder / 'report.md'}, and run.html beside it shows how it was made.")


if __name__ == "__main__":
    main()
