import pytest

from crewai_py import (
    LLM,
    ConfigError,
    CrewError,
    GuardrailError,
    JournalError,
    ModelError,
    RunDiverged,
    testing,
)
from crewai_py.testing import MockLLM
from tests.durable.helpers import pipeline, refund_call, refund_tool
from tests.support.crews import crew_of
from tests.support.model_server import model_server

SCRIPT = [refund_call(5), "Refunded five.", "A letter."]


def crew_with(script, **options):
    refund, paid = refund_tool(requires_approval=True)
    llm = None if script is None else MockLLM(script, native_tools=True)
    texts = ("Refund {who}.\nBe quick.", "Write to them.")
    return pipeline(llm, *texts, tools=[refund], **options), paid


@pytest.fixture
def recorded(tmp_path):
    path = tmp_path / "recordings" / "refund.jsonl"
    crew, _ = crew_with(SCRIPT, reviewer=lambda pending: True)
    return path, testing.record(crew, path, inputs={"who": "Ann"})


def test_a_replay_needs_no_model_tool_or_person_and_publishes_nothing(recorded, tmp_path):
    path, result = recorded
    published = []
    crew, paid = crew_with(None, task={"callback": published.append})
    crew.tasks[1].output_file = tmp_path / "letter"
    assert testing.replay(crew, path) == result
    assert (paid, published, (tmp_path / "letter").exists()) == ([], [], False)


def set_on(choose, **values):
    return lambda crew: vars(choose(crew)).update(values)


CHANGES = {
    " Refund Ann.\n-Be quick.\n+Be kind.": set_on(
        lambda crew: crew.tasks[0], description="Refund {who}.\nBe kind."
    ),
    '+ "goal": "Save money",': set_on(lambda crew: crew.agents[0], goal="Save money"),
    '+  "description": "Pay.",': set_on(lambda crew: crew.agents[0].tools[0], description="Pay."),
    "'context' is not as recorded": set_on(lambda crew: crew.tasks[1], context=[]),
    "/task:t2#1 no longer happens": lambda crew: crew.tasks.pop(),
    "would now be told: Your answer was rejected": set_on(
        lambda crew: crew.tasks[1], guardrail=lambda output: False
    ),
    "decision:approval#1 no longer happens": set_on(
        lambda crew: crew.agents[0].tools[0], requires_approval=False
    ),
}


@pytest.mark.parametrize("shown", CHANGES)
def test_the_first_divergence_is_shown_readably(shown, recorded):
    crew, paid = crew_with([])
    CHANGES[shown](crew)
    with pytest.raises(RunDiverged) as caught:
        testing.replay(crew, recorded[0])
    assert (shown in str(caught.value), paid) == (True, []), caught.value


def test_a_divergence_is_not_hidden_by_a_crew_that_goes_on_after_failures(recorded):
    crew, _ = crew_with([], fail_fast=False)
    crew.tasks[1].description = "Phone them."
    with pytest.raises(RunDiverged):
        testing.replay(crew, recorded[0])


def test_todays_guardrails_judge_the_recorded_answers(recorded):
    task = {"guardrail": lambda output: "letter" not in output.raw, "guardrail_max_retries": 0}
    with pytest.raises(GuardrailError):
        testing.replay(crew_with([], task=task)[0], recorded[0])


def test_the_variable_records_again_and_a_failure_keeps_the_old_recording(recorded, monkeypatch):
    path, before = recorded[0], recorded[0].read_text()
    monkeypatch.setenv("CREWAI_PY_RERECORD", "1")
    with pytest.raises(ModelError):
        testing.replay(crew_with([ModelError("Down.")], reviewer=bool)[0], path)
    assert path.read_text() == before
    testing.replay(crew_with(["No.", "A new letter."], reviewer=bool)[0], path)
    monkeypatch.delenv("CREWAI_PY_RERECORD")
    assert testing.replay(crew_with([])[0], path).raw == "A new letter."


@pytest.mark.parametrize("value", ["false", "No", "off", "0"])
def test_a_variable_that_says_no_records_nothing(recorded, monkeypatch, value):
    path, before = recorded[0], recorded[0].read_text()
    monkeypatch.setenv("CREWAI_PY_RERECORD", value)
    testing.replay(crew_with([])[0], path)
    assert path.read_text() == before


def test_an_exported_run_replays_too(journal, tmp_path):
    crew, _ = crew_with(SCRIPT, journal=journal, reviewer=lambda pending: True)
    result = crew.kickoff({"who": "Ann"}, owner="ann")
    journal.export(result.run_id, tmp_path / "run.jsonl")
    assert testing.replay(crew_with([])[0], tmp_path / "run.jsonl") == result


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recording_that_an_editor_has_saved_replays(encoding, recorded):
    path, result = recorded
    path.write_text(path.read_text() + "\n", encoding=encoding, newline="\r\n")
    assert testing.replay(crew_with([])[0], path) == result


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda text: text[:-20], "is not valid JSON"),
        (lambda text: "", "empty"),
        (lambda text: text.partition("\n")[2], "lost its first line"),
        (lambda text: text.replace('"v":1', '"v":2'), "Upgrade crewai_py"),
        (lambda text: text.replace('"digests"', '"dijests"'), "digests"),
        (lambda text: text.replace('"cut_off"', '"cutoff"'), "cut_off"),
    ],
)
def test_a_damaged_recording_is_named_with_its_fault(damage, complaint, recorded):
    path = recorded[0]
    path.write_text(damage(path.read_text()))
    with pytest.raises(JournalError, match=complaint):
        testing.replay(crew_with([])[0], path)


def test_a_missing_recording_says_how_to_make_it(tmp_path):
    with pytest.raises(ConfigError, match=r"Make it with record\("):
        testing.replay(crew_with([])[0], tmp_path / "none.jsonl")


def test_the_switch_forbids_real_models_but_not_mocks():
    with model_server(["Real"]) as server, testing.forbid_real_models():
        crew = crew_of(LLM("openai/fake", base_url=f"{server.url}/v1"), fail_fast=False)
        with pytest.raises(CrewError, match="forbid_real_models") as caught:
            crew.kickoff()
        assert (isinstance(caught.value, AssertionError), server.bodies) == (True, [])
        assert crew_of(["Mock"]).kickoff().raw == "Mock"
        with testing.allow_real_models():
            assert crew.kickoff().raw == "Real"
