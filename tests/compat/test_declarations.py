"""What CrewAI's agents, tasks and crews take and show, beyond running."""

import asyncio
import builtins
import io
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from crewai import LLM, Crew, PlanningConfig
from crewai.a2a import A2AClientConfig
from crewai.a2a.auth import APIKeyAuth, BearerTokenAuth, OAuth2ClientCredentials
from crewai.hooks import HookAborted, InterceptionPoint, on
from crewai.security import Fingerprint, SecurityConfig
from crewai.skills import activate_skill, discover_skills
from crewai.tools import tool
from crewai.types.usage_metrics import UsageMetrics
from crewai_files import FileBytes, ImageFile, TextFile

import crewai_py
from crewai_py.a2a import A2AApp, A2AError
from crewai_py.journal import SQLiteJournal
from crewai_py.testing import MockLLM, ToolCall
from tests.compat.helpers import agent, crew, run, script, task, told
from tests.support.server import Response, serve

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


def echo():
    return MockLLM(lambda request: request.text, native_tools=True)


@tool
def stock(product: str) -> int:
    """Units in stock."""
    return 7


def test_attributes_show_the_latest_inputs_and_each_kickoff_fills_them_anew():
    who = agent(echo(), "{topic} writer")
    one = task(who, "Write about {topic}.", output_file="{topic}.md")
    team, key = crew(one), one.key
    for topic in ("tea", "{milk}", "rice"):
        assert f"Write about {topic}." in team.kickoff({"topic": topic}).raw
        assert (who.role, one.output_file) == (f"{topic} writer", f"{topic}.md")
    assert (one.key, team.fetch_inputs(), who.crew) == (key, {"topic"}, team)
    assert "Write about rice." in team.kickoff().raw
    one.description = "Sing of {topic}."
    assert "Sing of figs." in team.kickoff({"topic": "figs"}).raw


def test_kickoffs_at_one_time_keep_their_own_inputs():
    team = crew(task(agent(echo()), "Write about {topic}."))
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: team.kickoff({"topic": f"<{n}>"}).raw, range(12))
    assert all(f"about <{n}>." in raw for n, raw in enumerate(results))


def test_inputs_can_be_filled_by_hand():
    one = task(agent(echo()), "Write about {topic}.")
    with pytest.raises(ValueError, match="Missing required template variable 'topic'"):
        one.interpolate_inputs_and_add_conversation_history({"other": 1})
    one.interpolate_inputs_and_add_conversation_history({"topic": "tea"})
    assert one.prompt() == "Write about tea.\n\nExpected output: It."
    assert "Write about tea." in one.execute_sync().raw


def test_a_task_has_its_times_counts_and_messages():
    seen = []
    calls = [ToolCall("stock", {"product": "lamp"}), ToolCall("stock", {})]
    one = task(
        agent(script(*calls, "Six.", "Seven."), tools=[stock]),
        guardrail=lambda output: (output.raw == "Seven.", output.raw),
        callback=lambda _: seen.append(one.execution_duration),
    )
    assert one.execution_duration is None
    output = crew(one).kickoff().tasks_output[0]
    assert (one.used_tools, one.tools_errors, one.retry_count) == (1, 1, 1)
    assert (one.processed_by_agents, seen) == ({"Clerk"}, [one.execution_duration])
    assert one.start_time <= one.end_time
    assert [each["role"] for each in output.messages[:3]] == ["system", "user", "assistant"]
    assert output.messages[-1] == {"role": "assistant", "content": "Seven."}


def test_a_task_runs_alone_on_a_thread_or_in_a_coroutine():
    one = task(agent(script("One.", "Two.")))
    assert one.execute_async().result().raw == "One."
    assert asyncio.run(one.aexecute_sync()).raw == one.output.raw == "Two."
    assert one.execution_duration >= 0


def test_a_task_shows_its_agents_tools_and_follows_them_until_it_has_its_own():
    llm = script("One.", "Two.")
    one = task(agent(llm, tools=[stock]))
    assert one.tools == [stock]
    one.agent.tools = []
    crew(one).kickoff()
    one.tools.append(tool("Other")(stock.func))
    crew(one).kickoff()
    assert [[x.name for x in each.tools] for each in llm.requests] == [[], ["stock", "other"]]


def test_a_missing_folder_is_refused_before_any_call_if_it_may_not_be_made():
    with pytest.raises(ValueError, match="create_directory"):
        crew(task(agent(script()), output_file="out/a.md", create_directory=False)).kickoff()


def test_usage_adds_up():
    total, one = UsageMetrics(total_tokens=0), run(script("Hi.")).token_usage
    total.add_usage_metrics(one)
    total.add_usage_metrics(one)
    assert (total.total_tokens, total.successful_requests) == (2 * one.total_tokens, 2)


def test_a_copy_has_another_id_and_the_same_key():
    who = agent(script(), security_config=SecurityConfig(fingerprint="seed"))
    one, twin = task(who), who.copy()
    assert who.fingerprint == Fingerprint.generate(seed="seed") != twin.fingerprint
    one.fingerprint.metadata["team"] = "billing"
    assert Fingerprint.from_dict(one.fingerprint.to_dict()) == one.fingerprint
    made = one.copy([twin], {})
    assert (made.agent, made.key, twin.key) == (twin, one.key, who.key)
    assert made.id != one.id and made.fingerprint != one.fingerprint
    assert made.fingerprint.metadata == {"team": "billing"}


def test_a_crew_can_be_described_in_its_config():
    agents = [{"role": "Clerk", "goal": "Help.", "backstory": "Kind.", "llm": script("Done.")}]
    tasks = [{"description": "Do it.", "expected_output": "It.", "agent": "Clerk"}]
    assert Crew(config={"agents": agents, "tasks": tasks}).kickoff().raw == "Done."
    with pytest.raises(ValueError, match="Did you mean 'Clerk'"):
        Crew(config={"agents": agents, "tasks": [tasks[0] | {"agent": "Clerc"}]})


@pytest.mark.parametrize(
    ("allowed", "shown"),
    [((None, None), [True, False]), ((False, True), [False, True])],
)
def test_a_triggers_payload_goes_to_the_first_task_or_to_those_that_ask(allowed, shown):
    llm = script("One.", "Two.")
    tasks = [task(agent(llm), allow_crewai_trigger_context=each) for each in allowed]
    crew(*tasks).kickoff({"crewai_trigger_payload": {"subject": "{x}"}})
    assert ["Trigger Payload: {'subject': '{x}'}" in x.text for x in llm.requests] == shown


def test_a_person_may_ask_for_any_number_of_changes_and_a_guardrail_may_not(monkeypatch):
    typed = ["again"] * 9 + [""]
    monkeypatch.setattr(builtins, "input", lambda _: typed.pop(0))
    who = agent(script(*(f"Draft {n}" for n in range(10))))
    assert crew(task(who, human_input=True)).kickoff().raw == "Draft 9"
    strict = task(agent(script(*"abcd")), human_input=True, guardrail=lambda _: (False, "No."))
    with pytest.raises(crewai_py.GuardrailError, match="4 times"):
        crew(strict).kickoff()


@pytest.mark.skipif(os.name == "nt", reason="Windows has no umask")
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_an_output_file_follows_the_umask(umask, mode):
    before = os.umask(umask)
    try:
        crew(task(agent(script("Done.")), output_file="out/report.md")).kickoff()
    finally:
        os.umask(before)
    assert Path("out/report.md").stat().st_mode & 0o777 == mode


def test_verbose_shows_the_work_on_standard_output_and_no_escape_codes(capsys):
    run(script(ToolCall("stock", {"product": "é"}), "\x1b[2JSeven."), tools=[stock], verbose=True)
    out, err = capsys.readouterr()
    assert ('## Input: {"product": "é"}\n## Output: 7' in out, err) == (True, "")
    assert out.endswith("# Agent: Clerk\n## Final Answer:  [2JSeven.\n\n")
    run(script("Hush."))
    assert capsys.readouterr() == ("", "")


def test_an_output_log_file_has_each_tasks_start_and_end():
    for name in ("log.json", "log.json", True):
        crew(task(agent(script("Done.")), name="one"), output_log_file=name).kickoff()
    entries = json.loads(Path("log.json").read_text())
    assert [each["status"] for each in entries] == ["started", "completed"] * 2
    assert Path("logs.txt").read_text().endswith('status="completed", output="Done."\n')


def test_templates_shape_the_prompt():
    llm = script("Done.")
    who = agent(
        llm,
        system_template='<s>{{ .System }} Be {role}, in {"json": {x}}.</s>',
        prompt_template="For {role}, not {who}: {{ .Prompt }} Be brief.",
        response_template="Begin: {{ .Response }} End.",
    )
    crew(task(who, "Do {x}.")).kickoff({"x": "it"})
    assert [each.content for each in llm.requests[0].messages] == [
        '<s>You are Clerk.\n\nKind.\n\nYour goal: Help. Be Clerk, in {"json": {x}}.</s>',
        "For Clerk, not {who}:\n\nDo it.\n\nExpected output: It.\n\nBe brief.\n\nBegin:",
    ]


def test_a_prompt_file_rewords_the_persona_and_it_may_go_in_the_users_message():
    Path("p.json").write_text(json.dumps({"slices": {"role_playing": "Tu es {role}."}}), "utf-16")
    llm = script("Done.")
    crew(task(agent(llm, use_system_prompt=False)), prompt_file="p.json").kickoff()
    [message] = llm.requests[0].messages
    assert (message.role, message.content[:20]) == ("user", "Tu es Clerk.\n\nDo it.")
    with pytest.raises(ValueError, match=r"prompt_file none\.json cannot be read"):
        crew(task(agent(llm)), prompt_file="none.json").kickoff()


def test_a_planning_config_has_the_agent_plan_first():
    llm = script({"plan": "Count first.", "ready": True}, "Done.")
    who = agent(llm, planning_config=PlanningConfig(max_attempts=1))
    result = who.kickoff("Count.")
    assert (result.agent_role, "Count first." in llm.requests[-1].text) == ("Clerk", True)


def test_skills_are_loaded_on_demand_or_told_at_once():
    for name in ("style", "audit"):
        Path("skills", name).mkdir(parents=True)
        text = f"---\nname: {name}\ndescription: About {name}.\n---\nRule of {name} {{x}}."
        Path("skills", name, "SKILL.md").write_text(text)
    audit, _ = discover_skills(Path("skills"))
    inline = "---\nname: tone\ndescription: Tone.\n---\nBe warm."
    llm = script(ToolCall("load_skill", {"skill": "style"}), "Done.")
    who = agent(llm, skills=[activate_skill(audit), inline, "@acme/style@1.2"])
    result = crew(task(who), skills=["./skills"]).kickoff({"y": 1})
    first = llm.requests[0].text
    assert all(each in first for each in ("Rule of audit {x}.", "Be warm.", "- style: About"))
    assert ("Rule of style" in first, "Rule of style" in told(result)[0]) == (False, True)
    with pytest.raises(ValueError, match="registry"):
        agent(llm, skills=["@acme/other"]).kickoff("Hi.")


def test_files_come_with_a_task_a_kickoff_an_input_or_a_message():
    Path("notes.txt").write_text("Lamps: 7")
    llm = script("One.", "Two.")
    own = {"chart": ImageFile(source=FileBytes(data=PNG, filename="a.png"))}
    own["logo"] = ImageFile(source="https://example.com/logo.png")
    one = task(agent(llm), "Read {chart}, {notes} and {memo} on {day}.", input_files=own)
    inputs = {"day": "Monday", "memo": TextFile(source=io.BytesIO(b"Desks: 2"))}
    crew(one).kickoff(inputs, input_files={"notes": TextFile(source="notes.txt")})
    said = ("Read chart, notes and memo on Monday.", "Lamps: 7", "Desks: 2")
    assert all(each in llm.requests[0].text for each in said)
    assert sum(len(each.images) for each in llm.requests[0].messages) == 2
    agent(llm).kickoff("Read.", input_files={"notes": TextFile(source=Path("notes.txt"))})
    assert "Lamps: 7" in llm.requests[1].text


@pytest.mark.parametrize("kind", ["bearer", "key", "oauth"])
def test_an_agent_asks_the_remote_agents_of_its_a2a(kind):
    remote = crewai_py.Agent("Translator", "Translate into French", llm=MockLLM(["Bonjour."]))
    granting = serve(lambda _: Response(json={"access_token": "s3cret", "expires_in": 600}))
    with A2AApp(remote, tokens={"s3cret": "shop"}).serving() as url, granting as tokens:
        auth = {
            "bearer": BearerTokenAuth(token="s3cret"),
            "key": APIKeyAuth(api_key="Bearer s3cret", name="Authorization"),
            "oauth": OAuth2ClientCredentials(
                token_url=tokens.url, client_id="a", client_secret="b"
            ),
        }[kind]
        card = f"{url.rstrip('/')}/.well-known/agent-card.json"
        llm = script(ToolCall("ask_translator", {"request": "Hello."}), "Done.")
        result = run(llm, a2a=A2AClientConfig(endpoint=card, auth=auth, max_turns=3))
    assert (told(result)[-1], len(tokens.requests)) == ("Bonjour.", kind == "oauth")
    assert "s3cret" not in repr(auth)


def test_remote_agents_of_one_name_stay_beside_a_tasks_own_tools():
    def serving(answer):
        return A2AApp(crewai_py.Agent("Translator", llm=MockLLM([answer]))).serving()

    llm = script(ToolCall("ask_translator_2", {"request": "Hello."}), "Done.")
    with serving("Bonjour.") as french, serving("Hola.") as spanish:
        who = agent(llm, a2a=[A2AClientConfig(endpoint=url) for url in (french, spanish)])
        result = crew(task(who, tools=[crewai_py.tool(lambda: 7, name="count")])).kickoff()
    assert (told(result)[-1], len(llm.requests[0].tools)) == ("Hola.", 3)


def test_a_remote_agent_that_is_down_fails_the_kickoff_unless_it_is_optional():
    with serve(lambda _: Response(404)) as down:
        with pytest.raises(A2AError):
            run(script(), a2a=[A2AClientConfig(endpoint=down.url)])
        with pytest.warns(UserWarning, match="left out"):
            optional = A2AClientConfig(endpoint=down.url, fail_fast=False)
            assert run(script("Alone."), a2a=optional).raw == "Alone."


def test_one_kickoffs_inputs_reach_no_other():
    who = agent(echo(), "Agent of {customer}", prompt_template="{role}\n{input}")
    one = task(who, "Refund {customer}.")
    crew(one).kickoff({"customer": "Alice"})
    one.description += " Now."
    assert "Alice" not in crew(one).kickoff({"customer": "Bob"}).raw
    assert "Write to {customer}." in crew(task(who, "Write to {customer}.")).kickoff().raw
    assert "Bob" not in crew(one).kickoff_for_each([{}])[0].raw


@pytest.mark.parametrize(
    ("of_crew", "of_kickoff"),
    [({"guardrails": [lambda _: False]}, {}), ({}, {"reviewer": lambda _: False})],
)
def test_only_a_person_may_reject_without_end(of_crew, of_kickoff):
    with pytest.raises(crewai_py.GuardrailError, match="4 times"):
        crew(task(agent(script(*"abcd")), human_input=True), **of_crew).kickoff(**of_kickoff)


def test_a_run_with_a_payload_resumes_and_replays_without_its_inputs(tmp_path):
    def team(*replies):
        who = agent(script(*replies))
        return crew(task(who), task(who, "Sign as {name}."), journal=journal)

    journal = SQLiteJournal(tmp_path / "runs.db")
    with pytest.raises(AssertionError):
        team("One.").kickoff({"crewai_trigger_payload": "Mail.", "name": "Bo"}, run_id="r")
    assert team("Two.").kickoff(run_id="r").raw == "Two."
    again = team("Again.")
    again.replay("Task 2")
    asked = again.agents[0].llm.requests[0].text
    assert "Sign as Bo." in asked and "Mail." not in asked


def test_an_output_log_file_that_holds_something_else_is_left_alone():
    Path("log.json").write_text('{"keep": 1}')
    with pytest.raises(crewai_py.CrewError, match="not a JSON list"):
        crew(task(agent(script("Done."))), output_log_file="log.json").kickoff()
    assert Path("log.json").read_text() == '{"keep": 1}'


def test_a_hook_at_the_start_stops_a_stream_too():
    @on(InterceptionPoint.EXECUTION_START)
    def refuse(context):
        raise HookAborted("Closed.")

    with pytest.raises(HookAborted):
        crew(task(agent(script()))).kickoff_stream()


def test_an_agent_and_a_model_read_the_files_of_a_message():
    files = {"bill": TextFile(source=b"Lamp: 40"), "photo": ImageFile(source=PNG)}
    asked = [{"role": "user", "content": "Add it up.", "files": files}]
    later = [{"role": "assistant", "content": "40."}, {"role": "user", "content": "Sure?"}]
    llm = script("40.", "Yes.")
    agent(llm).kickoff(asked)
    agent(llm).kickoff([*asked, *later])
    for request in llm.requests:
        assert "Lamp: 40" in request.text and sum(len(x.images) for x in request.messages) == 1
    reply = {"choices": [{"message": {"content": "40."}, "finish_reason": "stop"}]}
    with serve(lambda _: Response(json=reply)) as server:
        assert LLM(model="openai/any", base_url=server.url).call(asked) == "40."
    sent = json.dumps(server.requests[0].json)
    assert "Lamp: 40" in sent and "data:image/png" in sent


def test_a_text_among_the_files_of_a_message_is_not_read_as_a_path():
    Path("private.txt").write_text("Secret.")
    with pytest.warns(UserWarning, match="left out"):
        result = agent(echo()).kickoff(
            [{"role": "user", "content": "Hi.", "files": {"a": "private.txt"}}]
        )
    assert "Secret." not in result.raw
