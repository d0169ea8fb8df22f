"""What a web search finds."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class SearchHit:
    """One page. Some providers give no title or no snippet."""

    title: str
    url: str
    snippet: str = ""
