"""What a project reads on its objects is what CrewAI shows there."""

import io
import json
import pickle
from pathlib import Path

import pytest
from crewai import LLM, Agent, Crew, LLMGuardrail, PlanningConfig, Task, TaskOutput
from crewai.a2a import A2AServerConfig
from crewai.events import CrewKickoffStartedEvent, crewai_event_bus
from crewai.hooks import InterceptionPoint, on
from crewai.lite_agent import LiteAgent, LiteAgentOutput
from crewai.mcp import MCPServerHTTP, MCPServerStdio
from crewai.rag.embeddings.factory import build_embedder
from crewai.security import Fingerprint
from crewai.skills import discover_skills
from crewai.utilities.constants import NOT_SPECIFIED
from crewai.utilities.i18n import get_i18n
from crewai.utilities.prompts import Prompts
from crewai_files import File, TextFile

from crewai_py.errors import ConfigError
from tests.compat.helpers import agent, crew, script, task


def test_an_agents_default_model_can_be_read_and_yields_to_the_crews(monkeypatch):
    monkeypatch.setenv("MODEL", "openai/gpt-4o")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-mine")
    who = agent(None)
    assert (who.llm.model, who.llm.api_key) == ("gpt-4o", "sk-mine")
    assert crew(task(who), llm=script("The crew's.")).kickoff().raw == "The crew's."


def test_a_default_model_that_was_changed_is_the_agents_own():
    who = agent(None)
    who.llm.call = lambda messages: "Patched."
    assert crew(task(who), llm=script()).kickoff().raw == "Patched."


def test_a_key_from_the_environment_stays_out_of_a_dump(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-mine")
    assert "sk-mine" not in agent("gpt-4o").model_dump_json()


def test_a_models_address_and_stop_words():
    assert LLM("ollama/qwen3", base_url="http://box:1234/").base_url == "http://box:1234/v1"
    assert [LLM(name).supports_stop_words() for name in ("gpt-4o", "gpt-5")] == [True, False]


def test_plain_values():
    who = agent(script("A", "B"), max_rpm=600)
    jobs = task(who), task(who, context=None)
    team = crew(*jobs, max_rpm=900)
    team.kickoff()
    assert (who.max_rpm, team.max_rpm, team.name) == (600, 900, "crew")
    assert [each.context for each in jobs] == [NOT_SPECIFIED, None]
    assert "A" not in who.llm.requests[1].messages[-1].content
    assert pickle.loads(pickle.dumps(NOT_SPECIFIED)) is NOT_SPECIFIED


def test_a_task_may_have_only_an_expected_output():
    llm = script("A poem.")
    job = Task(description="", expected_output="Four lines.", agent=agent(llm))
    assert (crew(job).kickoff().raw, job.description) == ("A poem.", "")
    assert "Four lines." in llm.requests[0].text


def test_what_is_put_in_an_agents_memory_reaches_its_prompt():
    llm = script("Noted.")
    who = agent(llm, memory=True)
    who.memory.remember("The till is blue.", scope="/", categories=[], importance=1)
    crew(task(who, "Which colour is the till?")).kickoff()
    assert "The till is blue." in llm.requests[0].text
    assert agent(llm, role="Other", memory=True).memory.list_records() == []


def test_a_dump_has_no_key_that_is_in_a_url_or_a_header():
    who = agent(
        LLM("gpt-4o", base_url="https://ann:hush@example.com/v1"),
        mcps=["https://example.com/mcp?api_key=hush"],
        embedder={"config": {"default_headers": {"Authorization": "hush"}}},
    )
    assert "hush" not in (text := who.model_dump_json()) and "example.com/mcp" in text


def test_a_dump_has_no_key_and_can_be_made_a_crew_again():
    who = agent(LLM("gpt-4o", api_key="sk-mine"), embedder={"config": {"api_key": "sk-mine"}})
    first = task(who, name="one", guardrails=[len, "Be kind."])
    with pytest.warns(UserWarning, match="guardrails= cannot be JSON-serialized"):
        text = crew(first, task(who, context=[first])).model_dump_json()
    again = Crew.model_validate(json.loads(text))
    assert "sk-mine" not in text and again.tasks[0].guardrails == ["Be kind."]
    assert again.tasks[1].agent is again.agents[0] and again.agents[0].llm.model == "gpt-4o"
    again.agents[0].llm = llm = script("First.", "Second.")
    again.tasks[0].guardrails = []
    assert again.kickoff().raw == "Second." and "First." in llm.requests[1].text


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (Crew, "needs agents= and tasks="),
        (lambda: task(output_file="~/out.md"), "Shell expansion"),
        (lambda: task(output_file="a | b"), "Shell special"),
        (lambda: agent(None, mcps=["#tool"]), "Invalid MCP reference"),
        (lambda: PlanningConfig(reasoning_effort="most"), "reasoning_effort"),
        (lambda: TextFile(source="absent.txt"), "File not found"),
        (lambda: build_embedder({"provider": "nobody"}), "Unknown provider"),
    ],
)
def test_a_mistake_is_refused_where_it_is_made(make, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        make()
    assert isinstance(caught.value, ConfigError)


@pytest.mark.interop
def test_a_refusal_is_pydantics_too():
    import pydantic

    with pytest.raises(pydantic.ValidationError, match="max_iter") as caught:
        Agent(role="Clerk", max_iter=-1)
    assert "max_iter" in caught.value.errors()[0]["msg"]
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.interop
def test_a_converter_asks_until_the_answer_fits():
    import pydantic
    from crewai.utilities.converter import Converter

    model = pydantic.create_model("Age", years=int)
    llm = script("Old.", {"years": 41})
    made = Converter(text="Ada is 41.", llm=llm, model=model, instructions="Find the age.")
    assert made.to_pydantic() == model(years=41)


def test_a_file_knows_its_kind_and_unpacks_into_input_files():
    Path("notes.md").write_text("Lamps: 7")
    kinds = [File(source=x).content_type for x in (b"%PDF-1.4", b"Hi", io.BytesIO(b"\0\1"))]
    assert kinds == ["application/pdf", "text/plain", "application/octet-stream"]
    llm = script("Seven.")
    crew(task(agent(llm))).kickoff(None, {**TextFile(source="notes.md")})
    assert "Lamps: 7" in llm.requests[0].text


def test_an_agents_card():
    card = agent(None, a2a=A2AServerConfig(version="2.1")).to_agent_card("http://box/a2a")
    data = json.loads(card.model_dump_json(exclude_none=True))
    assert (card.name, card.skills[0].description, data["version"]) == ("Clerk", "Help.", "2.1")
    assert data["capabilities"] == {"streaming": True, "pushNotifications": False}
    assert not hasattr(agent(None), "to_agent_card")


def test_an_mcp_servers_settings():
    server = MCPServerStdio(command="serve", args=["-q"], tool_filter=(rule := lambda who, tool: 1))
    assert (server.command, server.args, server.env, server.tool_filter) == (
        "serve",
        ["-q"],
        None,
        rule,
    )
    assert isinstance(MCPServerHTTP(url="http://box/mcp"), MCPServerHTTP)


def test_a_fingerprint_is_chosen_only_by_a_seed_or_a_dump():
    made = Fingerprint.generate("seed", {"team": "a"})
    assert Fingerprint(uuid_str=made.uuid_str) != made == Fingerprint.from_dict(made.to_dict())


def test_a_skill_that_is_not_valid_is_left_out_with_a_warning():
    for name, text in [("good", "---\ndescription: Fine.\n---\nDo."), ("bad", "No front matter.")]:
        Path(name).mkdir()
        Path(name, "SKILL.md").write_text(text)
    with pytest.warns(UserWarning, match="no front matter"):
        assert [each.name for each in discover_skills(Path())] == ["good"]


def test_a_lite_agent():
    result = LiteAgent(role="Clerk", llm=script({"n": 1}), response_format=dict).kickoff("Count.")
    assert isinstance(result, LiteAgentOutput)
    assert (result.value, result.agent_role) == ({"n": 1}, "Clerk")
    assert result.usage_metrics["successful_requests"] == 1


def test_the_prompts_that_a_project_reads_are_those_that_are_sent():
    llm = script("Done.")
    shown = Prompts(agent=(who := agent(llm)), use_system_prompt=True).task_execution()
    who.kickoff("Count.")
    assert [shown["system"], shown.user.format(input="Count.")] == [
        each.content for each in llm.requests[0].messages
    ]
    Path("own.json").write_text('{"slices": {"format": "Mine."}}')
    assert get_i18n("own.json").slice("format") == "Mine."
    with pytest.raises(ValueError, match=r"no prompt tools\.ask"):
        get_i18n().tools("ask")


def test_a_plan_in_prose_is_used():
    llm = script("First count.", "First count.", "Done.")
    result = crew(task(agent(llm, planning=True))).kickoff()
    assert result.raw == "Done." and "First count." in llm.requests[-1].text
    assert "wrote no plan in JSON" in result.warnings[0]


def test_a_guardrail_can_be_asked_directly():
    llm = script({"reason": "It is rude.", "passed": False}, {"reason": "", "passed": True})
    rule, output = LLMGuardrail("Be kind.", llm), TaskOutput(raw="Go away.")
    passed, feedback = rule(output)
    assert not passed and "It is rude." in feedback and rule(output) == (True, "Go away.")
    assert "Go away." in llm.requests[0].text


def test_listeners_hear_the_inputs_as_a_hook_has_redacted_them():
    heard = []
    crewai_event_bus.on(CrewKickoffStartedEvent)(lambda _, event: heard.append(event.inputs))
    on(InterceptionPoint.INPUT)(lambda context: {"key": "****"})
    crew(task(agent(script("Done.")))).kickoff({"key": "sk-mine"})
    assert heard == [{"key": "****"}]


def test_the_dump_of_an_agents_result_has_its_role_usage_and_messages():
    data = agent(script("Seven.")).kickoff("How many?").model_dump()
    assert (data["agent_role"], data["usage_metrics"]["successful_requests"]) == ("Clerk", 1)
    assert data["messages"][-1]["content"] == "Seven."
