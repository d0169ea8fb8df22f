"""Hooks, and what `@CrewBase` adds for them."""

from pathlib import Path

import pytest
from crewai import LLM, Agent, Crew, Task, hooks
from crewai.hooks import (
    HookAborted,
    after_llm_call,
    after_tool_call,
    before_llm_call,
    before_tool_call,
    on,
)
from crewai.hooks import InterceptionPoint as Point
from crewai.project import CrewBase, after_kickoff, before_kickoff
from crewai.project import crew as crew_method
from crewai.project import task as task_method
from crewai.tools import tool

from crewai_py import CrewError, GuardrailError
from crewai_py.testing import ToolCall
from tests.compat.helpers import agent, crew, run, script, task, told
from tests.support.model_server import model_server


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


def test_every_point_in_order():
    seen = []
    for point in Point:
        on(point)(lambda context, point=point: seen.append(point.value))
    run(saying("hi"), tools=[say])
    assert " ".join(seen) == (
        "execution_start input pre_step pre_model_call pre_tool_call post_tool_call "
        "pre_model_call post_model_call post_step output execution_end"
    )


def test_hooks_rewrite_the_inputs_and_the_result():
    on(Point.EXECUTION_START)(lambda context: context.inputs.update(thing="lamps"))
    on(Point.INPUT)(lambda context: {"thing": context.payload["thing"].upper()})
    on(Point.OUTPUT)(lambda context: setattr(context.payload, "raw", "Edited."))
    llm, given = script("Seven."), {"thing": "bikes"}
    assert crew(task(agent(llm), "Count {thing}.")).kickoff(given).raw == "Edited."
    assert "Count LAMPS." in llm.requests[0].text and given == {"thing": "bikes"}


def test_hooks_rewrite_a_tasks_context_and_its_answer():
    on(Point.POST_STEP)(lambda context: setattr(context.payload, "raw", f"{context.output.raw}!"))
    on(Point.PRE_STEP, agents=["Editor"])(lambda context: context.payload.replace("1234", "****"))
    writer, editor = script("PIN 1234"), saying("hi")
    first = task(agent(writer), output_file="pin.txt")
    assert crew(first, task(agent(editor, "Editor", tools=[say]))).kickoff().raw == "Done.!"
    assert Path("pin.txt").read_text() == first.output.raw == "PIN 1234!"
    assert all("PIN ****!" in x.text and "1234" not in x.text for x in editor.requests)


@pytest.mark.parametrize("point", [each for each in Point if each != Point.PRE_TOOL_CALL])
def test_an_abort_reaches_the_caller_and_the_hook_at_the_end(point):
    ends = []
    on(Point.EXECUTION_END)(lambda context: ends.append(context.status))

    @on(point)
    def refuse(context):
        raise HookAborted(reason="No.", source="policy")

    with pytest.raises(HookAborted) as raised:
        run(saying("hi"), tools=[say])
    assert (raised.value.reason, raised.value.source) == ("No.", "policy")
    special = {Point.EXECUTION_START: [], Point.EXECUTION_END: ["completed"]}
    assert ends == special.get(point, ["failed"])


@pytest.mark.parametrize("point", [before_tool_call, after_tool_call])
def test_a_hook_that_crashes_fails_the_task(point):
    point(lambda context: 1 / 0)
    with pytest.raises(CrewError, match="ZeroDivisionError"):
        run(saying("hi"), tools=[say])


def test_a_hook_after_a_tool_gets_its_own_value_a_note_from_before_and_blocked_calls():
    @tool
    def count(word: str):
        """Count letters."""
        return {"letters": len(word)}

    seen = []
    before_tool_call(lambda context: context.tool_input.update(_at=7))
    before_tool_call(lambda context: context.tool_input["word"] != "no")
    after_tool_call(
        lambda context: seen.append((context.raw_tool_result, context.tool_input["_at"]))
    )
    run(script(*(ToolCall("count", {"word": w}) for w in ("yes", "no")), "Done."), tools=[count])
    assert seen == [({"letters": 3}, 7), ("Tool execution blocked by hook. Tool: count", 7)]


def test_hooks_act_in_a_direct_call_but_not_in_their_own():
    with model_server(["Safe.", "Hello."]) as server:
        llm, asked = LLM("x", base_url=server.url), [{"role": "user", "content": "Hi."}]
        before_llm_call(lambda context: context.messages[0].update(content=llm.call("Safe?")))
        after_llm_call(lambda context: f"{context.messages[0]['content']} {context.response}")
        assert llm.call(asked) == "Safe. Hello."
        before_llm_call(lambda context: False)
        hooks.unregister_hook(Point.PRE_MODEL_CALL, hooks.get_before_llm_call_hooks()[0])
        with pytest.raises(ValueError, match="blocked"):
            llm.call(asked)
    assert server.bodies[1]["messages"][0]["content"] == "Safe." and asked[0]["content"] == "Hi."
