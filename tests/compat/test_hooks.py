"""Hooks, event listeners, and what `@CrewBase` adds for them."""

import pytest
from crewai import Agent, Crew, Task, events, hooks
from crewai.events import BaseEventListener, crewai_event_bus
from crewai.hooks import after_llm_call, after_tool_call, before_llm_call, before_tool_call
from crewai.project import CrewBase, after_kickoff, before_kickoff
from crewai.project import crew as crew_method
from crewai.project import task as task_method
from crewai.tools import tool

from crewai_py import ConfigError, GuardrailError
from crewai_py.testing import ToolCall
from tests.compat.helpers import agent, crew, run, script, task, told


@tool("Say It")
def say(word: str) -> str:
    """Say a word."""
    return word or 1 / 0


def saying(*words):
    return script(*(ToolCall("say_it", {"word": word}) for word in words), "Done.")


def test_tool_hooks_edit_block_and_replace():
    seen = []

    @before_tool_call
    def check(context):
        seen.append((context.tool_name, context.tool, context.agent, context.task, context.crew))
        context.tool_input["word"] += "!"
        return False if context.tool_input["word"] == "no!" else None

    @after_tool_call
    async def shout(context):
        return context.tool_result.upper()

    team = crew(task(agent(saying("yes", "no"), "{who}", tools=[say])))
    allowed, blocked = told(team.kickoff({"who": "Ann"}))
    assert allowed == "YES!" and "no!" not in blocked.lower()
    assert seen[0] == ("say_it", say, team.agents[0], team.tasks[0], team)


@pytest.mark.parametrize(
    ("filters", "applies"),
    [
        ({"tools": ["Say It"]}, True),
        ({"tools": ["other"]}, False),
        ({"agents": ["Ann"]}, True),
        ({"tools": ["say_it"], "agents": ["Bob"]}, False),
    ],
)
def test_filters(filters, applies):
    after_tool_call(**filters)(lambda context: "hooked")
    result = crew(task(agent(saying("hi"), "{who}\n", tools=[say]))).kickoff({"who": "Ann"})
    assert told(result) == ["hooked" if applies else "hi"]


def test_model_hooks_edit_the_messages_and_the_answer():
    before_llm_call(lambda context: context.messages.append({"role": "user", "content": "Psst."}))
    after_llm_call(lambda context: context.response.lower())
    llm = saying("hi")
    assert run(llm, tools=[say]).raw == "done."
    assert [m.role for m in llm.requests[1].messages[2:]] == ["user", "assistant", "tool", "user"]
    assert llm.requests[1].messages[3].tool_calls


def test_a_hook_can_be_registered_and_taken_back():
    def block(context):
        return False

    hooks.register_before_llm_call_hook(block)
    with pytest.raises(GuardrailError):
        agent(script()).kickoff("Hi.")
    assert hooks.unregister_before_llm_call_hook(block)
    assert run(script("Hi.")).raw == "Hi."


@CrewBase
class Project:
    @before_kickoff
    def greet(self, inputs):
        return {"word": "hello", "given": inputs}

    @after_kickoff
    def wrap(self, output):
        return {"told": told(output), "asked": output.tasks_output[0].description}

    @after_tool_call(tools=["say_it"])
    def mark(self, context):
        return f"{context.tool_result} {type(self).__name__}"

    @task_method
    def speak(self):
        who = Agent(role="A", llm=saying("hi"), tools=[say, *self.get_mcp_tools()])
        return Task(description="{word} {given}", agent=who)

    @crew_method
    def crew(self):
        return Crew(agents=self.agents, tasks=self.tasks)


def test_a_projects_methods_hook_its_own_crew_and_replace_inputs_and_result():
    Project().crew()
    project = Project()
    assert project.crew() is project.crew()
    assert project.crew().kickoff() == {"told": ["hi Project"], "asked": "hello {}"}
    assert told(run(saying("hi"), tools=[say])) == ["hi"]


class Everything(BaseEventListener):
    def setup_listeners(self, bus):
        self.heard = []
        for kind in events.BaseEvent.__subclasses__():
            bus.on(kind)(lambda source, event: self.heard.append((source, event)))

    @property
    def types(self):
        return [event.type for _, event in self.heard if not event.type.startswith("llm")]

    def first(self, kind):
        return next(pair for pair in self.heard if isinstance(pair[1], kind))


def test_a_listener_hears_a_run():
    listener, team = Everything(), crew(task(agent(saying("hi", ""), tools=[say])), name="Team")
    result = team.kickoff({"a": 1})
    assert listener.types == [
        "crew_kickoff_started",
        "task_started",
        "agent_execution_started",
        *("tool_usage_started", "tool_usage_finished", "tool_usage_started", "tool_usage_error"),
        "agent_execution_completed",
        "task_completed",
        "crew_kickoff_completed",
    ]
    source, ended = listener.first(events.CrewKickoffCompletedEvent)
    assert (source, ended.crew_name, ended.output) == (team, "Team", result)
    source, done = listener.first(events.TaskCompletedEvent)
    assert (source, done.output.raw) == (team.tasks[0], "Done.")
    _, used = listener.first(events.ToolUsageFinishedEvent)
    assert (used.tool_args, used.output, used.agent_role) == ({"word": "hi"}, "hi", "Clerk")
    assert listener.first(events.LLMCallCompletedEvent)[1].messages[0]["role"] == "system"


def test_a_nested_crew_is_heard_once_and_a_failure_too():
    @tool
    def ask():
        """Ask another crew."""
        return run(script(ConfigError("Down."))).raw

    listener = Everything()
    run(script(ToolCall("ask"), "Done."), tools=[ask])
    counted = ("task_started", "task_failed", "crew_kickoff_failed", "task_completed")
    assert [listener.types.count(each) for each in counted] == [2, 1, 1, 1]


def test_a_handler_that_raises_is_logged_and_an_unknown_event_warns(caplog):
    crewai_event_bus.on(events.TaskStartedEvent)(lambda source, event: 1 / 0)
    assert run(script("Hi.")).raw == "Hi." and "ZeroDivisionError" in caplog.text
    with pytest.warns(UserWarning, match="MemoryQueryStartedEvent is never sent"):
        crewai_event_bus.on(events.MemoryQueryStartedEvent)(print)


def test_an_edit_of_the_messages_lasts_and_copies_keep_their_calls():
    @before_llm_call
    def restore(context):
        if context.iterations == 0:
            context.messages.insert(1, {"role": "user", "content": "I am Ada."})
        context.messages[:] = [dict(each) for each in context.messages]

    def hours() -> str:
        """When the shop opens."""
        return "Nine."

    llm = script(ToolCall("hours"), "At nine.")
    run(llm, tools=[hours])
    assert llm.requests[1].text.count("I am Ada.") == 1
    assert llm.requests[1].messages[-1].answers.name == "hours"


def test_a_handler_may_take_the_runtime_state_as_a_third_argument():
    heard, on_task = [], crewai_event_bus.on(events.TaskCompletedEvent)
    on_task(lambda source, event, state: heard.append((event.output.raw, state)))
    on_task(lambda source, event, tag="own": heard.append(tag))
    run(script("Done."))
    assert heard == [("Done.", None), "own"]
