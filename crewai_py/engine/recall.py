"""An agent's memory and knowledge in a run: what it is told, its tools, and what is saved.

Each look-up is recorded, so a resumed task is told the same although the stores have moved on.
Memories are saved at a wave's barrier. Their ids come from the run and the step, and a store skips
an id that it has, so a crash between the save and its record saves nothing twice.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any

from crewai_py._util.frozen import changed
from crewai_py._util.json import Json, digest
from crewai_py._util.text import render
from crewai_py._util.threads import in_thread
from crewai_py.engine.history import TaskPrompt, cut
from crewai_py.engine.spec import AgentSpec, CrewSpec, TaskSpec
from crewai_py.engine.tool_call import Outcome
from crewai_py.engine.tools import EngineTool
from crewai_py.errors import ConfigError
from crewai_py.outputs import TaskOutput, UnsavedMemory
from crewai_py.run.calling import RunContext, call_function
from crewai_py.run.start import Inputs
from crewai_py.run.step import PLAIN_EFFECT, Step
from crewai_py.tools.base import Tool, as_tools

if TYPE_CHECKING:
    from crewai_py.knowledge.base import Knowledge
    from crewai_py.memory.base import Memory

MAX_NOTE_CHARS = 100_000
# A task's text helps to find its answer, but much of it is the same in every run.
_DESCRIPTION_CHARS = 400
_MESSAGE_CHARS = 4000
_private_to: contextvars.ContextVar[str | None] = contextvars.ContextVar(
    "crewai_py.private_to", default=None
)

# Whose memories a run has


@contextlib.contextmanager
def private_memory(conversation: str = "") -> Iterator[None]:
    """Runs in here speak with somebody. With no owner to say who, each keeps its memories to
    itself, or to `conversation`."""
    token = _private_to.set(conversation)
    try:
        yield
    finally:
        _private_to.reset(token)


def open_inputs(crew: CrewSpec, known: Inputs, owner: str | None) -> list[str]:
    """The inputs, besides the program's `known` ones, that a model or a caller may choose.

    If one would pick a memory's scope, this raises.
    """
    for memory in crew.memories():
        if isinstance(memory.scope, str):
            memory.scope_for(known, owner=owner)
    return crew.templates.open_names(known)


async def refuse_chosen_scope(
    crew: CrewSpec, known: Inputs, inputs: Inputs, run: Mapping[str, Any]
) -> None:
    """Raise if a model's or a caller's inputs change what a scope function returns.

    They could then ask for anyone's memories. `run` has the kickoff's owner, deps and run_id.
    """

    def scope_with(memory: Memory, given: Inputs) -> str | None:
        facts = {name: run.get(name) for name in ("owner", "deps", "run_id")}
        context: Any = SimpleNamespace(inputs=given, **facts)
        with contextlib.suppress(ConfigError):
            return memory.scope_for(given, owner=context.owner, context=context)
        return None

    for memory in (each for each in crew.memories() if callable(each.scope)):
        ours = await in_thread(functools.partial(scope_with, memory, known))
        if ours != await in_thread(functools.partial(scope_with, memory, inputs)):
            raise ConfigError(
                "The memory's scope function reads an input that a model or a caller chose. "
                "Give that input yourself, in inputs=, or scope the memory by its owner."
            )


async def prepare_recall(step: Step, crew: CrewSpec) -> CrewSpec:
    """Before any model call: bring each index up to date, and settle each memory's scope."""
    agents = crew.agents.values()
    for knowledge in dict.fromkeys(each for agent in agents for each in agent.knowledge):
        ingest = step.child("ingest")
        if ingest.will_replay(PLAIN_EFFECT) or not step.context.is_read_only:
            await ingest.run(functools.partial(_ingest, knowledge), PLAIN_EFFECT)
    if step.context.is_read_only:
        return crew
    scopes = {memory: await _scope(memory, step) for memory in crew.memories()}
    # A scope can come from `deps`. Resumed with other ones, a run would mix two users' memories.
    step.compare(
        lambda: {f"memory scope of {a.roles[0]}": scopes[a.memory] for a in agents if a.memory}
    )
    for memory in scopes:
        if _is_nobodys(memory, step) and (private := _private_scope(step)):
            scopes[memory] = private
    return crew.with_agents(changed(a, memory_scope=scopes[a.memory]) for a in agents if a.memory)


def _is_nobodys(memory: Memory, step: Step) -> bool:
    return memory.scope is None and step.context.owner is None


def _private_scope(step: Step) -> str:
    """Empty for a run of the program's own, which is no row, turn or served call."""
    from crewai_py.memory.base import PRIVATE

    conversation = _private_to.get()
    rows = (each for each in step.lineage() if each.parent and each.parent.kind == "batch")
    row = next(rows, None)
    if conversation and not row:
        return PRIVATE + conversation
    # Only its header tells that a row which is resumed by itself is one.
    if row or conversation is not None or step.context.part_of:
        run = digest([step.context.nonce, row.key if row else "", conversation or ""])
        return f"{PRIVATE}run:{run}"
    return ""


async def _scope(memory: Memory, step: Step) -> str:
    run: RunContext[Any] = RunContext(step)
    find = functools.partial(memory.scope_for, run.inputs, owner=run.owner, context=run)
    return str(await call_function(step, find) if callable(memory.scope) else find())


async def _ingest(knowledge: Knowledge, step: Step) -> None:
    report = await knowledge.ingest_async(lazy=True)
    step.attrs |= {"documents": report.documents, "read": len(report.read)}
    for warning in report.warnings:
        step.warn(warning)


# What an agent is told


async def with_recalled(step: Step, agent: AgentSpec, prompt: TaskPrompt) -> TaskPrompt:
    query = prompt.request
    shown = {_answer_id(step, name) for name, _ in prompt.context}
    memories = await _recall_memories(step, agent, query, shown)
    passages = [
        await step.child("recall", "knowledge").run(
            functools.partial(_search, knowledge, query), PLAIN_EFFECT
        )
        for knowledge in agent.knowledge
        if knowledge.mode != "tool"
    ]
    return changed(prompt, memories=memories, passages="\n\n".join(p for p in passages if p))


async def _recall_memories(
    parent: Step, agent: AgentSpec, query: str, shown: Collection[str] = ()
) -> str:
    """As the model is told them. The entries whose ids are in `shown` are left out."""
    if not (memory := agent.memory):
        return ""

    async def recall(step: Step) -> list[str]:
        shared = [memory.scope_for()] if _is_nobodys(memory, step) else []
        scopes = dict.fromkeys([agent.memory_scope, *shared])
        entries = await memory._recall(query, scopes, memory.limit, memory.max_chars, set(shown))
        texts = list(dict.fromkeys(entry.content for entry in entries))
        step.attrs["found"], step.content["output"] = len(texts), texts
        return texts

    texts = await parent.child("recall", "memory").run(recall, PLAIN_EFFECT)
    return "\n".join(render(agent.prompts.memory_item, memory=text) for text in texts)


async def _search(knowledge: Knowledge, query: str, step: Step) -> str:
    passages = await knowledge._for_prompt(query)
    if not passages:
        step.warn(
            f"No passage of {knowledge!r} matches the task, so the agent was given none. "
            "To find passages by meaning, pass embedder=."
        )
    where: dict[str, Any] = {
        "agent": step.context.agent,
        "task": step.context.task,
        "step": step.key,
    }
    step.span.found += [dataclasses.replace(passage.as_fact(), **where) for passage in passages]
    step.attrs["found"], step.content["output"] = len(passages), [p.citation for p in passages]
    step.content["passages"] = text = "\n\n".join(map(str, passages))
    return text


# The tools that come with memory and knowledge. None of them takes a scope.


def with_recall_tools(crew: CrewSpec) -> CrewSpec:
    agents = [
        changed(each, extra_tools=[*each.extra_tools, *_tools_of(each)])
        for each in crew.agents.values()
    ]
    for agent in agents:
        for tools in crew.tool_sets(agent) if agent.extra_tools else ():
            as_tools(tools, f"With its memory and knowledge, the agent {agent.role!r}")
    return crew.with_agents(agents)


def _tools_of(agent: AgentSpec) -> list[Tool]:
    searched = [each for each in agent.knowledge if each.mode != "prompt"]
    tools = [
        each.as_tool(name=f"search_knowledge_{number}".removesuffix("_1"))
        for number, each in enumerate(searched, 1)
    ]
    if agent.memory and agent.memory._own_tools:
        tools += agent.memory._own_tools
    elif agent.memory and agent.memory.tools:
        # Memories are a model's words, so like a coworker's they are no evidence for `grounded`.
        tools.append(Remember.described_as(render(agent.prompts.remember)))
        tools.append(Recall.described_as(render(agent.prompts.recall)))
    return tools


class Remember(EngineTool):
    name = "remember"

    def run(self, text: Annotated[str, "One fact, in a full sentence."]) -> None:
        """Only its signature is used."""

    async def perform(self, step: Step, agent: AgentSpec, arguments: Json) -> Outcome:
        return self.note(step, agent, [arguments["text"]])

    def note(self, step: Step, agent: AgentSpec, texts: Sequence[str]) -> Outcome:
        texts, prompts = [text.strip() for text in texts], agent.prompts
        if not (texts and all(0 < len(text) <= MAX_NOTE_CHARS for text in texts)):
            error = f"the text must have 1 to {MAX_NOTE_CHARS} characters"
            return Outcome(render(prompts.tool_failed, name=self.name, error=error), failed=True)
        task = next(each for each in step.lineage() if each.kind == "task")
        id = digest([step.context.nonce, step.key], length=24)
        for number, text in enumerate(texts):
            own_id = f"{id}-{number}" if number else id
            step.span.found.append(UnsavedMemory(own_id, text, step.context.agent, task.key))
        return Outcome(render(prompts.remembered))


class Recall(EngineTool):
    name = "recall_memory"

    def run(self, query: Annotated[str, "A few words that the memory would hold."]) -> None:
        """Only its signature is used."""

    async def perform(self, step: Step, agent: AgentSpec, arguments: Json) -> Outcome:
        found = await _recall_memories(step, agent, arguments["query"])
        return Outcome(found or render(agent.prompts.nothing_recalled))


# What is saved


async def memorize(
    parent: Step, done: Step, task: TaskSpec, crew: CrewSpec, output: TaskOutput
) -> None:
    if parent.context.is_read_only or done.is_inherited():
        return
    everyone = [crew.agents[key] for key in (task.agent, *crew.coworkers, *crew.agents) if key]
    by_role = {role: agent for agent in reversed(everyone) for role in agent.roles}
    notes = [each for each in done.span.findings_of(UnsavedMemory) if each.task == done.key]
    author = by_role.get(output.agent)
    if author and author.memory and author.memory.save_outputs and output.raw.strip():
        text = _answer_text(done, author, crew, output)
        notes.append(UnsavedMemory(_answer_id(done, task.name), text, author.role, done.key))
    for role, own in itertools.groupby(notes, lambda note: note.agent):
        if agent := by_role.get(role):
            step = parent.child("save", task.name, task=task.name, agent=role)
            again = step.will_replay(PLAIN_EFFECT) and _ends_with_its_process(agent)
            save = functools.partial(_save, agent, list(own))
            await step.run(save, None if again else PLAIN_EFFECT)


def _answer_id(step: Step, task: str) -> str:
    kickoff = next(each for each in step.lineage() if each.kind == "kickoff")
    return digest([step.context.nonce, kickoff.key, task], length=24)


def _ends_with_its_process(agent: AgentSpec) -> bool:
    from crewai_py.memory.in_memory import InMemoryStore

    return bool(agent.memory and type(agent.memory.store) is InMemoryStore)


def _answer_text(task: Step, author: AgentSpec, crew: CrewSpec, output: TaskOutput) -> str:
    prompts = author.prompts
    room = _MESSAGE_CHARS if task.context.conversation else _DESCRIPTION_CHARS
    asked = cut(f"{output.description}\n{crew.message}".strip(), room, prompts)
    answer = cut(output.raw, MAX_NOTE_CHARS, prompts)
    return render(prompts.memory_entry, description=asked, answer=answer)


async def _save(agent: AgentSpec, notes: list[UnsavedMemory], step: Step) -> None:
    from crewai_py.memory.store import MemoryEntry

    run = step.context
    about = {"run_id": run.run_id, "task": run.task, "agent": run.agent}
    entries = [MemoryEntry(note.text, id=note.id, metadata=about) for note in notes]
    if agent.memory:
        await agent.memory.save_async(entries, scope=agent.memory_scope, owner=run.owner)
        step.attrs["saved"] = len(entries)
