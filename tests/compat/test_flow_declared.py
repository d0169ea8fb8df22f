"""Flows that are declared as data."""

import json
from pathlib import Path

import pytest
from crewai import CheckpointConfig
from crewai.flow import Flow, FlowState, HumanFeedbackPending, and_, listen, persist, router, start
from crewai.flow.flow_definition import FlowDefinition
from crewai.flow.persistence import SQLiteFlowPersistence
from crewai.tools import BaseTool, ToolExecutionFailedError, ToolFailure

from crewai_py.journal import SQLiteJournal
from tests.compat.helpers import script

HERE = __name__


def declared(methods, **keys):
    return Flow.from_declaration(contents={"name": "Test", "methods": methods, **keys})


def value(expr, **keys):
    return {"do": {"call": "expression", "expr": expr}, **keys}


def only(do, **keys):
    return declared({"step": {"start": True, "do": do}}, **keys)


def book(flow, amount):
    if amount == flow.state.get("refused") and Path("down").exists():
        raise OSError("Down.")
    flow.state["booked"] = [*flow.state["booked"], amount]
    return {"total": sum(flow.state["booked"])}


class Stock(BaseTool):
    name: str = "stock"
    description: str = "Count an item."
    max_usage_count: int = 2

    def _run(self, item: str):
        return len(item) if item else ToolFailure(message="No item.")


class Later:
    def request_feedback(self, context, flow):
        raise HumanFeedbackPending(context)


ORDERS = f"""
schema: crewai.flow/v1
name: Orders
state:
  type: dict
  default: {{items: [tea, '', coffee], booked: []}}
methods:
  state:
    start: true
    do:
      call: each
      in: state.items
      do:
        - name: count
          if: item != ''
          action: {{call: tool, ref: "{HERE}:Stock", with: {{item: "${{item}}"}}}}
        - name: booked
          if: has(outputs.count)
          action: {{call: code, ref: "{HERE}:book", with: {{amount: "${{outputs.count * 2}}"}}}}
  ask:
    listen: state
    router: true
    do: {{call: expression, expr: "outputs.state[2].total > 10 ? 'big' : 'small'"}}
  fee:
    listen: {{and: [big, {{or: [state, never]}}]}}
    do: {{call: code, ref: "{HERE}:book", with: {{amount: 1}}}}
  report:
    listen: fee
    do: {{call: expression, expr: "[outputs.state, outputs.fee.total, string(now()) > '2025']"}}
"""
REPORT = [[{"total": 6}, None, {"total": 18}], 19, True]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_declares_steps_of_any_name_and_their_data(encoding):
    Path("flow.yaml").write_text(ORDERS, encoding, newline="\r\n")
    flow = Flow.from_declaration(path="flow.yaml")
    assert (flow.kickoff(), flow.name, flow.state["booked"]) == (REPORT, "Orders", [6, 12, 1])
    assert flow.kickoff({"booked": []}) == REPORT  # The tool's uses are counted anew.
    assert "report" in Path(flow.plot("here/flow.html", show=False)).read_text()
    assert "report" in flow.mermaid()


def test_a_definition_survives_being_written_out():
    definition = FlowDefinition.from_declaration(contents=ORDERS)
    again = FlowDefinition.from_declaration(contents=json.dumps(definition.to_dict()))
    assert again == definition and again.methods["state"].do.do[0].if_ == "item != ''"
    assert Flow.from_declaration(contents=again).kickoff() == REPORT


def test_a_resume_and_a_checkpoint_have_the_earlier_outputs():
    Path("down").touch()
    with SQLiteJournal("runs.db") as journal:
        for options in ({"journal": journal}, {"checkpoint": True}):
            with pytest.raises(OSError):
                Flow.from_declaration(contents=ORDERS, **options).kickoff(
                    {"refused": 1}, run_id="1"
                )
        Path("down").unlink()
        assert Flow.from_declaration(contents=ORDERS).kickoff(journal=journal, run_id="1") == REPORT
    restore = CheckpointConfig(restore_from=".checkpoints")
    assert Flow.from_checkpoint(restore, definition=ORDERS).kickoff() == REPORT


def test_a_pause_keeps_the_outputs_and_a_review_is_one():
    review = {"message": "Good?", "emit": ["yes"], "provider": f"{HERE}:Later"}
    methods = {
        "topic": value("'tea'", start=True),
        "draft": value("'On ' + outputs.topic", listen="topic", human_feedback=review),
        "post": value("[outputs.topic, outputs.draft.output, outputs.draft.outcome]", listen="yes"),
    }
    id = declared(methods).kickoff().context.flow_id
    paused = Flow.from_pending(id, definition={"name": "Test", "methods": methods})
    assert paused.resume() == ["tea", "On tea", "yes"]


AGENT = {"role": "Poet", "goal": "Write.", "backstory": "Terse."}


def test_crews_and_agents_get_rendered_inputs_and_give_their_results(monkeypatch):
    llm = script("An ode.", "A sonnet.", "Both are fine.")
    monkeypatch.setattr("crewai_py.compat.agent.agents_model", lambda _: llm)
    crew = {"tasks": [{"description": "On {topic}.", "expected_output": "It.", "agent": "poet"}]}
    Path("flows/poems/agents").mkdir(parents=True)
    Path("flows/poems/agents/poet.json").write_text(json.dumps(AGENT))
    Path("flows/poems/crew.jsonc").write_text(json.dumps(crew | {"agents": ["poet"]}))
    inline = crew | {"agents": {"poet": AGENT}, "inputs": {"topic": "${state.topic}"}}
    stored = {"call": "crew", "from_declaration": "poems", "inputs": {"topic": "${outputs.a.raw}"}}
    judge = AGENT | {"input": "Judge ${[outputs.a.raw, outputs.b.raw]}"}
    methods = {
        "a": {"start": True, "do": {"call": "crew", "with": inline}},
        "b": {"listen": "a", "do": stored},
        "c": {"listen": "b", "do": {"call": "agent", "with": judge}},
    }
    Path("flows/flow.json").write_text(json.dumps({"name": "Poems", "methods": methods}))
    result = Flow.from_declaration(path="flows/flow.json").kickoff({"topic": "${1 + 1}"})
    asked = ["On ${1 + 1}.", "On An ode.", 'Judge ["An ode.", "A sonnet."]']
    assert result.raw == "Both are fine."
    assert all(text in request.text for text, request in zip(asked, llm.requests, strict=True))
    methods["b"]["do"]["from_declaration"] = "../poems"
    Path("flows/flow.json").write_text(
        json.dumps({"name": "Poems", "methods": {"b": {"start": True, "do": stored}}})
    )
    with pytest.raises(ValueError, match="must be within"):
        Flow.from_declaration(path="flows/flow.json").kickoff()


def test_a_tools_failure_fails_its_step():
    with pytest.raises(ToolExecutionFailedError, match="No item"):
        only({"call": "tool", "ref": f"{HERE}:Stock", "with": {"item": ""}}).kickoff()


def test_a_script_runs_only_if_allowed(monkeypatch):
    action = {"call": "script", "code": "import math\nstate['x'] = math.floor(2.5)\nreturn item"}
    monkeypatch.delenv("CREWAI_ALLOW_FLOW_SCRIPT_EXECUTION", raising=False)
    with pytest.raises(RuntimeError, match="CREWAI_ALLOW_FLOW_SCRIPT_EXECUTION=1"):
        only(action)
    monkeypatch.setenv("CREWAI_ALLOW_FLOW_SCRIPT_EXECUTION", "1")
    flow = only({"call": "each", "in": "[1, 2]", "do": [{"name": "run", "action": action}]})
    assert (flow.kickoff(), flow.state["x"]) == ([1, 2], 2)


SCHEMA = {
    "type": "object",
    "properties": {"topic": {"type": "string"}, "count": {"type": "integer", "default": 1}},
    "required": ["topic"],
    "additionalProperties": False,
}


def test_a_schema_checks_the_inputs_and_its_state_is_journalled():
    def flow(schema=SCHEMA):
        state = {"type": "json_schema", "json_schema": schema}
        return declared({"show": value("[state.topic, state.count]", start=True)}, state=state)

    for inputs in ({"count": 2}, {"topic": "tea", "count": "many"}):
        with pytest.raises(ValueError, match="Invalid inputs"):
            flow().kickoff(inputs)
    with SQLiteJournal("runs.db") as journal:
        for each in (flow(), flow()):
            flow({"properties": {"other": {}}})
            assert each.kickoff({"topic": "tea", "count": "2"}, journal=journal, run_id="1")
            assert (each.state.topic, each.state.count, type(each.state)) == (
                "tea", 2, type(flow().state)
            )  # fmt: skip


def test_a_step_can_opt_out_of_the_flows_persistence():
    store = {"persistence_type": "SQLiteFlowPersistence", "db_path": "states.db"}
    add = {"call": "code", "ref": f"{HERE}:book", "with": {"amount": 1}}
    methods = {
        "kept": {"start": True, "do": add},
        "lost": {"listen": "kept", "do": add, "persist": {"enabled": False}},
    }
    flow = declared(methods, persist={"enabled": True, "persistence": store})
    flow.kickoff({"booked": []})
    assert SQLiteFlowPersistence("states.db").load_state(flow.flow_id)["booked"] == [1]


def test_a_declared_conversation_routes_by_its_steps_descriptions():
    llm = script('{"intent": "order"}')
    methods = {"track": value("'It is in ' + state.depot", listen="order", description="Parcels.")}
    state = {"default": {"depot": "Leeds"}}
    flow = declared(methods, conversational={"llm": llm}, state=state)
    assert flow.handle_turn("Where is it?") == "It is in Leeds" == flow.state.messages[-1].content
    assert "- order: Parcels." in llm.requests[0].text


class Count(FlowState):
    count: int = 0


@persist(SQLiteFlowPersistence("states.db"))
class Counting(Flow[Count]):
    @start()
    @listen("again")
    def add(self):
        """Add one."""
        self.state.count += 1

    @start()
    def other(self):
        pass

    @router(add, emit=["again", "done"])
    def judge(self):
        return "again" if self.state.count < 3 else "done"

    @listen(and_("done", other))
    def finish(self):
        return self.state.count


def test_a_class_gives_a_declaration_that_runs_as_it_does():
    data = json.loads(json.dumps(Counting.flow_definition().to_dict()))
    assert data["methods"]["add"] == {
        "description": "Add one.",
        "do": {"call": "code", "ref": f"{HERE}:Counting.add"},
        "start": True,
        "listen": "again",
        "router": False,
    }
    flow = Flow.from_declaration(contents=data)
    assert flow.kickoff() == Counting().kickoff() == 3
    assert SQLiteFlowPersistence("states.db").load_state(flow.flow_id)["count"] == 3


def nested(depth):
    return "a" if depth == 0 else {"or": [nested(depth - 1)]}


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({}, r"methods\.step\.do: this key is required"),
        ({"do": "x"}, r"methods\.step\.do: expected a mapping"),
        ({"do": {"call": "tol"}}, r"do\.call: 'tol' cannot stand here. Did you mean 'tool'"),
        (
            {"do": {"ref": "a:b", "whith": {}}},
            r"do\.whith: there is no such key. Did you mean 'with'",
        ),
        ({"do": {"ref": "no_such_module:b"}}, r"step\.do: unresolvable ref 'no_such_module:b'"),
        ({"do": {"ref": "json.loads"}}, "expected 'module:qualname'"),
        ({"do": {"call": "tool", "ref": "json:JSONDecoder"}}, "is no tool"),
        ({"do": {"call": "tool", "ref": "gmail/send"}}, "hosted platform"),
        ({"do": {"call": "crew"}}, "exactly one of"),
        ({"do": {"call": "each", "in": "[]", "do": []}}, "at least one step"),
        ({"do": {"ref": "a:b", "with": {"x": ["${item}"]}}}, r"root at .*do\.with\.x\[0\]: 'item'"),
        (value("1 +"), r"methods\.step\.do\.expr, '1 \+': expected a value at character 4"),
        (value("1", listen="step"), "references the handler name"),
        (value("1", listen={"and": []}), r"step\.listen: a condition is"),
        (value("1", listen={"or": [None]}), r"step\.listen: a condition is"),
        (value("1", router="maybe"), r"step\.router: .*boolean"),
        (value("1", listen=nested(30)), "50 levels deep"),
    ],
)
def test_a_mistake_is_named_with_its_place_before_anything_runs(method, message):
    with pytest.raises(ValueError, match=message):
        declared({"step": method})


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "contents or path"),
        (" \n", "is empty"),
        ("- a", "is a list"),
        ("name: a\nmethods: [", "line 2"),
        ("name: a\nschema: crewai.flow/v2", "schema: .*v1"),
        ("#" * 1_000_001, "over 1,000,000"),
    ],
    ids=range(6),
)
def test_a_text_that_is_no_declaration_says_why(contents, message):
    with pytest.raises(ValueError, match=message):
        Flow.from_declaration(contents=contents)


def test_a_misspelt_setting_warns():
    with pytest.warns(UserWarning, match="'ruoter' .* no effect here. Did you mean 'router'"):
        declared({"step": value("1", start=True, ruoter=True)})
