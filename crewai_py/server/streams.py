"""Sessions' streams. They read the journal, so any worker can serve any session's."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections import Counter
from collections.abc import AsyncIterator

from crewai_py._util.json import Json
from crewai_py.errors import JournalError
from crewai_py.journal.records import entry
from crewai_py.journal.store import Store
from crewai_py.net import ServerEvent
from crewai_py.server import sessions
from crewai_py.server.access import Principal
from crewai_py.server.approvals import Kinds, shown_to
from crewai_py.server.ledger import AT_ONCE, Ledger, Refused

Place = tuple[str, int]
"""A session's record, and the number of the last entry that a stream has sent."""
News = tuple[list[Json], bool]

_FRAMES_AT_ONCE = 200
_POLL_SECONDS = 0.2
_MAX_PER_CALLER = 2000  # Half the connections of our host.


class Streams:
    """One poll serves all open streams, and those at the same place share what it read."""

    def __init__(self, ledger: Ledger, tenants_kinds: Kinds) -> None:
        self._ledger, self._kinds = ledger, tenants_kinds
        self._waiting: dict[Place, set[asyncio.Future[News]]] = {}
        self._open: Counter[Principal] = Counter()
        self._changed: set[str] = set()
        self._notified = asyncio.Event()
        self._closed = False

    def open(self, caller: Principal, session_id: str, place: Place) -> AsyncIterator[ServerEvent]:
        if self._open[caller] >= _MAX_PER_CALLER:
            raise Refused(f"You have {_MAX_PER_CALLER} streams open. Close some.", status=429)
        return self._follow(caller, session_id, place)

    async def _follow(
        self, caller: Principal, session_id: str, place: Place
    ) -> AsyncIterator[ServerEvent]:
        (id, after), ended = place, False
        self._open[caller] += 1
        try:
            while not (ended or self._closed):
                frames, ended = await self._next((id, after))
                for frame in frames:
                    after += 1
                    data = json.dumps(frame | {"session_id": session_id}, separators=(",", ":"))
                    yield ServerEvent("message", data, str(after))
        finally:
            self._open[caller] -= 1
            if not self._open[caller]:
                del self._open[caller]

    def notify(self, id: str) -> None:
        """Look at this session now, without waiting for the next poll."""
        self._changed.add(id)
        self._notified.set()

    async def poll(self) -> None:
        """Until it is cancelled, which ends every stream. Clients resume on another worker."""
        due = 0.0
        try:
            while True:
                await wait(self._notified, due - time.monotonic() if self._waiting else None)
                start, changed, self._changed = time.monotonic(), self._changed, set()
                await self._look([p for p in self._waiting if start >= due or p[0] in changed])
                if start >= due:  # With very many streams, it slows down to spare the journal.
                    due = start + max(_POLL_SECONDS, 10 * (time.monotonic() - start))
        finally:
            self._closed = True
            for place in list(self._waiting):
                self._tell(place, ([], True))

    async def _next(self, place: Place) -> News:
        news: asyncio.Future[News] = asyncio.get_running_loop().create_future()
        waiting = self._waiting.setdefault(place, set())
        waiting.add(news)
        self.notify(place[0])
        try:
            return await news
        finally:
            waiting.discard(news)
            if not waiting and self._waiting.get(place) is waiting:
                del self._waiting[place]

    async def _look(self, places: list[Place]) -> None:
        with contextlib.suppress(JournalError):  # The sweep logs it. Streams wait for its return.
            for start in range(0, len(places), AT_ONCE):
                found = await self._ledger.read(_news, self._kinds, places[start : start + AT_ONCE])
                for place, news in found.items():
                    self._tell(place, news)

    def _tell(self, place: Place, news: News) -> None:
        for each in self._waiting.pop(place, ()):
            if not each.done():
                each.set_result(news)


def _news(store: Store, kinds: Kinds, places: list[Place]) -> dict[Place, News]:
    found = {}
    for place in places:
        try:
            news = _frames(store, kinds, *place)
        except JournalError:  # One damaged session must not hold up the streams of others.
            news = [], True
        if any(news):
            found[place] = news
    return found


def _frames(store: Store, kinds: Kinds, id: str, after: int) -> tuple[list[Json], bool]:
    """Those that follow the entry `after`, and whether there will be no more."""
    if (head := store.head(id)) is None:
        return [], True
    last = min(head.length, after + _FRAMES_AT_ONCE)
    found = [entry(store, head, number)["frame"] for number in range(after + 1, last + 1)]
    for payload in (each.get("payload", {}) for each in found):
        if "pending" in payload:
            payload["pending"] = [shown_to(kinds, each) for each in payload["pending"]]
    return found, last == head.length and sessions.has_ended(head)


async def wait(event: asyncio.Event, seconds: float | None) -> None:
    """Until `event` is set or the time is up. It is then clear again."""
    try:
        async with asyncio.timeout(seconds):
            await event.wait()
    except TimeoutError:
        return
    event.clear()
