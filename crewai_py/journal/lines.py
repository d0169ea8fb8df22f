"""A run as JSON Lines: the format of exports and of recordings."""

from __future__ import annotations

from collections.abc import Iterable

from crewai_py.errors import JournalError
from crewai_py.journal import chain
from crewai_py.journal.chain import Body, Link


def format_links(run_id: str, links: Iterable[Link]) -> str:
    # The stored text is spliced in, not encoded again, since its very bytes were hashed.
    return "".join(
        f'{{"run_id":{chain.compact(run_id)},"number":{number},"hash":"{hash}","entry":{text}}}\n'
        for number, hash, text in links
    )


def to_lines(run_id: str, bodies: Iterable[Body]) -> str:
    """Adds no time, so the same bodies always give the same text."""
    links: list[Link] = []
    for number, body in enumerate(bodies, 1):
        links.append(
            chain.link(run_id, number, links[-1].hash if links else "", chain.encode(body))
        )
    return format_links(run_id, links)


def from_lines(text: str) -> tuple[str, list[Body]]:
    """The run's id and bodies. Numbers and hashes are ignored, since people edit recordings."""
    run_id, bodies = None, []
    # Not splitlines(), which also splits at characters that JSON allows inside a string.
    for number, line in enumerate(text.removeprefix("\ufeff").split("\n"), 1):
        if not line.strip():
            continue
        where = f"Line {number}"
        match chain.parse(line, where):
            case {"run_id": str(named), "entry": body} if run_id in (None, named):
                run_id = named
                bodies.append(chain.readable(body, where))
            case {"run_id": str(named), "entry": _}:
                raise JournalError(f"{where} is of run {named!r}, but those above of {run_id!r}.")
            case _:
                raise JournalError(f'{where} must be an object with a "run_id" and an "entry".')
    if run_id is None:
        raise JournalError("There is no entry: the text is empty.")
    return run_id, bodies
