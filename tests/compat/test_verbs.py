"""Memory, knowledge, and the verbs of CrewAI's launchers: train, test, replay, chat and reset."""

import io
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from crewai.knowledge.source.base_knowledge_source import BaseKnowledgeSource
from crewai.knowledge.source.pdf_knowledge_source import PDFKnowledgeSource
from crewai.knowledge.source.string_knowledge_source import StringKnowledgeSource
from crewai.knowledge.source.text_file_knowledge_source import TextFileKnowledgeSource
from crewai.memory import EntityMemory, LongTermMemory, ShortTermMemory
from crewai.memory.storage.ltm_sqlite_storage import LTMSQLiteStorage
from crewai.memory.storage.rag_storage import RAGStorage

from crewai_py import ConfigError, ModelError
from crewai_py.testing import MockLLM, ToolCall
from tests.compat.helpers import agent, crew, script, task
from tests.support.model_server import model_server
from tests.support.server import Response, serve


def prompt_of(question="Where do bikes go?", on_agent=None, **on_crew):
    llm = script("Bikes go in the shed.")
    crew(task(agent(llm, **on_agent or {}), question), **on_crew).kickoff()
    return llm.requests[0].text


@pytest.mark.parametrize("setting", [{"memory": True}, {"on_agent": {"memory": True}}], ids=str)
def test_memory_outlasts_the_crew_until_it_is_reset(setting):
    assert ["shed" in prompt_of(**setting) for _ in range(2)] == [False, True]
    assert "shed" not in prompt_of()
    who = agent(script(), **setting.get("on_agent", {}))
    crew(task(who), memory=setting.get("memory")).reset_memories(command_type="short")
    assert "shed" not in prompt_of(**setting)


def test_the_old_memory_classes_can_be_passed():
    with pytest.warns(UserWarning, match=r"_memory=\) has no effect") as caught:
        prompt_of(
            memory=True,
            long_term_memory=LongTermMemory(storage=LTMSQLiteStorage(db_path="long.db")),
            short_term_memory=ShortTermMemory(storage=RAGStorage(type="short_term", path=".")),
            entity_memory=EntityMemory(storage=RAGStorage(embedder_config={}, type="short_term")),
        )
    assert len(caught) == 3 and "shed" in prompt_of(memory=True)


def test_an_embedder_dict_names_the_model_or_else_warns():
    def embed(request):
        vectors = [{"index": n, "embedding": [1.0, 0.0]} for n in range(len(request.json["input"]))]
        return Response(json={"data": vectors})

    sources = [StringKnowledgeSource(content="Cycles are parked outside.")]
    with serve(embed) as server:
        embedder = {"provider": "openai", "config": {"model": "small", "api_base": server.url}}
        assert "Cycles" in prompt_of(knowledge_sources=sources, embedder=embedder, memory=True)
    assert {request.json["model"] for request in server.requests} == {"small"}
    with pytest.warns(UserWarning, match="The embedder 'onnx' has no effect"):
        assert "Cycles" in prompt_of(knowledge_sources=sources, embedder={"provider": "onnx"})


def test_knowledge_sources_reach_the_prompt():
    class Notes(BaseKnowledgeSource):
        place: str

        def add(self):
            self.chunks.extend(self._chunk_text(f"Bikes once went in the {self.place}."))
            self._save_documents()

    Path("knowledge").mkdir()
    Path("knowledge/rules.cfg").write_text("Bikes go in the yard.")
    of_agent = {"knowledge_sources": [TextFileKnowledgeSource(file_paths=["rules.cfg"])]}
    prompt = prompt_of(on_agent=of_agent, knowledge_sources=[Notes(place="hall")])
    assert "yard" in prompt and "hall" in prompt
    with pytest.raises(FileNotFoundError, match="absent"):
        TextFileKnowledgeSource(file_paths="absent.txt")


def test_a_pdf_source_with_no_reader_says_what_to_pass(monkeypatch):
    Path("a.pdf").touch()
    monkeypatch.setattr("sys.path", [])
    monkeypatch.delitem(sys.modules, "pypdf", raising=False)
    with pytest.raises(ConfigError, match=r"Install pypdf.*StringKnowledgeSource"):
        PDFKnowledgeSource(file_paths=[Path("a.pdf")])


def test_training_keeps_feedback_as_json_for_later_runs(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Name the street.\n\n"))
    trained = crew(task(agent(script("Here.", "Elm Street.")), "{topic}"))
    trained.train(n_iterations=1, filename="trained_agents_data.pkl", inputs={"topic": "Bikes"})
    advice = json.loads(Path("trained_agents_data.json").read_text())["advice"]
    assert advice == {"Clerk": ["Name the street."]} and "Name the street." in prompt_of()
    Path("trained_agents_data.json").rename("other.json")
    assert "street" not in prompt_of() and "street" in prompt_of(trained_agents_file="other.pkl")


def test_a_pickle_is_never_loaded():
    Path("trained_agents_data.pkl").write_bytes(b"cos\nmkdir\n(S'ran'\ntR.")
    with pytest.warns(UserWarning, match="is a pickle"):
        prompt_of()
    assert not Path("ran").exists()


@pytest.mark.parametrize("keyword", ["eval_llm", "openai_model_name"])
def test_testing_prints_a_table_of_scores(keyword, monkeypatch, capsys):
    with model_server([json.dumps({"feedback": "Fine.", "score": n}) for n in (6, 9)]) as server:
        monkeypatch.setenv("OPENAI_API_BASE", server.url)
        tested = crew(task(agent(script("A.", "B.")), "{topic}", name="find"))
        tested.test(n_iterations=2, inputs={"topic": "bees"}, **{keyword: "judge"})
    assert capsys.readouterr().out.splitlines()[1].split() == ["find", "6.0", "9.0", "7.5"]
    assert server.bodies[0]["model"] == "judge"


def test_chat_gathers_the_inputs_and_runs_the_crew():
    host = script(ToolCall("run_crew", {"topic": "bees"}))
    team = crew(task(agent(MockLLM(lambda request: request.text)), "On {topic}."), chat_llm=host)
    assert "On bees." in team.chat().send("Write on bees.").raw


def newsroom(*replies):
    who = agent(script(*replies))
    return crew(task(who, name="find"), task(who, "Write on {topic}.", name="write"))


@pytest.mark.parametrize("by", ["name", "id", "task"])
def test_replay_goes_on_from_the_last_kickoff_even_if_it_failed(by):
    first = newsroom("A fact.", ModelError("Down."))
    with pytest.raises(ModelError):
        first.kickoff(inputs={"topic": "bees"})
    again = newsroom("A page.", "Another.")
    task_id = {"name": "write", "id": str(first.tasks[1].id), "task": again.tasks[1]}[by]
    result = again.replay(task_id=task_id)
    assert [each.raw for each in result.tasks_output] == ["A fact.", "A page."]
    assert again.replay("write", inputs={"topic": "ants"}).raw == "Another."
    for request, topic in zip(again.agents[0].llm.requests, ("bees", "ants"), strict=True):
        assert f"Write on {topic}." in request.text and "A fact." in request.text


def test_replay_reads_the_stored_format_and_says_when_it_cannot():
    newsroom("A.", "B.").kickoff({"topic": "ants"})
    [stored] = Path(os.environ["CREWAI_STORAGE_DIR"]).iterdir()
    shutil.copy(Path(__file__).with_name("samples") / "kickoff-1.json", stored)
    assert newsroom("C.").replay("2").tasks_output[0].raw == "A stored fact."
    with pytest.raises(ValueError, match="Did you mean 'write'"):
        newsroom().replay("wrote")
    stored.write_text("[")
    with pytest.raises(ValueError, match="cannot be read"):
        newsroom().replay("write")
    newsroom().reset_memories("kickoff_outputs")
    with pytest.raises(ValueError, match="does not exist"):
        newsroom().replay("write")


def test_a_kickoff_needs_no_place_to_store(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("CREWAI_STORAGE_DIR", str(Path("file/below").absolute()))
    assert newsroom("A.", "B.").kickoff().raw == "B."


def test_an_agents_stray_keywords_stay_idle_though_the_native_agent_has_such_ones():
    llm = MockLLM(["Done."])
    with pytest.warns(UserWarning, match="has no effect"):
        clerk = agent(llm=llm, skills=["python"], instructions="Use {braces}.")
    with pytest.warns(UserWarning, match="there is no 'python'"):
        assert (clerk.kickoff("Hi.").raw, clerk.skills) == ("Done.", ["python"])
    assert "braces" not in llm.requests[0].text


@pytest.mark.parametrize("what", ["knowledge", "agent_knowledge"])
def test_resetting_knowledge_that_a_crew_lacks_is_refused(what):
    with pytest.raises(RuntimeError, match="not initialized"):
        crew(task(agent(script()))).reset_memories(what)
