"""Refunds on any number of machines: Temporal runs a crew as an activity, on a shared journal.

It needs `pip install temporalio "psycopg[binary]"`, a Temporal server at TEMPORAL_ADDRESS
(`temporal server start-dev`), and for the workers, Postgres at DATABASE_URL.

    python3 -m examples.temporal worker          # As many as you like.
    python3 -m examples.temporal start A7 250
    python3 -m examples.temporal show A7         # The answer, or what it waits for.
    python3 -m examples.temporal approve A7      # Or: deny A7. For a call in doubt: paid, retry.

Set MODEL to use a real model, and BANK_URL to have refunds posted there.
"""

import asyncio
import contextlib
import dataclasses
import getpass
import json
import logging
import os
import re
import sys
from datetime import timedelta
from typing import Any

try:
    from temporalio import activity, workflow
    from temporalio.client import Client, WorkflowExecutionStatus
    from temporalio.common import RetryPolicy, WorkflowIDReusePolicy
    from temporalio.exceptions import ApplicationError, TemporalError
    from temporalio.worker import Worker
except ImportError:
    if sys.argv[1:]:
        sys.exit('Error: this needs Temporal\'s SDK: pip install temporalio "psycopg[binary]"')
    print(__doc__)
    sys.exit()

with workflow.unsafe.imports_passed_through():  # Temporal's sandbox loads this file again.
    import urllib.request

    from crewai_py import (
        Agent,
        ConfigError,
        Crew,
        JournalError,
        OutcomeUnknown,
        RunDiverged,
        RunNotFound,
        RunPaused,
        Task,
        tool,
    )
    from crewai_py.journal import PostgresJournal
    from crewai_py.testing import MockLLM, ToolCall

QUEUE = "refunds"
LEASE = float(os.environ.get("LEASE", "30"))  # Seconds until a silent worker loses its runs.
# Other errors pass with time or with the next deploy, so they are retried. These do not.
FINAL = ["GuardrailError", "LimitExceeded", "OutputError", "RunCancelled", "RunNotFound", "StopRun"]
VERDICTS = {"approve": {"approve": True}, "deny": {"approve": False}}
VERDICTS |= {"paid": {"result": "Paid."}, "retry": {"approve": True}}
# So that an approval which is given twice cannot repeat a payment that is in doubt.
ANSWERS = {"approval": ("approve", "deny"), "in_doubt": ("paid", "retry", "deny")}


@tool(requires_approval=lambda amount: amount > 100)
def refund(order: str, amount: int) -> str:
    """Pay an amount in euros back for an order."""
    print(f"The bank pays {amount} euros for {order}.", flush=True)
    if bank := os.environ.get("BANK_URL"):
        payment = json.dumps({"order": order, "amount": amount, "worker": os.getpid()})
        try:
            urllib.request.urlopen(bank, payment.encode(), timeout=300).close()
        except OSError as error:
            raise OutcomeUnknown(f"The bank did not confirm: {error}") from error
    return "Paid."


def scripted(request):
    if (last := request.messages[-1]).role == "tool":
        return "Refunded." if last.content == "Paid." else "Not refunded."
    amount, order = re.search(r"Refund (\d+) euros for order '(.*)'", last.content).groups()
    return ToolCall("refund", {"order": order, "amount": int(amount)})


@dataclasses.dataclass
class Progress:
    answer: str | None = None
    pending: list[dict[str, Any]] = dataclasses.field(default_factory=list)


class Activities:
    def __init__(self, journal: PostgresJournal) -> None:
        llm = os.environ.get("MODEL") or MockLLM(scripted, native_tools=True)
        support = Agent("Support", "Settle complaints with your tools", llm=llm, tools=[refund])
        task = Task("Refund {amount} euros for order '{order}'.", "What happened.", name="refund")
        self.journal, self.crew = journal, Crew([support], [task], journal=journal)

    @activity.defn
    async def advance(self, inputs: dict[str, Any], decisions: list[dict[str, Any]]) -> Progress:
        """Take the run as far as it goes. Starting, resuming and retrying are this one call."""
        run_id = activity.info().workflow_id
        with heartbeats():
            for decision in decisions:
                try:
                    await self.journal.decide_async(run_id, **decision)
                except (ConfigError, RunNotFound, TypeError) as error:  # A bad signal ends no run.
                    activity.logger.warning("Ignored a decision: %s", error)
            try:
                return Progress((await self.crew.kickoff_async(inputs, run_id=run_id)).raw)
            except RunPaused as pause:
                return Progress(pending=[dataclasses.asdict(each) for each in pause.pending])
            except (ConfigError, JournalError, RunDiverged) as error:
                # Someone has to put it right, and until then a try may pay for a model call.
                delay = timedelta(seconds=activity.info().attempt ** 2)
                raise ApplicationError(f"Held up: {error}", next_retry_delay=delay) from error


@contextlib.contextmanager
def heartbeats():
    """By the clock, not by events, since one model call can outlast the timeout."""

    async def beat() -> None:
        while True:
            activity.heartbeat()
            await asyncio.sleep(LEASE / 3)

    beating = asyncio.create_task(beat())
    try:
        yield
    finally:
        beating.cancel()


@workflow.defn
class Refund:
    """It only decides when to call `advance`. All of the crew's state is in the journal."""

    def __init__(self) -> None:
        self.progress = Progress()
        self.decisions: list[dict[str, Any]] = []

    @workflow.run
    async def run(self, inputs: dict[str, Any], heartbeat_seconds: float) -> str:
        while True:
            decisions, self.decisions, self.progress = self.decisions, [], Progress()
            self.progress = await workflow.execute_activity_method(
                Activities.advance,
                args=[inputs, decisions],
                start_to_close_timeout=timedelta(hours=1),
                heartbeat_timeout=timedelta(seconds=heartbeat_seconds),
                retry_policy=RetryPolicy(
                    maximum_interval=timedelta(seconds=heartbeat_seconds),
                    non_retryable_error_types=FINAL,
                ),
            )
            if self.progress.answer is not None:
                return self.progress.answer
            await workflow.wait_condition(lambda: bool(self.decisions))

    @workflow.signal
    def decide(self, decision: dict[str, Any]) -> None:
        """Takes the keywords of `journal.decide`, with the request's id as `pending_id`."""
        self.decisions.append(decision)

    @workflow.query
    def pending(self) -> list[dict[str, Any]]:
        return self.progress.pending


async def work(client: Client) -> None:
    import psycopg

    logging.basicConfig()
    url = os.environ.get("DATABASE_URL", "")
    journal = PostgresJournal(lambda: psycopg.connect(url, connect_timeout=10), lease_seconds=LEASE)
    await Worker(
        client,
        task_queue=QUEUE,
        workflows=[Refund],
        activities=[Activities(journal).advance],
        max_concurrent_activities=int(os.environ.get("RUNS_AT_ONCE", "10")),
    ).run()


async def start(client: Client, order: str, amount: int) -> None:
    await client.start_workflow(
        Refund.run,
        args=[{"order": order, "amount": amount}, LEASE],
        id=f"refund-{order}",
        task_queue=QUEUE,
        id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY,
    )


async def show(client: Client, order: str) -> str:
    handle = client.get_workflow_handle(f"refund-{order}")
    if (described := await handle.describe()).status != WorkflowExecutionStatus.RUNNING:
        return await handle.result()
    waits = [f"{r['kind']}: {r['tool']}({r['arguments']})" for r in await handle.query("pending")]
    waits += [each.last_failure.message for each in described.raw_description.pending_activities]
    return "\n".join(filter(None, waits)) or "Working."


async def decide(client: Client, order: str, verdict: str) -> str:
    handle = client.get_workflow_handle(f"refund-{order}")
    requests = [r for r in await handle.query(Refund.pending) if verdict in ANSWERS[r["kind"]]]
    for request in requests:
        decision = {"pending_id": request["id"], "by": getpass.getuser(), **VERDICTS[verdict]}
        await handle.signal(Refund.decide, decision)
    return f"Decided: {len(requests)}."


async def main(command: str, *arguments: str) -> None:
    client = await Client.connect(os.environ.get("TEMPORAL_ADDRESS", "localhost:7233"))
    match command, arguments:
        case "worker", []:
            await work(client)
        case "start", [order, amount] if amount.isdecimal():
            await start(client, order, int(amount))
        case "show", [order]:
            print(await show(client, order))
        case verdict, [order] if verdict in VERDICTS:
            print(await decide(client, order, verdict))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    try:
        asyncio.run(main(*sys.argv[1:])) if sys.argv[1:] else print(__doc__)
    except (TemporalError, RuntimeError) as error:  # The second, when there is no server.
        sys.exit(f"Error: {error.__cause__ or error}")
    except KeyboardInterrupt:
        pass
