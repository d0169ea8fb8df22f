"""The agent loop: ask the model, run the tools that it calls, and go on until it answers.

An answer leaves the loop only if the agent was done. One that the token limit cut off is continued,
and one that was forced out of an agent still at work is an error that carries it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, assert_never

from crewai_py._util.frozen import changed, frozen
from crewai_py._util.json import Json, as_json
from crewai_py._util.text import render
from crewai_py.engine.history import READER, MessageHistory, TaskPrompt, retold
from crewai_py.engine.model import call_model
from crewai_py.engine.parsers import Answer, AskAgain, NextAction, Unfinished, UseTools
from crewai_py.engine.spec import AgentSpec
from crewai_py.engine.tool_modes import NativeMode, ReactMode, ToolMode
from crewai_py.engine.tools import Toolbox, ToolCache, listed
from crewai_py.errors import ConfigError, CrewError, ModelError, RunDiverged
from crewai_py.llm.messages import Message, Purpose, Request, ToolCall
from crewai_py.outputs import AgentUsage
from crewai_py.run.calling import RunContext, call_back, call_validators, name_of
from crewai_py.run.step import PLAIN, Serializer, Step
from crewai_py.schema import InvalidValue, Shape, to_json

if TYPE_CHECKING:
    from crewai_py.engine.compaction import Compactor
    from crewai_py.engine.streaming import TokenStream

MAX_MISSES = 3  # Replies in a row with nothing to act on.
MAX_CONTINUATIONS = 3
MAX_OVERFLOWS = 8  # For one turn.
_BROKEN_CALLS = frozenset({"bad_call", "cut_off"})  # The misses that may be attempts at a call.
_IMAGE_FAULTS = ("bad_request", "server", "overflow")  # How models that cannot see refuse.
_AT_WORK = ("task", "delegation")  # The purposes for which an agent has its tools.
_CONTEXT_NAMED = 5

Schema = Mapping[str, Any]


class AgentLoop:
    """The work on one prompt. It keeps its history, so a retry loses no tool result.

    Nothing of `agent` and `toolbox` is kept from one turn to the next.
    """

    def __init__(
        self,
        step: Step,
        agent: AgentSpec,
        prompt: TaskPrompt,
        purpose: Purpose,
        toolbox: Toolbox | None = None,
        tokens: TokenStream | None = None,
    ) -> None:
        self.agent, self.toolbox = agent, toolbox or Toolbox(agent, (), ToolCache())
        self.history = MessageHistory(prompt, agent.system, agent.prompts, agent.max_tool_output)
        self.tokens = tokens
        self._step, self._purpose = step, purpose
        self._modes: dict[AgentSpec, ToolMode] = {}
        self._turns = 0
        self._told = _opening(agent, prompt)
        """Since the last turn, apart from what other entries of the journal hold."""

    def tell(self, text: str) -> None:
        self._told.append(text)
        self.history.add(Message("user", text))

    async def answer(
        self, schema: Schema | None = None, may_use_tools: bool = True, is_inner: bool = False
    ) -> Answer:
        if self.agent.around and self._purpose in _AT_WORK and not is_inner:
            work = functools.partial(self.answer, schema, may_use_tools, is_inner=True)
            answer: Answer = await self.agent.around(self, self._step, work)
            return answer
        while True:
            outcome = await self._work(schema, may_use_tools)
            if isinstance(outcome, Answer):
                return outcome
            if not self._step.retries_reset():
                raise outcome

    async def typed_answer(
        self,
        shape: Shape,
        repairs: int,
        may_use_tools: bool = True,
        read: Callable[[str, Shape], Any] | None = None,
    ) -> tuple[str, Any]:
        """The answer as JSON text and as a value of `shape`. It is valid, or this raises."""
        left = repairs
        while True:
            answer = await self.answer(shape.schema, may_use_tools)
            try:
                typed = functools.partial(_typed, answer, shape, read)
                return await call_validators(self._step, typed)
            except InvalidValue as invalid:
                problems = invalid.problems
            if left == 0 and not self._step.retries_reset():
                from crewai_py.engine.unfinished import invalid_answer

                is_task = self._purpose == "task"
                who = self._who if is_task else f"Asked to {self._purpose}, {self.agent.llm.model}"
                raise invalid_answer(who, answer, problems, repairs + 1, is_task=is_task)
            left = left - 1 if left else repairs
            feedback = listed(problems)
            self._step.emit("structured_repair", name="schema", content={"feedback": feedback})
            self.tell(render(self.agent.prompts.repair, problems=feedback))
            # With tools off the server can enforce the schema. But a model that has not yet used
            # its tools gets one more chance to, or it could only make its values up.
            may_use_tools = may_use_tools and not self.toolbox.was_used and left > 0

    async def _work(self, schema: Schema | None, may_use_tools: bool) -> Answer | CrewError:
        """One agent's turns, up to its answer."""
        if self.agent.remote and self._purpose in _AT_WORK:
            return await self._ask_remote_agent()
        misses: list[str] = []
        for _ in range(self.agent.max_iter):
            turn = await self._turn(schema, may_use_tools)
            if isinstance(turn.action, AskAgain | Unfinished):
                turn = await self._followed_up(turn, may_use_tools)
            action = turn.action
            if isinstance(action, UseTools) and not may_use_tools:
                action = AskAgain("answer_now", action.said)
            match action:
                case Answer():
                    return self._answered(action, turn)
                case UseTools():
                    misses = []
                    if result := await self._use_tools(action, turn):
                        return result
                case AskAgain(reason, said):
                    self.history.add(Message("assistant", said))
                    self.tell(render(getattr(self.agent.prompts, reason)))
                    may_use_tools = may_use_tools and reason not in ("answer_now", "json_no_fit")
                    misses.append(reason)
                    if len(misses) == MAX_MISSES:
                        break
                case Unfinished("max_tokens", said):
                    from crewai_py.engine.unfinished import cut_off

                    return cut_off(self._who, said)
                case Unfinished():
                    pass  # It ended an earlier attempt, and max_iter has been raised since.
                case _:
                    assert_never(action)
        return await self._insist(schema, may_use_tools and self.toolbox.has_tools, misses)

    # One turn

    async def _turn(
        self,
        schema: Schema | None,
        may_use_tools: bool,
        *,
        is_best_effort: bool = False,
        is_streamed: bool = True,
    ) -> Turn:
        """What a best-effort turn answers is only for an error to carry."""
        tokens = self.tokens if is_streamed and not is_best_effort else None
        await self._prepare()
        step = self._step.child("llm_call", self.agent.llm.model, keyed_by="")
        step.attrs["purpose"], step.prompt = self._purpose, self._told
        needs_recap = self.toolbox.repeats.needs_recap(may_use_tools)
        try:
            async with step.gate(TURN_SERIALIZER):
                if not step.is_restored:
                    action, data = await self._ask(step, schema, may_use_tools, needs_recap, tokens)
                    if isinstance(action, Answer) and is_best_effort:
                        action = Unfinished("max_iter", action.text)
                    elif isinstance(action, Answer) and action.cut_off and not schema:
                        action = Unfinished("max_tokens", action.text)
                    step.result = Turn(action, data, self._told)
        except RunDiverged as error:
            if error.step == step.key and self._told:
                error.args = (f"{error}\nThe model would now be told: {self._told[-1][:500]}",)
            raise
        self._told = []
        if self._is_bounded:
            self._note_usage(step)
        turn: Turn = step.result
        return changed(turn, is_replayed=True) if step.is_restored else turn

    async def _prepare(self) -> None:
        """Make room for the next turn, or restore the room that an earlier attempt made."""
        step, agent, toolbox = self._step, self.agent, self.toolbox
        self._turns += 1
        if self.history.has_documents:
            from crewai_py.engine.files import make_readable

            await make_readable(step, agent, self.history)
        if step.will_restore_next("compaction", str(self._turns)):
            await self._compactor.restore(step, agent, toolbox, self._turns)
        if self.history.has_references or self.history.has_summary:
            self._offer_reader()
        if step.context.is_read_only or step.will_restore_next("llm_call"):
            return  # A replay reaches no server.
        if agent not in self._modes:  # First, since the model may now learn its window.
            step.check()
            self._modes[agent] = await self._choose_mode()
        if self._is_bounded:
            await self._compactor.make_room(step, agent, toolbox, self._turns)
            self._offer_reader()

    @property
    def _is_bounded(self) -> bool:
        agent = self.agent
        has_limit = agent.llm.context_window or agent.history.max_tokens
        return bool(has_limit or self.history.was_compacted)

    @functools.cached_property
    def _compactor(self) -> Compactor:
        from crewai_py.engine.compaction import Compactor

        return Compactor(self.history, may_offer_reader=self._purpose in _AT_WORK)

    def _offer_reader(self) -> None:
        """Not before something has left the prompt, when the provider's cache misses anyway."""
        history, toolbox = self.history, self.toolbox
        is_wanted = history.has_references or (history.has_summary and toolbox.has_tools)
        if is_wanted and self._purpose in _AT_WORK and not toolbox.has(READER):
            from crewai_py.engine.history_tool import HistoryTool

            if not toolbox.has_tools:
                self._modes.pop(self.agent, None)
            toolbox.add(HistoryTool.of(history, self.agent, self._compactor.window))

    def _note_usage(self, call: Step) -> None:
        for found in call.span.found:
            if isinstance(found, AgentUsage):
                estimate = self.history.tokens + self.toolbox.tokens
                self.history.note_usage(call.name, estimate, found.usage.prompt_tokens)

    async def _ask(
        self,
        step: Step,
        schema: Schema | None,
        may_use_tools: bool,
        needs_recap: bool,
        tokens: TokenStream | None,
    ) -> tuple[NextAction, Mapping[str, Any] | None]:
        """One reply, in whatever mode and at whatever length the model turns out to accept."""
        agent, toolbox = self.agent, self.toolbox
        if toolbox.has_conditions:
            await toolbox.check_conditions(step)
        overflows = 0
        while True:
            if agent not in self._modes:
                self._modes[agent] = await self._choose_mode()
            mode = self._modes[agent] if toolbox.specs else NativeMode()
            offered = toolbox.offered() if may_use_tools else []
            request = Request(
                self._messages(needs_recap and not mode.restates_work),
                tools=offered or toolbox.specs,
                tool_choice="none" if toolbox.specs and not offered else "auto",
                output_schema=schema,
                listener=tokens.hear if tokens and tokens.live else None,
                task=step.context.task,
                agent=agent.role,
                purpose=self._purpose,
            )
            request = mode.write(request)
            if tokens:
                tokens.begin_reply(mode.live)
            try:
                reply = await call_model(step, agent, request)
            except ModelError as error:
                if error.reason == "bad_call":
                    return AskAgain("bad_call"), None
                overflows += error.reason == "overflow"
                if not await self._adapt(step, request, error, overflows):
                    raise
            else:
                if tokens:
                    tokens.end_reply()
                if reply.server and request.tools and await self._suits_json_mode():
                    del self._modes[agent]  # The reply has shown what model this is.
                    continue
                return mode.read(reply, toolbox.has), reply.provider_data

    async def _suits_json_mode(self) -> bool:
        return self.agent.tool_mode == "auto" and await self.agent.llm.suggest_tool_mode() == "json"

    def _messages(self, needs_recap: bool) -> list[Message]:
        history, prompts = self.history, self.agent.prompts
        messages = history.messages()
        if history.has_calls and not self.toolbox.specs:  # Providers refuse calls with no tools.
            return retold(messages, prompts)
        if needs_recap:  # A small model copies a call that it sees itself make.
            at, end = history.task_position(), Message("user", render(prompts.recap_end))
            return messages[:at] + retold([*messages[at:], end], prompts, once=True)
        return messages

    async def _adapt(self, call: Step, request: Request, error: ModelError, overflows: int) -> bool:
        """Change what the model has objected to. False if nothing can be done."""
        agent, toolbox = self.agent, self.toolbox
        if error.reason == "overflow" and overflows <= MAX_OVERFLOWS:
            compactor, is_first = self._compactor, overflows == 1
            if await compactor.after_overflow(self._step, agent, toolbox, self._turns, is_first):
                self._offer_reader()
                return True
        if error.reason == "no_tools" and request.tools and agent.tool_mode == "auto":
            self._modes[agent] = ReactMode(agent.prompts)
            return True
        if error.reason in _IMAGE_FAULTS and self.history.hide_tool_images():
            call.warn_of(f"{self._who} was not shown a tool's images.", error)
            return True
        return False

    async def _choose_mode(self) -> ToolMode:
        agent = self.agent
        name = agent.tool_mode if self.toolbox.has_tools else "native"
        if name == "auto":
            name = await agent.llm.suggest_tool_mode()
        if name == "json":
            from crewai_py.engine.json_mode import JsonMode

            return JsonMode(agent, self.history, self.toolbox.may_have_effects)
        return ReactMode(agent.prompts) if name == "react" else NativeMode()

    # What a turn leads to

    async def _use_tools(self, action: UseTools, turn: Turn) -> Answer | None:
        """Returns the result of a tool that ends the task."""
        if self.tokens:
            self.tokens.discard()
        asked = [self.history.with_new_id(call) for call in action.calls]
        results = await self.toolbox.run(self._step, asked, turn.is_replayed)
        calls = [call for call, _ in results]
        self.history.add(
            Message("assistant", action.said, (), calls, provider_data=turn.provider_data),
            *[outcome.as_message(call) for call, outcome in results],
        )
        for call, outcome in results:
            if len(outcome.text) > self.agent.max_tool_output and not outcome.final:
                self._step.warn(f"A result of {call.name!r} was cut to max_tool_output.")
        return next((Answer(outcome.text) for _, outcome in results if outcome.final), None)

    def _answered(self, answer: Answer, turn: Turn) -> Answer:
        self.history.add(Message("assistant", answer.text, provider_data=turn.provider_data))
        return answer

    async def _ask_remote_agent(self) -> Answer | CrewError:
        from crewai_py.engine.remote import ask_remote_agent

        outcome = await ask_remote_agent(self._step, self.agent, self.history, self.tokens)
        if isinstance(outcome, Answer):
            self.history.add(Message("assistant", outcome.text))
        return outcome

    # When the agent does not finish

    async def _insist(
        self, schema: Schema | None, had_tools: bool, misses: list[str]
    ) -> Answer | CrewError:
        """Ask once more, with tools off. `misses` says why the latest replies were unusable."""
        from crewai_py.engine import unfinished

        is_confused = len(misses) == MAX_MISSES
        was_at_work = had_tools and (not is_confused or not _BROKEN_CALLS.isdisjoint(misses))
        is_refused = was_at_work and self.agent.on_max_iter == "fail"
        with self.history.digression():  # If a resume goes on from here, it has tools again.
            if self.toolbox.has_tools:
                self.tell(render(self.agent.prompts.answer_now))
            turn = await self._turn(schema, may_use_tools=False, is_best_effort=is_refused)
        turn = await self._continued(turn, may_use_tools=False)
        match turn.action:
            case Answer() as answer:
                if was_at_work:
                    why = "kept making unusable tool calls" if is_confused else "reached max_iter"
                    self._step.warn(f"{self._who} {why}, and was made to answer.")
                return self._answered(answer, turn)
            case Unfinished("max_tokens", said):
                return unfinished.cut_off(self._who, said)
            case other if is_confused:
                return unfinished.no_answer(self._who, other.said)
            case other:
                return unfinished.out_of_turns(self._who, other.said, self.agent.max_iter)

    async def _continued(self, turn: Turn, may_use_tools: bool) -> Turn:
        """`turn`, or if the token limit cut its text off, what that comes to when asked for more.

        The model keeps its tools, since the text may have been leading up to a call. The history
        keeps none of the parts.
        """
        if not (isinstance(turn.action, Unfinished) and turn.action.reason == "max_tokens"):
            return turn
        from crewai_py.engine.unfinished import joined_parts, last_words

        begun = turn.action.said
        for _ in range(MAX_CONTINUATIONS):
            told = render(self.agent.prompts.go_on, last_words=last_words(begun))
            turn = await self._ask_aside(told, may_use_tools, after=begun)
            match turn.action:
                case UseTools() if may_use_tools:
                    return turn
                case Answer(text) if whole := joined_parts(begun, text):
                    return Turn(Answer(whole))
                case Unfinished(_, text) if longer := joined_parts(begun, text):
                    begun = longer
                case _:
                    break
        # It is not shown what it wrote, or its reply might be only the rest of that.
        turn = await self._ask_aside(render(self.agent.prompts.cut_off), may_use_tools)
        if isinstance(turn.action, Answer):
            self._step.warn(
                f"{self._who} was cut off by the token limit, and answered more briefly."
            )
        elif not (may_use_tools and isinstance(turn.action, UseTools)):
            return Turn(Unfinished("max_tokens", begun))
        return turn

    async def _followed_up(self, turn: Turn, may_use_tools: bool) -> Turn:
        if isinstance(turn.action, AskAgain) and turn.action.reason == "json_check":
            told = render(self.agent.prompts.json_check)
            return await self._ask_aside(told, may_use_tools, after=turn.action.said)
        return await self._continued(turn, may_use_tools)

    async def _ask_aside(self, told: str, may_use_tools: bool, after: str = "") -> Turn:
        with self.history.digression():
            self.history.add(Message("assistant", after))
            self.tell(told)
            return await self._turn(None, may_use_tools, is_streamed=False)

    @property
    def _who(self) -> str:
        return self.agent.named_at(self._step)


async def briefed(step: Step, agent: AgentSpec, prompt: TaskPrompt) -> TaskPrompt:
    """With what the agent recalls, and the instructions that it has for this run."""
    if agent.memory or agent.knowledge:
        from crewai_py.engine.recall import with_recalled

        prompt = await with_recalled(step, agent, prompt)
    if callable(agent.instructions):
        ask = functools.partial(_ask_for_instructions, agent.instructions)
        prompt = changed(prompt, system=await step.child("instructions").run(ask, PLAIN))
    return prompt


async def _ask_for_instructions(function: Callable[..., Any], step: Step) -> str:
    text = await call_back(step, "instructions", function, RunContext(step))
    if not isinstance(text, str | None):
        kind = type(text).__name__
        raise ConfigError(f"The instructions {name_of(function)} returned a {kind}. Return a text.")
    step.content["output"] = text
    return text or ""


def answer_format(agent: AgentSpec, shape: Shape) -> str:
    return render(agent.prompts.answer_format, schema=as_json(shape.schema))


def _typed(
    answer: Answer, shape: Shape, read: Callable[[str, Shape], Any] | None
) -> tuple[str, Any]:
    from crewai_py.engine.loose_json import whole_json
    from crewai_py.engine.structured import read_structured

    # 12 may be the start of 125, but a closing bracket shows that nothing is missing.
    if answer.cut_off and whole_json(answer.text) is None:
        raise InvalidValue("it was cut off: be briefer")
    data = (read or read_structured)(answer.text, shape)
    return as_json(data), shape.load(data)


# A turn, as the journal holds it: the next action and not the raw reply, so that a paused run
# survives a change to the parsers, or to what counts as a finished answer.


@frozen
class Turn:
    action: NextAction
    provider_data: Mapping[str, Any] | None = None
    prompt: Sequence[str] = ()
    """For a reader of the journal: what the model was told that no other entry holds."""
    is_replayed: bool = False


def _opening(agent: AgentSpec, prompt: TaskPrompt) -> list[str]:
    """The `prompt` of a first turn. Context is only named, or a long crew would be quadratic."""
    names = [name for name, _ in prompt.context[-_CONTEXT_NAMED:]]
    if more := len(prompt.context) - len(names):
        names.insert(0, f"{more} earlier tasks")
    system = agent.system.content if agent.system else ""
    context = f"[The answers of: {', '.join(names)}]" if names else ""
    given = (prompt.description, prompt.expected_output, prompt.message, prompt.instructions)
    return [text for text in (system, context, *given) if text]


def _store(turn: Turn) -> Json:
    stored: Json
    match turn.action:
        case Answer(text, cut_off):
            stored = {"answer": text, "cut_off": cut_off}
        case UseTools(calls, said):
            listed = [{"name": c.name, "arguments": _json(c.arguments), "id": c.id} for c in calls]
            stored = {"calls": listed, "said": said}
        case AskAgain(reason, said):
            stored = {"ask_again": reason, "said": said}
        case Unfinished(limit, said):
            stored = {"unfinished": limit, "said": said}
    more = {
        "prompt": turn.prompt,
        "provider_data": turn.provider_data and _json(turn.provider_data),
    }
    return stored | {name: value for name, value in more.items() if value}


def _load(stored: Json) -> Turn:
    action: NextAction
    if "answer" in stored:
        action = Answer(stored["answer"], stored["cut_off"])
    elif "calls" in stored:
        action = UseTools([ToolCall(**call) for call in stored["calls"]], stored["said"])
    elif "unfinished" in stored:
        action = Unfinished(stored["unfinished"], stored["said"])
    else:
        action = AskAgain(stored["ask_again"], stored["said"])
    data = stored.get("provider_data")
    return Turn(action, data if isinstance(data, dict) else None)


def _json(value: Any) -> Any:
    """A model's slip, such as NaN, must not end the run: as text, it goes back to the model."""
    try:
        return to_json(value)
    except InvalidValue:
        return repr(value)


TURN_SERIALIZER = Serializer(_store, _load, is_effect=True)
