"""A conversation with an agent or a crew."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, Unpack

from crewai_py._util.checks import as_list, expect, expect_text
from crewai_py._util.json import Json
from crewai_py._util.lazy import lists_keywords
from crewai_py._util.text import excerpt, render
from crewai_py.agent import Agent, Answerer, MessageOptions, message_run
from crewai_py.engine.crew import CrewRun
from crewai_py.engine.history import Past
from crewai_py.engine.past import (
    answered_entries,
    asked_message,
    dropped_entry,
    given_past,
    messages_of,
    past_of,
    tool_effects,
)
from crewai_py.engine.prompts import Prompts
from crewai_py.engine.recall import open_inputs, private_memory, refuse_chosen_scope
from crewai_py.engine.spec import Compile
from crewai_py.errors import (
    ConfigError,
    CrewError,
    JournalError,
    RunBusy,
    RunCancelled,
    RunDiverged,
    RunNotFound,
    RunPaused,
    is_public,
    log_error,
    public_description,
)
from crewai_py.journal.base import Journal
from crewai_py.llm.base import Prompt, as_messages
from crewai_py.llm.messages import Document, Image, Message, named_sources
from crewai_py.outputs import CrewOutput, Output, Usage, Value
from crewai_py.run.blocking import run_blocking
from crewai_py.run.events import Event, EventQueue
from crewai_py.run.start import RunOptions, loaded_inputs, run_config, stored_inputs
from crewai_py.run.step import LOGGER
from crewai_py.run.stream import RunStream
from crewai_py.run.turns import StoredTurnLog, TurnLog, Turns, inherited_owner, run_id_for
from crewai_py.tools.base import Tool, ToolContext, tool


@lists_keywords
class Conversation:
    """It holds the messages, so the agent or crew stays free to serve other people.

    Each turn is an ordinary run, which sees the earlier ones with their tool calls. With an `id`
    and a journal, the conversation is stored under that id and its `owner`, and any process can
    go on with it.
    """

    def __init__(
        self,
        partner: Answerer,
        messages: Prompt = (),
        *,
        id: str | None = None,
        **options: Unpack[MessageOptions],
    ) -> None:
        """`messages` come before the first turn. `options` apply to every turn."""
        ok = isinstance(partner, Answerer) and not isinstance(partner, type)
        expect(ok, "Conversation()", "an Agent or a Crew", partner)
        expect_text(id, "Conversation(id=)", required=id is not None)
        expect_text(options.get("owner"), "Conversation(owner=)")
        if "owner" not in options and (owner := inherited_owner()) is not None:
            options["owner"] = owner
        self.partner, self.id = partner, id
        self._opening, self._options = as_messages(messages), options
        journal = self._journal_of(options)
        if journal and options.get("run_id"):
            raise ConfigError("Each turn is a run: give run_id= to send(), or id= to Conversation.")
        given_past(self._opening)  # Its mistakes show now.
        self._log = TurnLog()
        self._usage: dict[str, Usage] = {}
        """By turn, if it is not stored."""
        self._unstored_key = f"conversation:{os.urandom(12).hex()}"
        self.key: str | None = None
        """The id that the journal keeps it under, for `journal.delete` and `runs(batch=)`."""
        if id is not None:
            if not isinstance(journal, Journal):
                raise ConfigError("A conversation with an id= is stored, so it needs a journal=.")
            self._log = StoredTurnLog(journal, id, options.get("owner"))
            self.key = self._log.key

    @property
    def messages(self) -> list[Message]:
        """What the user said, and the answers. A result's `messages` has the tool calls too."""
        messages = list(self._opening)
        for asked, answer in self._log.read().answered():
            messages += [asked_message(asked), Message("assistant", answer["text"])]
        return messages

    @property
    def token_usage(self) -> Usage:
        """That of all its turns, also those that failed or wait."""
        if self.key and isinstance(journal := self._journal_of(self._options), Journal):
            with contextlib.suppress(RunNotFound):
                return journal.run(self.key).token_usage
            return Usage()
        return sum(self._usage.values(), Usage())

    def send(self, message: str, **options: Unpack[MessageOptions[Value]]) -> CrewOutput[Value]:
        """Answer `message`, after finishing any turn that was paused or cut short by a crash.

        If that turn still waits for a person, this raises its `RunPaused`, and `message` is not
        kept: send it again later.
        """
        return run_blocking(self.send_async(message, **options))

    async def send_async(
        self, message: str, **options: Unpack[MessageOptions[Value]]
    ) -> CrewOutput[Value]:
        return await self._prepare(message, options)(None)

    def send_stream(
        self, message: str, *, hold: bool | None = None, **options: Unpack[MessageOptions[Value]]
    ) -> RunStream[CrewOutput[Value]]:
        return RunStream(self._prepare(message, options), hold)

    def resume(self, **options: Unpack[MessageOptions[Value]]) -> CrewOutput[Value]:
        """Finish the turn that was paused, was cut short or failed, with no new message."""
        return run_blocking(self.resume_async(**options))

    async def resume_async(self, **options: Unpack[MessageOptions[Value]]) -> CrewOutput[Value]:
        return await self._take_turn(None, self._options | options, None)

    def resume_stream(
        self, *, hold: bool | None = None, **options: Unpack[MessageOptions[Value]]
    ) -> RunStream[CrewOutput[Value]]:
        return RunStream(functools.partial(self._take_turn, None, self._options | options), hold)

    def _prepare(
        self, text: str, given: MessageOptions
    ) -> Callable[[EventQueue | None], Awaitable[CrewOutput]]:
        expect_text(text, "A conversation's message", required=True)
        options = self._options | given
        inputs = options.get("inputs") or {}
        expect(hasattr(inputs, "keys"), "inputs=", "a dict", inputs)
        images = [Image.load(each).as_url for each in as_list(options.pop("images", ()), "images=")]
        asked: Json = {"type": "asked", "text": text, "images": images}
        if sources := named_sources(options.pop("input_files", None), "input_files="):
            documents = (Document.load(source, name) for name, source in sources)
            asked["files"] = [[each.as_url, each.name] for each in documents]
        return functools.partial(self._take_turn, asked, options)

    async def _take_turn(
        self, asked: Json | None, options: MessageOptions, queue: EventQueue | None
    ) -> CrewOutput:
        for name in ("owner", "journal") if self.id else ():
            if options.get(name) != self._options.get(name):
                raise ConfigError(f"A stored conversation has one {name}: give it at the start.")
        if asked and isinstance(self._journal_of(options), Journal):
            asked = asked | {"inputs": stored_inputs(options.get("inputs") or {})}
            asked |= {"run_id": options["run_id"]} if options.get("run_id") else {}
        with private_memory(self.key or self._unstored_key):
            return await self._take_claimed_turn(asked, options, queue)

    async def _take_claimed_turn(
        self, asked: Json | None, options: MessageOptions, queue: EventQueue | None
    ) -> CrewOutput:
        async with self._log.claimed(may_create=asked is not None) as turns:
            if asked and "inputs" in asked and "run_id" not in asked:
                speaker = self.key or options.get("owner")
                run_id = await run_id_for(asked, self._log, turns, self.id or "", speaker)
                asked = asked | {"run_id": run_id}
            if asked and (earlier := await self._as_first_delivered(turns, asked)):
                return await self._new_run(earlier, asked, options).run(queue)
            # The same message again goes on with its run, so that no tool does its work twice.
            last = turns.unfinished() or turns.failed()
            if last and (asked is None or asked.items() <= last.items()):
                return await self._answer(turns, last, options, queue)
            if asked is None:
                raise ConfigError("This conversation has no unfinished turn to resume.")
            finished, warnings = await self._finish(turns, options, queue)
            output = await self._answer(turns, asked, options, queue)
            output.earlier_answer, output.warnings = finished, [*warnings, *output.warnings]
            return output

    async def _as_first_delivered(self, turns: Turns, asked: Json) -> Turns | None:
        """If the message has been answered before, the turns as they were when it came."""
        if run_id := asked.get("run_id"):
            turns = await self._log.with_turn(turns, run_id)
            for earlier, _ in turns.answered():
                if earlier.get("run_id") == run_id:
                    return turns.up_to(earlier)
        return None

    async def _finish(
        self, turns: Turns, options: MessageOptions, queue: EventQueue | None
    ) -> tuple[str, list[str]]:
        """The answer to a turn that is unfinished, and its warnings.

        One that fails is dropped with a warning, and the new message goes ahead.
        """
        if not (unfinished := turns.unfinished()):
            return "", []
        shared: Any = {k: v for k, v in options.items() if k in RunOptions.__optional_keys__}
        try:
            output = await self._answer(turns, unfinished, self._options | shared, None)
        except CrewError as error:
            if turns.unfinished():
                raise
            dropped = "The turn before this one was dropped."
            if not is_public(error):
                log_error(LOGGER, dropped, error, logging.WARNING)
            return "", [f"{dropped} {public_description(error)}"]
        if queue:
            about: Json = {"run_id": output.run_id, "time": time.time()}
            queue.put(Event(type="earlier_answer", text=output.raw, output=output, **about))
        return output.raw, output.warnings

    async def _answer(
        self, turns: Turns, asked: Json, options: MessageOptions, queue: EventQueue | None
    ) -> CrewOutput:
        was_open = asked is turns.unfinished()
        if not was_open:
            await turns.add(asked)
        run = None
        try:
            run = self._new_run(turns, asked, options)
            output = await run.run(queue)
        except BaseException as error:
            waits = isinstance(error, RunPaused | RunBusy | JournalError)
            # A bad deployment must not cost a turn that a person may already have approved.
            mendable = was_open and isinstance(error, ConfigError | RunDiverged)
            if not ("run_id" in asked and (waits or mendable)):
                final = isinstance(error, RunCancelled | RunDiverged | RunNotFound)
                await turns.add(await self._dropped(run, turns, asked, options) | {"final": final})
            raise
        finally:
            if run and run.step and not self.key:
                usage = Output()._add_findings(run.step.span).token_usage
                self._usage[asked.get("run_id") or str(len(turns))] = usage
        await turns.add(*_answered(run, asked, output))
        return output

    def _new_run(self, turns: Turns, asked: Json, options: MessageOptions) -> CrewRun:
        options = options | {"images": (), "input_files": None}  # They are in the message.
        if "run_id" in asked:
            options |= {"run_id": asked["run_id"], "inputs": loaded_inputs(asked["inputs"])}
        past, message = self._past(turns), asked_message(asked)
        return message_run(self.partner, past, message, options, part_of=self.key)

    def _past(self, turns: Turns) -> Past:
        opening, log, length = self._opening, self._log, len(turns)
        # Unless a checkpoint hides some, they are all at hand.
        ended = None if turns.skipped else turns.ended()

        @functools.cache
        def read_whole() -> list[Message]:
            return [*opening, *messages_of(log.read(length).ended() if ended is None else ended)]

        return past_of(opening, turns, read_whole)

    async def _dropped(
        self, run: CrewRun | None, turns: Turns, asked: Json, options: MessageOptions
    ) -> Json:
        """With what its tools have done, in this attempt or an earlier one."""
        step, journal = run and run.step, self._journal_of(options)
        entries = step.earlier_entries() if step else ()
        if not entries and "run_id" in asked and isinstance(journal, Journal):
            with contextlib.suppress(RunNotFound, JournalError):  # Its run could not be claimed.
                stored = await journal.entries_async(asked["run_id"], owner=options.get("owner"))
                entries = (
                    [x.data for x in stored] if stored[0].data.get("batch") == self.key else ()
                )
        effects = tool_effects(entries, step.span if step else None)
        past, prompts = (run.crew.past, run.crew.prompts) if run else (self._past(turns), Prompts())
        return dropped_entry(past, effects, prompts)

    def _journal_of(self, options: MessageOptions) -> object:
        return options.get("journal") or getattr(self.partner, "journal", None)


def _answered(run: CrewRun, asked: Json, output: CrewOutput) -> list[Json]:
    crew, tasks = run.crew, run.task_runs
    roles = {role: agent.declared_role for agent in crew.agents.values() for role in agent.roles}
    agents = {
        each.task.name: roles.get(each.output.agent, "")
        for each in tasks
        if each.output and each.task.agent and (crew.has_handoffs or crew.past.agents)
    }
    states = {each.task.name: dict(each.step.context.state) for each in tasks}
    works = [work for each in tasks for work in each.works]
    return answered_entries(crew.past, asked, output.raw, works, agents, states)


# Chatting with a crew: a host talks with a person, gathers the crew's inputs, and runs it.


def chat_with(compile: Compile, llm: Any, id: str | None, options: MessageOptions) -> Conversation:
    crew = compile().declared
    of_crew: MessageOptions = {
        "journal": crew.journal,
        "reviewer": crew.reviewer,
        "decision_timeout": crew.decision_timeout,
    }
    return Conversation(_host(compile, llm, options), id=id, **of_crew | options)


def _host(compile: Compile, llm: Any, options: MessageOptions) -> Agent:
    """The inputs in `options` are the program's, so the model is not asked for them."""
    crew = compile()
    known = {**(options.get("inputs") or {}), "message": "..."}
    wanted = open_inputs(crew, known, options.get("owner"))
    prompts = crew.prompts
    tasks = "\n".join(f"- {excerpt(task.description)}" for task in crew.tasks)
    return Agent(
        "Host",
        llm=crew.first_model if llm is None else llm,
        tools=[_as_tool(compile, wanted, render(prompts.run_crew, tasks=tasks))],
        system_prompt=prompts.host,
        prompts=prompts,
    )


def _as_tool(compile: Compile, inputs: list[str], description: str) -> Tool:
    async def run_crew(_turn: ToolContext[Any], /, **gathered: str) -> str:
        crew, inputs = compile(), {**gathered, **_turn.inputs}
        run = {"owner": _turn.owner, "deps": _turn.deps, "run_id": _turn.run_id}
        await refuse_chosen_scope(crew, _turn.inputs, inputs, run)
        config = run_config(inputs, {}, crew.declared)
        return (await CrewRun(compile, config).run()).raw

    return tool(
        run_crew,
        description=description,
        args_schema={
            "type": "object",
            "properties": {name: {"type": "string", "minLength": 1} for name in inputs},
            "required": inputs,
            "additionalProperties": False,
        },
        # The crew joins the turn's run, so a second attempt replays it and repeats none of it.
        idempotent=True,
        result_as_answer=True,
        on_error=_fail_the_turn,
    )


def _fail_the_turn(error: Exception) -> NoReturn:
    """A model that is told of the failure would run the whole crew again."""
    raise error
