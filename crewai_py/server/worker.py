"""What an app does in the background, on one event loop. None of its state has to survive it.

Work that fails or is cut short stays in the journal, where a sweep on any worker finds it.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import contextvars
import functools
import time
import traceback
import weakref
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from crewai_py._util.json import Json
from crewai_py._util.masking import masked
from crewai_py._util.text import shortened
from crewai_py.errors import JournalError, ModelError, RunBusy, RunCancelled, described
from crewai_py.net.credentials import scrub
from crewai_py.observe.report.sources import origin_of
from crewai_py.run.cancel import CancelToken
from crewai_py.run.events import Event
from crewai_py.run.resume import RecordedStep
from crewai_py.run.start import OnEvent
from crewai_py.run.step import Step, listening
from crewai_py.server import approvals, sessions, views, webhooks
from crewai_py.server.catalog import CrewCatalog, Keys
from crewai_py.server.frames import as_json, decision_frames, frames_of, warning_frame
from crewai_py.server.ledger import Ledger, Refused, Wanted, with_status
from crewai_py.server.sessions import HeldSession
from crewai_py.server.streams import Streams, wait
from crewai_py.serving import log
from crewai_py.serving.runs import (
    Completed,
    Failed,
    NoRoom,
    Outcome,
    Paused,
    RunPool,
    ServedRun,
    Stalled,
    attempt,
    delay_after,
    failure_of,
)

_SWEEP_SECONDS = 1.0
_CHECK_SECONDS = 0.5
_CANCEL_SECONDS, _STOP_SECONDS = 1, 5
_PAGES_PER_SWEEP = 4
_MAX_DELIVERIES = 50
_MAX_CAUSE = 10_000  # Characters.


@dataclass(frozen=True)
class Service:
    """What an app was made with."""

    ledger: Ledger
    catalog: CrewCatalog
    tenants_kinds: approvals.Kinds
    webhooks: webhooks.Webhooks
    listeners: Sequence[OnEvent]
    max_running: int
    max_running_per_owner: int
    keep_seconds: float | None
    shutdown_timeout: float


class Worker:
    def __init__(self, service: Service) -> None:
        self.service, self._ledger = service, service.ledger
        self.streams = Streams(service.ledger, service.tenants_kinds)
        self._runs = RunPool[ServedRun](service.max_running, service.max_running_per_owner)
        """By the id of the run, which unlike its session's is never used again."""
        self._tasks: set[asyncio.Task[Any]] = set()
        self._delivering: set[str] = set()
        self._stalled: set[str] = set()
        """The sessions whose last try on this worker has stalled."""
        self._journal_failed = False
        self._admission_locks = weakref.WeakValueDictionary[str | None, asyncio.Lock]()
        self._cursors: dict[str, int | None] = {}
        self._sweep_now = asyncio.Event()
        self._loops = [self._spawn(self.streams.poll()), self._spawn(self._keep_sweeping())]
        if service.keep_seconds:
            self._loops.append(self._spawn(self._keep_expiring(service.keep_seconds)))

    # What requests ask for

    async def start(self, about: Json, request: Json, key: str, keys: Keys) -> Json | None:
        """Accept a session and run it; or for a repeated key, give the answer to the repeat."""
        answer: asyncio.Future[Json | HeldSession | Exception] = asyncio.Future()
        self._spawn(self._start(about, request, key, keys, answer))  # Even if the caller leaves.
        if isinstance(outcome := await asyncio.shield(answer), Exception):
            raise outcome
        return None if isinstance(outcome, HeldSession) else outcome

    async def resume(self, id: str, about: Json) -> None:
        """Go on with a paused session, if it can. If this worker cannot, any other may."""
        if await self._ledger.write(approvals.wake, id):
            self._spawn(self._take(id, about))

    async def cancelled(self, id: str, about: Json) -> None:
        self._stalled.discard(id)
        self.streams.notify(id)
        self._sweep_now.set()
        if run := self._runs.cancel(about["owner"], about["run_id"]):
            # So that its place is free for the caller's next request, unless a tool drags on.
            await asyncio.wait([run.task], timeout=_CANCEL_SECONDS)

    # Running sessions

    async def _start(
        self, about: Json, request: Json, key: str, keys: Keys, answer: asyncio.Future[Any]
    ) -> None:
        run = ServedRun(about["owner"], about["run_id"])
        with self._ledger.epoch() as epoch, contextlib.ExitStack() as stack:
            try:
                # In turn, or repeats of one request would fill the places and be told "busy".
                async with self._admission_locks.setdefault(run.owner, asyncio.Lock()):
                    busy = self._take_place(run, stack)
                    admit = sessions.admit, about, request, key, epoch, busy
                    outcome: Json | HeldSession | Exception = await self._ledger.write(*admit)
            except Exception as error:
                outcome = error
            answer.set_result(outcome)
            if isinstance(outcome, HeldSession):
                await self._run(run, outcome, epoch, keys)

    def _take_place(self, run: ServedRun, stack: contextlib.ExitStack) -> str:
        """Gives the reason if there is none. A repeated request still gets its answer then."""
        try:
            stack.enter_context(self._runs.running(run))
        except NoRoom as refusal:
            if refusal.reason == "closed":
                raise Refused("This server is shutting down. Try again.", status=503) from None
            if refusal.reason == "limit":
                return "The server is busy with other crews. Try again soon."
            limit = self._runs.limit_per_owner
            return f"You have {limit} crews running, which is the limit. Wait for one to end."
        return ""

    async def _take(self, id: str, about: Json) -> None:
        run = ServedRun(about["owner"], about["run_id"])
        if self._runs.get(run.owner, run.id) or not self.service.catalog.can_run(about["crew"]):
            return
        with contextlib.suppress(NoRoom), self._runs.running(run), self._ledger.epoch() as epoch:
            if session := await self._ledger.write(sessions.take, id, epoch):
                await self._run(run, session, epoch, {})

    async def _run(self, run: ServedRun, session: HeldSession, epoch: int, keys: Keys) -> None:
        try:
            status = await _SessionRun(self, session, epoch, keys, run.token).run()
        except JournalError:
            self._journal_failed = True
            raise
        finally:
            self.streams.notify(session.id)
        if status == "stalled":
            self._stalled.add(session.id)
        else:
            self._stalled.discard(session.id)
        if status == "paused":  # A decision may have come while other work was finishing.
            self._spawn(self.resume(session.id, session.about))
        if session.about["webhook_url"]:
            self._sweep_now.set()

    # Finding work that nobody is doing: after a restart, a sibling's death or a decision

    async def _keep_sweeping(self) -> None:
        while True:
            start = time.monotonic()
            await _logged(self._sweep())
            rest = min(10 * (time.monotonic() - start), 3 * _SWEEP_SECONDS)
            await asyncio.sleep(rest)  # So that sweeping takes a small share of the journal.
            await wait(self._sweep_now, _SWEEP_SECONDS)

    async def _sweep(self) -> None:
        for id, _ in await self._next(sessions.PAUSED, approvals.can_go_on):
            await self._ledger.write(approvals.wake, id)
        await _logged(self._take_up_free_sessions())
        for id, _ in await self._next(webhooks.DUE, webhooks.is_due):
            if len(self._delivering) < _MAX_DELIVERIES and id not in self._delivering:
                self._delivering.add(id)
                self._spawn(self._deliver(id))

    async def _take_up_free_sessions(self) -> None:
        can_run, needing_room = self.service.catalog.can_run, []
        is_due = functools.partial(sessions.is_due, can_run=can_run, tried=self._stalled)
        for id, about in await self._next(sessions.RUNNING, is_due):
            if not can_run(about["crew"]):
                await self._ledger.write(sessions.note_missing_crew, id)
            elif await self._ledger.read(sessions.needs_room, id, self._journal_failed):
                needing_room.append((id, about))
            else:
                self._spawn(self._take(id, about))
        if needing_room:
            await self._ledger.probe()
            self._journal_failed = False
        for id, about in needing_room:
            self._spawn(self._take(id, about))

    async def _next(self, status: str, wanted: Wanted) -> list[tuple[str, Json]]:
        """The wanted ones of the next few pages of records. After the last, it starts again."""
        found: list[tuple[str, Json]] = []
        for _ in range(_PAGES_PER_SWEEP):
            page, before = await self._ledger.read(
                with_status, status, wanted, self._cursors.get(status)
            )
            found, self._cursors[status] = page + found, before  # The oldest go first.
            if not before:
                return found
        if found:
            self._sweep_now.set()
        return found

    async def _deliver(self, id: str) -> None:
        try:
            await self.service.webhooks.deliver(self._ledger, id)
        finally:
            self._delivering.remove(id)
            self._sweep_now.set()

    async def _keep_expiring(self, seconds: float) -> None:
        while True:
            await _logged(sessions.expire(self._ledger, time.time() - seconds))
            await asyncio.sleep(min(seconds, 3600))

    # Stopping

    def close(self) -> None:
        """Take no more work, and end the streams, which would keep a host from stopping."""
        self._runs.is_closed = True
        for loop in self._loops:
            loop.cancel()

    async def stop(self) -> None:
        """Let the runs finish for a while, then hand the rest to whichever worker comes next."""
        self.close()
        seconds = self.service.shutdown_timeout
        await asyncio.gather(self._runs.drain(seconds), self._wait(seconds))
        for task in self._tasks:
            task.cancel()
        await self._wait(_STOP_SECONDS)

    async def _wait(self, seconds: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # In a context of its own: it outlives the request, or the tool, that led to it.
        task = asyncio.create_task(_logged(work), context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: work.close())  # In case it was cancelled unstarted.
        return task


async def _logged(work: Coroutine[Any, Any, None]) -> None:
    try:
        await work
    except RunBusy:
        log.debug("A record has passed to another worker, or was cancelled.")
    except JournalError as error:
        log.warning("The journal failed, and the work will be tried again: %s", error)
    except Exception:
        log.exception("The server's background work failed.")


class _SessionRun:
    """One worker's try at one session: it runs the crew, and copies its events to the stream."""

    def __init__(
        self, worker: Worker, session: HeldSession, epoch: int, keys: Keys, token: CancelToken
    ) -> None:
        self._service, self._streams = worker.service, worker.streams
        self._ledger = worker.service.ledger
        self._session, self._epoch, self._keys, self._token = session, epoch, keys, token
        self._loop = asyncio.get_running_loop()
        self._frames: collections.deque[Json] = collections.deque()
        self._news = asyncio.Event()

    async def run(self) -> str:
        """Gives the session's new status. Raises `RunBusy` if it was lost, and `JournalError`."""
        id, epoch = self._session.id, self._epoch
        work = asyncio.create_task(self._ending())
        work.add_done_callback(lambda _: self._news.set())
        try:
            while True:
                await wait(self._news, _CHECK_SECONDS)
                if work.done():
                    break
                await self._copy_frames()
            await self._ledger.write(sessions.leave, id, epoch, list(self._frames), work.result())
            return str(work.result()["status"])
        finally:
            self._token.cancel()  # The run is left to be resumed, unless it has ended.
            await asyncio.wait([work])
            if not work.cancelled():
                work.exception()  # It was raised above, or a greater one was.

    async def _copy_frames(self) -> None:
        frames = [self._frames.popleft() for _ in range(len(self._frames))]
        note = self._ledger.write if frames else self._ledger.read
        try:
            await note(sessions.note, self._session.id, self._epoch, frames)
        except JournalError:  # The run may outlast the outage, and is the judge of that.
            self._frames.extendleft(reversed(frames))
        if frames:
            self._streams.notify(self._session.id)

    def _listen(self, event: Event) -> None:
        self._send(frames_of(event))

    def _listen_closely(self, event: Event, step: Step) -> None:
        """Gets an event's content, and also hears an inner run that has an id of its own."""
        if event.type == "warning" and (detail := (event.content or {}).get("detail")):
            log.warning("%s goes on: %s", self._name_in_log(), event.text)
            self._send([warning_frame(event, self._safe(detail))])
        elif isinstance(step, RecordedStep) and (frames := decision_frames(event, step)):
            # The id of a run in another journal may be that of a stranger's run in ours.
            self._send(frames if step.journal is self._ledger.journal else [])

    def _send(self, frames: list[Json]) -> None:
        """A crew inside a tool calls this from another thread."""
        if frames:
            self._frames.extend(frames)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._news.set)

    async def _ending(self) -> Json:
        """What `sessions.leave` is to store."""
        with listening(self._listen_closely):
            outcome = await self._outcome()
        match outcome:
            case Completed(result):
                return {"status": "completed", **views.result(result)}
            case Paused(pause):
                return {"status": "paused", "pending": list(map(as_json, pause.pending))}
            case Failed(RunCancelled()):  # If we stopped it, another worker may go on.
                return {"status": "running" if self._token.cancelled else "cancelled"}
        # Not `outcome.log`: the traceback may quote one of the caller's keys.
        trace = scrub("".join(traceback.format_exception(outcome.error)), self._keys.values())
        log.warning("%s stopped.\n%s", self._name_in_log(), masked(trace))
        cause = {"cause": self._cause(outcome.error)}
        if isinstance(outcome, Stalled):
            return self._stalled(outcome) | cause
        return {"status": "failed", "error": self._message(outcome)} | cause

    async def _outcome(self) -> Outcome:
        session, about, catalog = self._session, self._session.about, self._service.catalog
        try:
            if name := about["crew"]:
                target, inputs = await catalog.named(name), session.request["inputs"]
            else:
                target, inputs = catalog.defined(session.request, self._keys), {}
        except Exception as error:
            return Stalled(error) if session.resumed else failure_of(error, resumed=False)
        while not self._token.cancelled:
            outcome = await attempt(
                target,
                inputs,
                run_id=about["run_id"],
                owner=about["owner"],
                resumed=session.resumed,
                cancel=self._token,
                listeners=[self._listen, *self._service.listeners],
                trace=about["trace"],
            )
            if not (isinstance(outcome, Failed) and isinstance(outcome.error, RunBusy)):
                return outcome
            try:
                if await self._ledger.read(sessions.run_error, about["run_id"]):
                    return outcome  # It is about some other run, which this one wanted.
            except Exception as error:
                return failure_of(error, resumed=session.resumed)
            # A dead worker's lease on the run may outlast that on the session.
            await asyncio.sleep(_CHECK_SECONDS)
        return Failed(RunCancelled("The run was cancelled."))

    def _stalled(self, outcome: Stalled) -> Json:
        tries = self._session.stalls + 1
        cause = "journal" if isinstance(outcome.error, JournalError) else "deploy"
        stall = {"cause": cause, "tries": tries, "until": time.time() + delay_after(tries)}
        reason = outcome.message(in_full=self._session.about["owner"] is None)
        return {"status": "stalled", "reason": reason, "stall": stall}

    def _cause(self, error: BaseException) -> str:
        origin = origin_of(error)
        place = origin["raised at"] and f"\nRaised at\n{origin['raised at']}"
        return self._safe("\n".join(filter(None, (described(error), origin["members"], place))))

    def _safe(self, cause: str) -> str:
        """For reviewers, who are not to see a caller's keys either."""
        return shortened(masked(scrub(cause, self._keys.values())), _MAX_CAUSE)

    def _name_in_log(self) -> str:
        return "The run {run_id} (session {session_id!r} of {owner!r})".format(
            **self._session.about
        )

    def _message(self, outcome: Failed) -> str:
        """What the session's owner may know. One who brought the model may know all about it."""
        error, keys = outcome.error, self._keys.values()
        if isinstance(error, Refused):
            return f"{error} {error.fields.get('message', '')}".strip()
        brought_model = bool(keys) and isinstance(error, ModelError)
        in_full = self._session.about["owner"] is None or brought_model
        run_id = self._session.about["run_id"]
        return scrub(outcome.message(in_full=in_full, logged_as=run_id), keys)
