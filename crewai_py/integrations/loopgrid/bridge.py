"""The application states a decision's facts, and the runs inside its block add their calls.

What the application states is sent at once, and raises if it fails. What a run adds is queued,
and never raises. The first waits for the second, so Core gets them in the order they happened.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import hashlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from crewai_py._util.checks import (
    expect,
    expect_choice,
    expect_count,
    expect_positive,
    expect_text,
    strict_keywords,
)
from crewai_py._util.json import Json
from crewai_py.errors import ConfigError, CrewError
from crewai_py.integrations.loopgrid.core import (
    FRAMEWORK,
    CoreClient,
    Evidence,
    EvidenceCollector,
    LoopGridError,
    encoded,
    event_of,
    random_key,
)
from crewai_py.observe.outbox import Outbox
from crewai_py.run.blocking import run_blocking
from crewai_py.run.calling import running_step
from crewai_py.run.events import Event
from crewai_py.run.resume import RecordedStep
from crewai_py.run.step import Step, listening

Fields = Mapping[str, Any]

_VERDICTS = ("auto_allowed", "human_approval_required", "blocked", "block")
_PRIVACY_MODES = ("redacted", "full", "proof_only")
_MAX_KEY_LENGTH = 160
_RETRY_SECONDS = 120.0  # Core limits writes by the minute, so outlast that.
_BLOCK_END_SECONDS = 1.0
_QUEUED, _DELIVERED = "loopgrid_queued", "loopgrid_delivered"


@strict_keywords
class LoopGridCrewAI:
    """A bridge to one workspace of LoopGrid Core. Any number of threads and runs can share it.

    `client` is a client of the `loopgrid` package, whose address, workspace and credentials then
    apply. `timeout` bounds each request and each wait for the queue, in seconds.
    """

    def __init__(
        self,
        *,
        client: Any = None,
        base_url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        workspace_id: str = "default",
        agent_id: str = "crewai-agent",
        capture_content: bool = False,
        timeout: float = 30.0,
        max_queued: int = 10_000,
    ) -> None:
        if client is not None:
            ok = all(hasattr(client, name) for name in ("base_url", "api_key", "workspace_id"))
            expect(ok, "client=", "a loopgrid.LoopGrid(...)", type(client))
            base_url, api_key, workspace_id = client.base_url, client.api_key, client.workspace_id
        expect_text(workspace_id, "workspace_id=", required=True)
        expect_text(agent_id, "agent_id=", required=True)
        _expect_flag(capture_content, "capture_content=")
        expect(timeout is not None, "timeout=", "a number above 0", timeout)
        expect_positive(timeout, "timeout=")
        expect_count(max_queued, "max_queued=", least=1)
        self.client, self.workspace_id = client, workspace_id
        self.agent_id, self.capture_content = agent_id, capture_content
        self._timeout, self._is_shut_down = timeout, False
        self._core = CoreClient(base_url, api_key, getattr(client, "bearer_token", None), timeout)
        self._outbox = Outbox(
            "LoopGrid events",
            functools.partial(_deliver, self._core),
            capacity=max_queued,
            patience=_RETRY_SECONDS,
        )
        self._collector = contextvars.ContextVar[EvidenceCollector | None](
            "crewai_py.loopgrid", default=None
        )

    def __repr__(self) -> str:
        return f"LoopGridCrewAI({self._core.origin!r}, workspace_id={self.workspace_id!r})"

    # What the application states

    @strict_keywords
    def start_decision(
        self,
        *,
        decision_type: str,
        agent: Fields,
        authority: Fields,
        model: Fields,
        context: Fields,
        proposed_action: Fields,
        policy: Fields | None = None,
        metadata: Fields | None = None,
        privacy_mode: str = "redacted",
        idempotency_key: str | None = None,
    ) -> Json:
        """Core's reply, with the `decision_id`. The same `idempotency_key` gives the same one."""
        expect_text(decision_type, "decision_type=", required=True)
        expect_choice(privacy_mode, _PRIVACY_MODES, "privacy_mode=")
        key = random_key() if idempotency_key is None else idempotency_key
        ok = isinstance(key, str) and 0 < len(key) <= _MAX_KEY_LENGTH
        expect(ok, "idempotency_key=", f"1 to {_MAX_KEY_LENGTH} characters", key)
        expect(isinstance(metadata, Mapping | None), "metadata=", "a dict", metadata)
        policy = None if policy is None else _checked_policy(policy)
        body = {
            "decision_type": decision_type,
            "workspace_id": self.workspace_id,
            "agent": _required_fields(agent, "agent=", "id"),
            "authority": _required_fields(authority, "authority="),
            "model": _required_fields(model, "model=", "name"),
            "context": _required_fields(context, "context="),
            "proposed_action": _required_fields(proposed_action, "proposed_action="),
            "metadata": {**(metadata or {}), "framework": FRAMEWORK, "integration": __package__},
            "privacy_mode": privacy_mode,
            "idempotency_key": key,
        }
        decision = self._send(Evidence("", "the decision", encoded(body)))
        if policy:
            self._send(_policy_event(decision["decision_id"], policy))
        return decision

    def record_policy(self, decision_id: str, policy: Fields) -> Json:
        """`policy` has a "decision", such as "auto_allowed", and a "policy_id" or a "version"."""
        return self._send_after_queue(_policy_event(decision_id, _checked_policy(policy)))

    @strict_keywords
    def record_human_review(
        self, decision_id: str, *, reviewer: str, approved: bool, reason: str = ""
    ) -> Json:
        """Core refuses the events of a tool that needs approval until this is recorded."""
        expect_text(reviewer, "reviewer=", required=True)
        expect_text(reason, "reason=")
        _expect_flag(approved, "approved=")
        type = "human_approved" if approved else "human_rejected"
        review = {"approved": approved, "reviewer": reviewer, "reason": reason}
        return self._send_after_queue(event_of(decision_id, type, ("human", reviewer), review))

    @strict_keywords
    def record_outcome(
        self, decision_id: str, outcome: Fields, *, observer: str = "application"
    ) -> Json:
        """What happened in the world, by the word of `observer` and not of a model."""
        expect_text(observer, "observer=", required=True)
        seen = _required_fields(outcome, "outcome=")
        actor = ("system", observer)
        return self._send_after_queue(event_of(decision_id, "outcome_observed", actor, seen))

    def _send_after_queue(self, evidence: Evidence) -> Json:
        _expect_id(evidence.decision_id)
        if not self.flush():
            raise LoopGridError(f"{self._backlog()} {evidence.type} must follow, so was not sent.")
        return self._send(evidence)

    def _send(self, evidence: Evidence) -> Json:
        self._require_open()
        return run_blocking(self._core.send_now(evidence))

    # What runs add

    def install(self) -> None:
        """For code written for `loopgrid-crewai`. Here `decision_context` alone is enough."""
        self._require_open()

    @property
    def current_decision_id(self) -> str | None:
        collector = self._collector.get()
        return collector.decision_id if collector else None

    @contextlib.contextmanager
    def decision_context(self, decision_id: str) -> Iterator[None]:
        """Model and tool calls inside the block are evidence for this decision.

        The innermost block counts. It is a context variable, so it follows a run into its
        parallel tasks, tools and nested crews, and no other thread or coroutine sees it.
        """
        _expect_id(decision_id)
        self._require_open()
        token = self._collector.set(
            EvidenceCollector(decision_id, self.agent_id, self.capture_content)
        )
        try:
            with listening(self._on_event):
                yield
        finally:
            self._collector.reset(token)
            if _may_block():
                self._outbox.flush(min(self._timeout, _BLOCK_END_SECONDS))

    def _on_event(self, event: Event, step: Step) -> None:
        collector = self._collector.get()
        try:
            if event.type.endswith("_started") and not step.key:  # A kickoff begins.
                for evidence in _undelivered_before(step):
                    self._outbox.put(_QueuedEvidence(evidence, step), len(evidence.body))
            for evidence in collector.read(event, step) if collector else ():
                queued = _QueuedEvidence(evidence, step)
                queued.note_queued()
                self._outbox.put(queued, len(evidence.body))
        except Exception as error:  # Its message might quote the content.
            self._outbox.lose(1, f"Reading a {event.type} event raised {type(error).__name__}.")

    # Delivery

    def flush(self, timeout: float | None = None) -> bool:
        """Wait until all evidence so far is delivered or lost. False if time ran out first."""
        return self._outbox.flush(self._timeout if timeout is None else timeout)

    def assert_healthy(self) -> None:
        """Flush, then raise `LoopGridError` if any run's evidence was ever lost or still waits."""
        problems = [] if self.flush() else [self._backlog()]
        if lost := self._outbox.lost:
            latest = list(dict.fromkeys(self._outbox.reasons.copy()))[-5:]
            problems += [f"LoopGrid events lost: {lost}.", *latest]
        if problems:
            raise LoopGridError(" ".join(problems))

    def shutdown(self) -> None:
        """Flush for the last time. What is not delivered within the timeout is lost."""
        self._is_shut_down = True
        self._outbox.close(self._timeout)

    def _backlog(self) -> str:
        return f"Events still waiting for LoopGrid at {self._core.origin}: {self._outbox.waiting}."

    def _require_open(self) -> None:
        if self._is_shut_down:
            raise LoopGridError("This bridge was shut down. Make a new LoopGridCrewAI.")


def _may_block() -> bool:
    """Whether this thread may wait: it is neither inside a run nor the thread of an event loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return running_step() is None
    return False


# Checking what the application states


def _expect_id(decision_id: object) -> None:
    ok = isinstance(decision_id, str) and bool(decision_id.strip())
    expect(ok, "decision_id=", 'the "decision_id" that start_decision returned', decision_id)


def _expect_flag(value: object, where: str) -> None:
    """The text "false" is true, and would send content or record an approval."""
    expect(isinstance(value, bool), where, "True or False", value)


def _required_fields(fields: Fields, where: str, needed: str = "") -> Json:
    expect(isinstance(fields, Mapping), where, "a dict", fields)
    if not (fields.get(needed) if needed else fields):
        raise ConfigError(f"LoopGrid needs {repr(needed) if needed else 'a field'} in {where}.")
    return dict(fields)


def _checked_policy(policy: Fields) -> Json:
    checked = _required_fields(policy, "policy=")
    expect_choice(checked.get("decision"), _VERDICTS, 'A policy\'s "decision"')
    if not (checked.get("policy_id") or checked.get("version")):
        raise ConfigError("LoopGrid needs 'policy_id' or 'version' in policy=.")
    encoded(checked)  # Refused before a decision is opened for it.
    return checked


def _policy_event(decision_id: str, policy: Fields) -> Evidence:
    actor = ("policy", str(policy.get("policy_id") or "application-policy"))
    return event_of(decision_id, "policy_evaluated", actor, policy)


# The queue, and its record in the journal


class _QueuedEvidence:
    """An event in the queue, which the run's journal keeps so that a resume can send it.

    One entry holds the event, and another says that Core has it. A kill between the delivery and
    that entry sends the event again, which its idempotency key makes harmless.
    """

    def __init__(self, evidence: Evidence, step: Step) -> None:
        self.evidence = evidence
        self._run = weakref.ref(step.root)  # The queue must not keep a run in memory.

    def note_queued(self) -> None:
        if root := _open_root(self._run()):
            fields = [self.evidence.decision_id, self.evidence.type, self.evidence.body.decode()]
            root.append({"type": _QUEUED, "id": self._id(), "evidence": fields})

    async def note_delivered(self) -> None:
        if root := _open_root(self._run()):
            with contextlib.suppress(CrewError):  # The run has just ended.
                entry = {"type": _DELIVERED, "id": self._id()}
                await asyncio.wrap_future(root.append(entry))

    def _id(self) -> str:
        return hashlib.sha256(self.evidence.body).hexdigest()[:16]


async def _deliver(core: CoreClient, batch: list[_QueuedEvidence]) -> None:
    for queued in batch:
        await core.send_queued(queued.evidence)
        await queued.note_delivered()


def _undelivered_before(run: Step) -> list[Evidence]:
    """What a killed process had queued. One that ended its run has reported its own losses."""
    if not (root := _open_root(run)):
        return []
    waiting: dict[str, Evidence] = {}
    for entry in root.earlier_entries():
        match entry:
            case {"type": "status"}:
                waiting.clear()
            case {"id": id, "evidence": [decision_id, type, body]} if entry["type"] == _QUEUED:
                waiting[id] = Evidence(decision_id, type, body.encode())
            case {"id": id} if entry["type"] == _DELIVERED:
                waiting.pop(id, None)
    return list(waiting.values())


def _open_root(run: Step | None) -> RecordedStep | None:
    """The root of a journalled run, while this process may add to it."""
    if isinstance(run, RecordedStep) and run.context.can_pause and not run.context.is_read_only:
        return None if run.has_ended else run
    return None
