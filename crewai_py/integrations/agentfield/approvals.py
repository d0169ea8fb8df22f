"""An execution that waits for a person, by way of the control plane.

We poll and name no callback: the control plane refuses callbacks to private addresses, and does
not sign those that it makes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterable
from typing import Any, Literal, cast

from crewai_py._util.checks import expect_count, expect_positive, expect_text, strict_keywords
from crewai_py._util.json import Json
from crewai_py.integrations.agentfield.client import AgentFieldClient
from crewai_py.integrations.agentfield.context import ExecutionContext, current_execution
from crewai_py.integrations.agentfield.plane import AgentFieldError, text_in
from crewai_py.journal.decisions import EXPIRY, Decision, Pending
from crewai_py.net.jsonrpc import RPCError, parse_json
from crewai_py.run.calling import RunContext, call_function
from crewai_py.run.resume import RecordedStep
from crewai_py.run.step import Step
from crewai_py.run.twins import blocking_twin

Status = Literal["pending", "approved", "rejected", "request_changes", "expired"]

_HOURS = 72
_STATUSES = ("pending", "approved", "rejected", "request_changes", "expired")
_CHANGES = "approval_changes_requested"
_NOTE = "agentfield"
_IDS = [each.name for each in dataclasses.fields(ExecutionContext) if each.init]


@dataclasses.dataclass(frozen=True)
class Approval:
    """Where a request for approval stands."""

    status: Status
    feedback: str = ""
    response: Json = dataclasses.field(default_factory=dict)
    """All that the person's form sent."""

    @property
    def approved(self) -> bool:
        return self.status == "approved"


class Approvals(AgentFieldClient):
    """The part of a node that asks. `execution_id` is by default the one being served."""

    node_id: str

    @strict_keywords
    async def request_approval_async(
        self,
        approval_request_id: str,
        *,
        approval_request_url: str | None = None,
        expires_in_hours: int = _HOURS,
        execution_id: str | None = None,
    ) -> None:
        """Mark the execution as waiting. The URL is where a person can see what is asked."""
        expect_text(approval_request_id, "approval_request_id=", required=True)
        expect_text(approval_request_url, "approval_request_url=")
        expect_count(expires_in_hours, "expires_in_hours=", least=1)
        body = {"approval_request_id": approval_request_id, "expires_in_hours": expires_in_hours}
        if approval_request_url:
            body["approval_request_url"] = approval_request_url
        path = self._path(execution_id)
        try:
            await self._plane.send(*path, "request-approval", body=body)
        except AgentFieldError as error:
            if not (error.status == 409 and await self._has(path, approval_request_id)):
                raise

    @strict_keywords
    async def get_approval_status_async(self, execution_id: str | None = None) -> Approval:
        """That of the execution's latest request."""
        path = self._path(execution_id)
        try:
            return self._approval_in(await self._plane.send(*path, "approval-status"))
        except AgentFieldError as error:
            return await self._changes_behind(error, path[-1])

    @strict_keywords
    async def wait_for_approval_async(
        self, execution_id: str | None = None, *, timeout: float = _HOURS * 3600
    ) -> Approval:
        """Until it is no longer pending. After `timeout` seconds, it counts as expired."""
        expect_positive(timeout or 0, "timeout=")
        return await self._wait(execution_id, timeout)

    request_approval = blocking_twin(request_approval_async)
    get_approval_status = blocking_twin(get_approval_status_async)
    wait_for_approval = blocking_twin(wait_for_approval_async)

    async def _wait(
        self, execution_id: str | None, seconds: float, *, was_pending: bool = False
    ) -> Approval:
        path = self._path(execution_id)
        replies = self._plane.poll(*path, "approval-status", seconds=seconds, longest_pause=5)
        try:
            async for reply in replies:
                if (approval := self._approval_in(reply)).status != "pending":
                    return approval
                was_pending = True
        except AgentFieldError as error:
            return await self._changes_behind(error, path[-1], was_pending=was_pending)
        return Approval("expired")

    def _path(self, execution_id: str | None) -> tuple[str, ...]:
        expect_text(execution_id, "execution_id=")
        return (
            "agents",
            self.node_id,
            "executions",
            execution_id or current_execution().execution_id,
        )

    async def _has(self, path: tuple[str, ...], approval_request_id: str) -> bool:
        """A retry is refused if the first try did arrive."""
        with contextlib.suppress(AgentFieldError):
            latest = await self._plane.send(*path, "approval-status", tries=1)
            return latest.get("approval_request_id") == approval_request_id
        return False

    def _approval_in(self, reply: Json) -> Approval:
        if (status := reply.get("status")) not in _STATUSES:
            raise self._plane.invalid_reply("an approval has a status that we do not know")
        response = reply.get("response")
        if isinstance(response, str):
            with contextlib.suppress(RPCError):
                response = parse_json(response)
        if not isinstance(response, dict):
            response = {} if response in (None, "") else {"feedback": str(response)}
        feedback = text_in(reply, "feedback") or text_in(response, "feedback", "reason", "comment")
        return Approval(cast(Status, status), feedback, response)

    async def _changes_behind(
        self, error: AgentFieldError, execution_id: str, *, was_pending: bool = False
    ) -> Approval:
        """Asking for changes erases the request. Some versions tell of it in the execution."""
        if error._body.get("error") == "no_approval_request":
            execution = await self._plane.send("executions", execution_id)
            reason, _, feedback = text_in(execution, "status_reason").partition(": ")
            if reason == _CHANGES or was_pending:
                return Approval("request_changes", feedback if reason == _CHANGES else "")
        raise error


@dataclasses.dataclass(frozen=True, repr=False)
class PlaneReviewer:
    """A run's reviewer that has the control plane wait, also across a restart of the node.

    An execution has room for one request, and its status need not say which one that is. So:

    - Reviewers take turns.
    - The journal is told before a request is sent, and once it has arrived. If it had arrived and
      is undecided, the first reviewer of a resumed run waits for its answer before it asks again.
    """

    _approvals: Approvals
    _publish: Callable[[Pending], Any] | None

    async def __call__(self, pending: Pending, context: RunContext[Any]) -> Decision:
        execution, step = current_execution(), context._step
        state, recorded = execution._approval_state, _recorded(step, execution)
        async with state.turn():
            if recorded and not state.answers and (earlier := _left_open(recorded)):
                await self._wait_for_answer(earlier, noted=True)
            if pending.id not in state.answers:
                await self._ask(pending, step, is_noted=recorded is not None)
                await self._wait_for_answer(pending, noted=recorded is not None)
        return _decision(pending, state.answers[pending.id])

    async def _ask(self, pending: Pending, step: Step, *, is_noted: bool) -> None:
        async def note(id: str | None) -> None:
            ids = {name: getattr(current_execution(), name) for name in _IDS}
            if is_noted:
                await step.write({"type": _NOTE, "step": step.key, "execution": ids, "id": id})

        url = await call_function(step, self._publish, pending) if self._publish else None
        await note(None)
        await self._approvals.request_approval_async(
            pending.id,
            approval_request_url=url if isinstance(url, str) else None,
            expires_in_hours=_hours_left(pending),
        )
        await note(pending.id)

    async def _wait_for_answer(self, pending: Pending, *, noted: bool) -> None:
        state = current_execution()._approval_state
        state.is_resumable = noted
        seconds = _hours_left(pending) * 3600
        state.answers[pending.id] = await self._approvals._wait(None, seconds, was_pending=True)
        state.is_resumable = False


def last_note(entries: Iterable[Json]) -> Json | None:
    """Has the `execution`'s ids, and the `id` of its latest request if that had arrived."""
    return next((each for each in reversed(list(entries)) if each["type"] == _NOTE), None)


def _recorded(step: Step, execution: ExecutionContext) -> RecordedStep | None:
    """`step`, if it is in the execution's own run, which is the one that a restarted node reads."""
    is_own = step.context.can_pause and step.context.run_id == execution._run
    return step if is_own and isinstance(step, RecordedStep) else None


def _left_open(step: RecordedStep) -> Pending | None:
    note = last_note(step.earlier_entries())
    return step.undecided_request(note["id"]) if note and note["id"] else None


def _hours_left(pending: Pending) -> int:
    if not pending.expires_at:
        return _HOURS
    return max(1, math.ceil((pending.expires_at - time.time()) / 3600))


def _decision(pending: Pending, approval: Approval) -> Decision:
    if approval.status == "expired":
        return Decision(False, by=EXPIRY, feedback="Nobody answered in time.")
    edit = "arguments" if pending.kind == "approval" else "result"
    edited = approval.response.get(edit)
    if edited is None and pending.kind == "question" and not pending._is_yes_or_no():
        edited = approval.feedback or None
    edits = {edit: edited} if approval.approved else {}
    return Decision(approval.approved, by="AgentField", feedback=approval.feedback, **edits)
