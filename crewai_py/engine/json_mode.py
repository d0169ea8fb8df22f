"""Constrained JSON: how a small model is asked to call tools.

Such a model copies whatever it sees itself say, and answers from its head whenever it may. So each
turn is one fresh question that restates the work so far, and the server holds the reply to a
schema: a list of steps, or an ending. An ending is always allowed, so that no tool is ever forced.

On a CPU the prompt is the cost, and a server evaluates only what follows the part that it has seen.
So every request starts with the same examples, and a later turn only adds to the first question.

The wording and the order of the examples were tuned on tests/benchmarks/bfcl.py and
tests/benchmarks/small_model, so run both after any change.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from crewai_py._util.json import as_json
from crewai_py._util.text import render
from crewai_py.engine.call_evidence import Evidence, reads_like_a_lookup
from crewai_py.engine.history import MessageHistory, joined, retold
from crewai_py.engine.json_plan import UNKNOWN, LaterStep, Plan, PlanStep, WorkSoFar, read_steps
from crewai_py.engine.loose_json import whole_json
from crewai_py.engine.parsers import Answer, AskAgain, IsTool, NextAction, UseTools
from crewai_py.engine.spec import AgentSpec
from crewai_py.engine.streaming import LiveJson
from crewai_py.engine.tool_modes import NativeMode
from crewai_py.llm.messages import Message, Reply, Request, ToolCall, ToolSpec
from crewai_py.llm.schemas import closed, inlined

Schema = Mapping[str, Any]

# The key that ends a task decides how readily a small model takes it. Offered "answer" before it
# has a result, or after an error, it makes one up.
_UNAIDED, _GIVE_UP, _ANSWER = "textbook_knowledge", "give_up", "answer"
_NEXT_CALL, _CORRECTED_CALL, _VERDICT = "next_call", "corrected_call", "appropriate"
_LAST_STEP = {"step": _ANSWER}  # With no such step to write, it goes on through all of its tools.
_TEXT = {"anyOf": [{"type": "string"}, {"type": "number"}]}  # Kept from a number, it writes "?".
_MOST_STEPS = 9
_SHORT_RESULT = 60
_SEPARATE_PARTS = re.compile(r"\b(?:and|also|plus|as well)\b", re.IGNORECASE)


class JsonMode(NativeMode):
    """It still reads the other forms, for a server that ignores the schema."""

    _is_held_to_schema = True
    restates_work = True

    def __init__(
        self, agent: AgentSpec, history: MessageHistory, may_have_effects: Callable[[str], bool]
    ) -> None:
        self._prompts, self._history = agent.prompts, history
        self._may_have_effects = may_have_effects
        # What was last written, and so how its reply is read.
        self._request = Request(())
        self._progress = WorkSoFar((), may_have_effects)
        self._ending = ""
        self._in_doubt: list[PlanStep] = []

    def write(self, request: Request) -> Request:
        prompts, at = self._prompts, self._history.task_position()
        earlier = retold(request.messages[:at], prompts)
        task, *work = request.messages[at:]
        is_check = len(work) > 1 and work[-1].content == render(prompts.json_check)
        self._in_doubt = read_steps(work[-2].content) if is_check else []
        if self._in_doubt:
            del work[-2:]
        may_call = request.tool_choice == "auto"
        self._request, self._progress = request, WorkSoFar(work, self._is_effect)
        self._ending = _ending(self._progress, may_call)
        messages = [
            Message("system", render(prompts.json)),
            *(message for example in _EXAMPLES for message in self._shown(*example)),
            *(Message("user", each.content) if each.role == "system" else each for each in earlier),
            self._question(request.tools, task, work),
        ]
        schema = _reply_schema(request, self._progress, self._ending)
        if may_call and not work and self._named_lookups():
            schema["anyOf"].pop()  # It can still decline, with "?" or with no call among its steps.
        if self._in_doubt:
            proposal = _compact({"steps": [self._in_doubt[0].as_json()]})
            messages += [Message("assistant", proposal), request.messages[-1]]
            schema = _object_of(**{_VERDICT: {"type": "boolean"}})
        return dataclasses.replace(
            request, messages=joined(messages), tools=(), tool_choice="auto", output_schema=schema
        )

    def live(self) -> LiveJson:
        return LiveJson(None if self._request.output_schema else self._ending)

    def read(self, reply: Reply, is_tool: IsTool) -> NextAction:
        text = (self._text_of(reply) or "").strip()
        if self._in_doubt:
            verdict = whole_json(text)
            if isinstance(verdict, dict) and verdict.get(_VERDICT) is True:
                return self._follow(self._in_doubt, is_confirmed=True)
            return self._no_call()
        action: NextAction | None = None
        if not reply.tool_calls:
            if steps := read_steps(text) or _read_call(text):
                return self._follow(steps, is_confirmed=False)
            action = self._read_json(text, reply.finish_reason == "length", is_tool)
        action = action or super().read(reply, is_tool)
        if not isinstance(action, UseTools):
            return action
        fresh = [call for call in action.calls if not self._progress.is_spent(call)]
        return UseTools(fresh, action.said) if fresh else AskAgain("answer_now")

    def _follow(self, steps: list[PlanStep], *, is_confirmed: bool) -> NextAction:
        told = (each for each in self._request.messages if each.role != "assistant")
        evidence = Evidence("\n".join(each.content for each in told))
        plan = Plan(steps, self._request.tools, self._progress, evidence)
        if not plan.calls:
            return self._no_call()
        if plan.is_doubtful and not is_confirmed:
            return AskAgain("json_check", _compact({"steps": [s.as_json() for s in plan.steps]}))
        later = plan.later()
        if not self._progress.results:  # It often forgets the last part of a task.
            used = [x for x in self._request.tools if any(x.name == s.call.name for s in steps)]
            is_chain = not _SEPARATE_PARTS.search(self._asked)
            later += [LaterStep(x.name, "", is_chain) for x in self._named_lookups(beside=used)]
        return UseTools(plan.calls, "\n".join(step.as_note() for step in later))

    def _no_call(self) -> AskAgain:
        return AskAgain("answer_now" if self._progress.results else "json_no_fit")

    def _named_lookups(self, beside: Sequence[ToolSpec] = ()) -> list[ToolSpec]:
        lookups, evidence = filter(reads_like_a_lookup, self._request.tools), Evidence(self._asked)
        return [tool for tool in lookups if evidence.names(tool, beside)]

    @property
    def _next_step(self) -> LaterStep | None:
        is_due = self._request.tool_choice == "auto" and not self._progress.has_failed
        return next(iter(self._progress.planned), None) if is_due else None

    @property
    def _asked(self) -> str:
        """The task without its context, which may mention anything."""
        prompt = self._history.prompt
        return f"{prompt.description} {prompt.message}"

    def _is_effect(self, name: str) -> bool:
        named = (tool for tool in self._request.tools if tool.name == name)
        return self._may_have_effects(name) and not any(map(reads_like_a_lookup, named))

    def _read_json(self, text: str, is_cut_off: bool, is_tool: IsTool) -> NextAction | None:
        value = whole_json(text)
        if value is None and is_cut_off and text.startswith("{"):
            begun = "".join(piece for _, piece in self.live().feed(text))
            return Answer(begun, cut_off=True) if begun.strip() else AskAgain("cut_off")
        schema = self._request.output_schema
        match value:
            case {"steps": list()}:
                return self._no_call()
            case {"name": str(name), "arguments": dict(answer)}:
                if is_tool(name) or name not in (self._ending, _ANSWER):
                    return UseTools([ToolCall(name, answer)])
                is_whole = schema and schema.get("type") == "object"
                answer = answer if is_whole else answer.get("text", answer or "")
            case dict() if value.keys() in ({self._ending}, {_ANSWER}):
                [answer] = value.values()
            case _:
                return None
        said = answer.strip() if isinstance(answer, str) and not schema else as_json(answer)
        return AskAgain("empty") if said in ("", UNKNOWN) else Answer(said)

    def _shown(self, tools: Sequence[ToolSpec], task: str, *steps: PlanStep | str) -> list[Message]:
        listed = [step.as_json() for step in steps if isinstance(step, PlanStep)]
        reply = {"steps": [*listed, _LAST_STEP]} if listed else {_UNAIDED: steps[0]}
        question = self._question(tools, Message("user", task), ())
        return [question, Message("assistant", _compact(reply))]

    def _question(
        self, tools: Sequence[ToolSpec], task: Message, work: Sequence[Message]
    ) -> Message:
        text = render(
            self._prompts.json_turn,
            tools="\n".join(map(_signature, tools)),
            task=task.content,
            done="\n".join(self._retold(each) for each in work if not each.tool_calls),
            advice=self._advice() if work else "",
        )
        images = [image for each in (task, *work) for image in each.images]
        documents = [document for each in (task, *work) for document in each.documents]
        return Message("user", text, images, documents=documents)

    def _advice(self) -> str:
        prompts, progress = self._prompts, self._progress
        if progress.has_failed:
            return render(prompts.json_retry) if self._request.tool_choice == "auto" else ""
        if not (step := self._next_step):
            return ""
        last = progress.results[-1].content
        result = last if len(last) <= _SHORT_RESULT else "the result"
        if not step.words and not step.needs_result:
            return render(prompts.json_also, name=step.tool, result=result)
        advice = render(prompts.json_step, step=step.words)
        if step.needs_result:
            advice += " " + render(prompts.json_next, name=step.tool, result=result)
        return advice.strip()

    def _retold(self, message: Message) -> str:
        if call := message.answers:
            # The model would copy the arguments, where it should correct them or use the result.
            values = {"name": call.name, "arguments": _compact(call.arguments)}
            if not message.failed:
                if self._next_step and self._next_step.needs_result:
                    values["arguments"] = "()"
                return render(self._prompts.json_result, result=message.content, **values)
            if self._progress.has_failed:
                values["arguments"] = ""
            # Told twice that a call failed, the model no longer reads why.
            lead = render(self._prompts.tool_failed, name=call.name, error="")
            why = message.content.removeprefix(lead)
            return render(self._prompts.json_failure, result=why, **values)
        if message.role == "assistant":
            return render(self._prompts.earlier_answer, answer=message.content)
        return message.content


def _read_call(text: str) -> list[PlanStep]:
    value = whole_json(text)
    match isinstance(value, dict) and (value.get(_NEXT_CALL) or value.get(_CORRECTED_CALL)):
        case {"name": str(name), "arguments": dict(arguments)}:
            return [PlanStep("", ToolCall(name, arguments))]
    return []


def _ending(progress: WorkSoFar, may_call: bool) -> str:
    if not progress.results:
        return _UNAIDED if may_call else _ANSWER
    is_unfinished = may_call and (progress.has_failed or progress.planned)
    return _GIVE_UP if is_unfinished or all(x.failed for x in progress.results) else _ANSWER


# The schema of a reply


def _reply_schema(request: Request, progress: WorkSoFar, ending: str) -> dict[str, Any]:
    """A list of steps at first. Later one call, since a list would start over."""
    answer = inlined(request.output_schema) if request.output_schema else _TEXT
    tools = request.tools if request.tool_choice == "auto" else ()
    if progress.planned and not progress.has_failed:
        tools = [tool for tool in tools if tool.name == progress.planned[0].tool] or tools
    choices = [_object_of(**{ending: answer})]
    if tools and progress.results:
        key = _CORRECTED_CALL if progress.has_failed else _NEXT_CALL
        calls = [_object_of(name={"const": x.name}, arguments=_arguments(x)) for x in tools]
        choices.insert(0, _object_of(**{key: {"anyOf": calls}}))
    elif tools:
        step = {"anyOf": [*map(_step_schema, tools), _object_of(step={"const": _ANSWER})]}
        steps = {"type": "array", "items": step, "minItems": 1, "maxItems": _MOST_STEPS}
        choices.insert(0, _object_of(steps=steps))
    return {"type": "object", "anyOf": choices}


def _step_schema(tool: ToolSpec) -> dict[str, Any]:
    arguments = _arguments(tool)
    arguments["properties"] = properties = dict(arguments.get("properties", {}))
    for name in properties.keys() & arguments.get("required", ()):
        if properties[name] != {"type": "string"}:
            properties[name] = {"anyOf": [properties[name], {"const": UNKNOWN}]}
    return _object_of(step={"type": "string"}, name={"const": tool.name}, arguments=arguments)


def _arguments(tool: ToolSpec) -> dict[str, Any]:
    """Without bounds and patterns, some of which no server can make a grammar of."""
    whole = inlined(tool.parameters)
    return dict(closed(whole, all_required=False) or whole)


def _object_of(**properties: Any) -> dict[str, Any]:
    sealed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **sealed}


# Tools and values, as the model reads them


def _signature(tool: ToolSpec) -> str:
    parameters = inlined(tool.parameters)
    notes = (
        f"{name}: {each['description']}"
        for name, each in parameters.get("properties", {}).items()
        if each.get("description")
    )
    return " ".join([f"- {tool.name}({_fields(parameters)}): {tool.description}", *notes])


def _fields(schema: Schema) -> str:
    required = schema.get("required", ())
    return ", ".join(
        f"{name}{'' if name in required else '?'}: {_type(each)}"
        for name, each in schema.get("properties", {}).items()
    )


def _type(schema: Schema) -> str:
    kind = schema.get("type", "any")
    if "enum" in schema:
        return "|".join(map(_compact, schema["enum"]))
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return "|".join(map(_type, choices))
    if kind == "array":
        return f"list[{_type(schema.get('items', {}))}]"
    if schema.get("properties"):
        return f"{{{_fields(schema)}}}"
    return "|".join(kind) if isinstance(kind, list) else str(kind)


def _compact(value: Any) -> str:
    """Some tokenizers split a space and a quote wrongly, and the model then writes junk."""
    return json.dumps(value, ensure_ascii=False, default=str, separators=(",", ":"))


# The examples: the tools if they are new, the task, and its steps or its answer


def _tool(name: str, description: str, **types: str) -> ToolSpec:
    schema = _object_of(**{key.rstrip("_"): {"type": kind} for key, kind in types.items()})
    return ToolSpec(
        name, description, schema | {"required": [key for key in types if key[-1] != "_"]}
    )


def _step(step: str, name: str, **arguments: Any) -> PlanStep:
    return PlanStep(step, ToolCall(name, arguments))


_BOOKS = [
    _tool("born", "A person's year of birth.", person="string"),
    _tool("author", "The author of a book.", title="string"),
    _tool("renew", "Renew a loan.", title="string"),
]
_TRAVEL = [
    _tool("length", "The length of a trail.", trail="string"),
    _tool("subtract", "Subtract b from a.", a="number", b="number"),
    _tool("find_bus", "Look up a bus.", town="string", after_hour_="integer", direct_="boolean"),
]
_EXAMPLES: list[tuple[Sequence[ToolSpec], str, *tuple[PlanStep | str, ...]]] = [
    (
        _BOOKS,
        "Who wrote Dune and Ulysses? Also renew Dune.",
        _step("find who wrote Dune", "author", title="Dune"),
        _step("find who wrote Ulysses", "author", title="Ulysses"),
        _step("renew Dune", "renew", title="Dune"),
    ),
    (
        (),
        "What is the birth year of Emma's author?",
        _step("find the author of Emma", "author", title="Emma"),
        _step("find that author's birth year", "born", person=UNKNOWN),
    ),
    (
        _TRAVEL,
        "I have walked 12 km of the Ridgeway. How much is left?",
        _step("find the length of the Ridgeway", "length", trail="Ridgeway"),
        _step("subtract 12 from that length", "subtract", a=UNKNOWN, b=12),
    ),
    ((), "Name a yellow fruit.", "A banana."),
    (
        (),
        "I need a bus to Ely after 9. It must be direct. Tell me its time and fare.",
        _step(
            "find a direct bus to Ely after 9", "find_bus", town="Ely", after_hour=9, direct=True
        ),
    ),
]
