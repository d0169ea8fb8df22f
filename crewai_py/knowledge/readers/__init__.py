"""The formats that we read. A reader does no I/O: it turns a `Document` into `Block`s."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from crewai_py.knowledge.document import Block, Document
from crewai_py.knowledge.readers.delimited import read_csv
from crewai_py.knowledge.readers.docx import read_docx
from crewai_py.knowledge.readers.prose import read_html, read_markdown, read_text
from crewai_py.knowledge.readers.records import read_json
from crewai_py.knowledge.readers.xlsx import read_xlsx

Reader = Callable[[Document], Iterable[Block]]

READERS: dict[str, Reader] = {
    suffix: reader
    for suffixes, reader in {
        ".txt .text .log .rst .adoc .yaml .yml .toml": read_text,
        ".md .markdown .mdx": read_markdown,
        ".html .htm .xhtml": read_html,
        ".csv .tsv": read_csv,
        ".json .jsonl .ndjson": read_json,
        ".docx .docm": read_docx,
        ".xlsx .xlsm": read_xlsx,
    }.items()
    for suffix in suffixes.split()
} | {"": read_text}  # README, LICENSE

REVISIONS: dict[Reader, int] = {read_html: 1, read_csv: 1, read_docx: 1, read_xlsx: 1}
"""Raise a reader's when its output changes, and every index reads those documents again."""
