"""`BaseTool`, `@tool`, and the tools of `crewai_tools`."""

import asyncio
import contextlib
import dataclasses
import sys
from pathlib import Path

import pytest
from crewai.tools import BaseTool, tool
from crewai.tools.structured_tool import CrewStructuredTool, ToolUsageLimitExceededError
from crewai_tools import (
    BraveSearchTool,
    CodeInterpreterTool,
    CSVSearchTool,
    DirectoryReadTool,
    DirectorySearchTool,
    FileReadTool,
    FileWriterTool,
    PDFSearchTool,
    RagTool,
    ScrapeWebsiteTool,
    SerperDevTool,
    SerperScrapeWebsiteTool,
    WebsiteSearchTool,
)

from crewai_py import ConfigError, ToolError
from crewai_py.journal import SQLiteJournal
from crewai_py.testing import ToolCall
from tests.compat.helpers import agent, crew, run, script, task, told
from tests.support.server import Response, serve

PAGE = Response(body="<h1>Hours</h1><p>We open at nine.</p>", headers={"content-type": "text/html"})


class Scale(BaseTool):
    name: str = "Scale a Number"
    description: str = "Multiply it."
    factor: int = 2
    timeout: str = "a field, and not the option of crewai_py.Tool"
    seen: list = dataclasses.field(default_factory=list)

    def _run(self, number: int, plus: int = 0):
        self.seen.append(number)
        return number * self.factor + plus


def test_fields_are_keywords_and_the_schema_follows_the_signature():
    scale, llm = Scale(factor=3), script(ToolCall("scale_a_number", {"number": "2"}), "Six.")
    assert told(run(llm, tools=[scale])) == ["6"]
    [spec] = llm.requests[0].tools
    assert (spec.description, spec.parameters["required"]) == ("Multiply it.", ["number"])
    assert (scale.seen, Scale().seen) == ([2], [])


def test_run_validates_keywords_but_not_positions():
    assert Scale().run(number="2", unknown=1) == 4
    with pytest.raises(NotImplementedError, match="not async"):
        asyncio.run(Scale().arun(number="2"))
    with pytest.raises(TypeError):
        Scale().run("2")
    with pytest.raises(ValueError, match="validation failed"):
        Scale().run(number="two")


def test_a_coroutine_is_run_and_its_result_may_be_the_answer():
    @tool("Sign Off", result_as_answer=True)
    async def sign(name: str):
        """Sign the letter."""
        return f"Yours, {name}"

    assert (
        sign.run(name="Ann") == run(script(ToolCall("sign_off", {"name": "Ann"})), tools=[sign]).raw
    )


def test_a_tool_needs_a_docstring_and_a_run_method():
    with pytest.raises(ValueError, match="docstring"):
        tool(lambda: 1)
    with pytest.raises(ValueError, match="_run"):
        agent(None, tools=[BaseTool(name="A", description="B")])
    with pytest.raises(ValueError, match="Pass an instance"):
        agent(None, tools=[Scale])


def test_models_see_snake_case_names_that_differ():
    names = ["GetHTTPStatus", "Café's  menu", "x" * 70, "Twin", "twin"]
    tools, llm = [Scale(name=name) for name in names], script("Hi.")
    run(llm, tools=[*tools, tools[0]])
    shown = [spec.name for spec in llm.requests[0].tools]
    assert shown == ["get_http_status", "cafes_menu", "x" * 64, "twin", "twin_2"]


def test_a_tasks_tools_replace_the_agents_unless_there_are_none():
    llm = script("A.", "B.")
    who = agent(llm, tools=[Scale()])
    crew(task(who, tools=[FileReadTool()]), task(who, tools=[])).kickoff()
    offered = [request.tools[0].name for request in llm.requests]
    assert offered == ["read_a_files_content", "scale_a_number"]


def test_max_usage_count():
    calls = [ToolCall("scale_a_number", {"number": n}) for n in (1, 2)]
    first, second = told(run(script(*calls, "Done."), tools=[Scale(max_usage_count=1)]))
    assert first == "2" and "usage limit" in second


def test_max_usage_count_holds_for_each_task_of_each_row():
    calls = [ToolCall("scale_a_number", {"number": n}) for n in (1, 2)]
    who = agent(script(*[*calls, "Done."] * 4), tools=[Scale(max_usage_count=1)])
    for result in crew(task(who), task(who)).kickoff_for_each([{}, {}]):
        assert ["usage limit" in each for each in told(result)] == [False, True] * 2


def test_reading_a_file(tmp_path):
    Path("a.txt").write_text("one\ntwo\nthree\n")
    (secret := tmp_path / "secret.txt").write_text("Outside.")
    assert FileReadTool().run(file_path="a.txt") == "one\ntwo\nthree\n"
    assert FileReadTool(file_path="a.txt").run(start_line=2, line_count=1) == "two\n"
    assert FileReadTool(secret).run() == "Outside."
    assert FileReadTool(base_dir=tmp_path).run(file_path="secret.txt") == "Outside."
    for path in ("../secret.txt", str(secret), "absent.txt", None):
        assert FileReadTool().run(file_path=path).startswith("Error: ")


def test_writing_a_file(tmp_path):
    with pytest.warns(UserWarning, match=r"FileWriterTool\((file_name|directory)=\) has no effect"):
        writer = FileWriterTool(file_name="x", directory="y")
    assert "success" in writer.run(filename="a.txt", content="1", directory="d")
    assert writer.run(filename="d/a.txt", content="2").startswith("Error: ")
    assert "success" in writer.run(filename="d/a.txt", content="3", overwrite="True")
    assert writer.run(filename="b.txt", content="4", directory="..").startswith("Error: ")
    assert Path("d/a.txt").read_text() == "3" and not (tmp_path / "b.txt").exists()


def test_listing_a_directory():
    Path("d/e").mkdir(parents=True)
    Path("d/e/a.txt").touch()
    listed = DirectoryReadTool(directory="d").run()
    assert listed == DirectoryReadTool().run(directory="d") == "File paths: \n- d/e/a.txt"
    assert DirectoryReadTool().run(directory="..").startswith("Error: ")


def test_serper(monkeypatch):
    hits = [{"title": "Bees", "link": "L"}] * 3
    with serve([Response(json={"organic": hits}), Response(403, body="Bad key k-123")]) as server:
        search = SerperDevTool(base_url=server.url, n_results=2, country="no")
        with pytest.raises(ToolError, match="SERPER_API_KEY"):
            search.run(search_query="bees")
        monkeypatch.setenv("SERPER_API_KEY", "k-123")
        assert search.run(search_query="bees")["organic"] == hits[:2]
        with pytest.raises(ToolError, match=r"403: Bad key \[key\]"):
            search.run(search_query="bees")
    sent = server.requests[0]
    assert (sent.json, sent.headers["x-api-key"]) == ({"q": "bees", "num": 2, "gl": "no"}, "k-123")


def test_serper_reads_a_page(monkeypatch):
    monkeypatch.setenv("SERPER_API_KEY", "k-123")
    with serve(Response(json={"text": "Bees."})) as server:
        assert SerperScrapeWebsiteTool(base_url=server.url).run(url="bees.test") == "Bees."
    assert server.requests[0].json == {"url": "bees.test", "includeMarkdown": True}


def test_brave(monkeypatch):
    monkeypatch.setenv("BRAVE_API_KEY", "k-123")
    with serve(Response(json={"web": {"results": [{"title": "Bees", "url": "L"}]}})) as server:
        assert '"title": "Bees"' in BraveSearchTool(base_url=server.url).run(query="bees")


def test_only_the_program_can_name_a_private_page(monkeypatch):
    with serve(PAGE) as server:
        asked = [
            lambda: ScrapeWebsiteTool().run(website_url=server.url),
            lambda: WebsiteSearchTool().run(search_query="open", website=server.url),
        ]
        for ask in asked:
            with pytest.raises(ToolError):
                ask()
        assert not server.requests
        assert "We open at nine." in ScrapeWebsiteTool(website_url=server.url).run()
        assert "nine" in WebsiteSearchTool(website=server.url).run(search_query="open")
        monkeypatch.setenv("CREWAI_TOOLS_ALLOW_UNSAFE_PATHS", "true")
        assert all("We open at nine." in ask() for ask in asked)


def test_searching_within_files(tmp_path):
    Path("desks.csv").write_text("Office,Desks\nLeeds,64\nPorto,22\n")
    (tmp_path / "secret.csv").write_text("A,B\n1,2\n")
    found = CSVSearchTool(csv="desks.csv").run(search_query="Porto")
    assert "22" in found and "64" not in found
    assert "22" in CSVSearchTool().run(search_query="Porto", csv="desks.csv")
    assert "22" in DirectorySearchTool().run(search_query="Porto", directory=".")
    for path, complaint in (("../secret.csv", "outside"), ("absent.csv", "There is no")):
        with pytest.raises(ToolError, match=complaint):
            CSVSearchTool().run(search_query="A", csv=path)


def test_a_rag_tool_searches_what_is_added():
    Path("leave.md").write_text("Staff get 28 days.")
    rag = RagTool()
    assert "Nothing" in rag.run(query="bikes")
    rag.add("Bikes go in the yard.")
    assert "yard" in rag.run(query="bikes")
    rag.add("leave.md")
    assert "28" in rag.run(query="staff")


def test_a_pdf_with_no_reader_says_what_to_pass(monkeypatch):
    monkeypatch.setattr("sys.path", [])
    monkeypatch.delitem(sys.modules, "pypdf", raising=False)
    with pytest.raises(ConfigError, match=r"Install pypdf.*TXTSearchTool"):
        PDFSearchTool(pdf="a.pdf")


def test_code_never_runs_without_docker(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.warns(UserWarning, match="unsafe_mode"):
        interpreter = CodeInterpreterTool(unsafe_mode=True)
    with pytest.raises(ToolError, match=r"(?i)docker"):
        interpreter.run(code="open('ran', 'w')", libraries_used=[])
    assert not Path("ran").exists()


def test_overwrite_as_the_text_false_keeps_the_file():
    FileWriterTool().run(filename="a.txt", content="First.")
    assert "Error" in FileWriterTool()._run("a.txt", "Second.", overwrite="False")
    assert FileReadTool().run(file_path="a.txt") == "First."


@pytest.mark.parametrize(
    ("stock", "arguments"),
    [
        (SerperDevTool, {"search_query"}),
        (FileWriterTool, {"filename", "content", "directory", "overwrite"}),
        (ScrapeWebsiteTool, {"website_url"}),
        (CSVSearchTool, {"search_query", "csv"}),
        (RagTool, {"query"}),
    ],
)
def test_a_subclass_of_a_stock_tool_keeps_its_arguments(stock, arguments):
    class Wrapped(stock):
        def _run(self, **keywords):
            return sorted(keywords)

    given = dict.fromkeys(arguments - {"overwrite"}, "x")
    assert Wrapped().as_tool().spec.parameters["properties"].keys() == arguments
    assert set(Wrapped().run(**given)) >= given.keys()


def test_serper_takes_its_options_in_a_call(monkeypatch):
    monkeypatch.setenv("SERPER_API_KEY", "k-123")
    with serve(Response(json={"news": [{"title": "Tea"}]})) as server:
        found = SerperDevTool(base_url=server.url)._run(
            query="tea", search_type="news", save_file=True
        )
    assert (server.requests[0].path, found["searchParameters"]["q"]) == ("/news", "tea")
    assert "Tea" in next(Path().glob("search_results_*.txt")).read_text()


def test_brave_takes_filters(monkeypatch):
    monkeypatch.setenv("BRAVE_API_KEY", "k-123")
    with serve(Response(json={"web": {"results": []}})) as server:
        BraveSearchTool(search_url=f"{server.url}/res/v1/web/search").run(q="bees", country="NO")
    assert "country=NO" in server.requests[0].target


def test_a_page_is_asked_for_with_headers_and_a_cookie(monkeypatch):
    monkeypatch.setenv("SESSION", "s1")
    with serve(PAGE) as server:
        cookies = {"name": "id", "value": "SESSION"}
        ScrapeWebsiteTool(server.url, cookies, headers={"User-Agent": "Mine"}).run()
    sent = server.requests[0].headers
    assert (sent["cookie"], sent["user-agent"]) == ("id=s1", "Mine")


def test_a_file_is_written_in_the_encoding_given():
    FileWriterTool(encoding="latin-1").run(filename="a.txt", content="é")
    assert Path("a.txt").read_bytes() == b"\xe9"


def test_a_rag_tool_may_have_a_store_of_the_projects_own():
    class Store(list):
        add = list.append

        def query(self, question, similarity_threshold, limit):
            return f"{self} {question} {limit}"

    rag = RagTool(adapter=Store(["Old."]), limit=2)
    rag.add("New.")
    assert rag.run(query="what") == "Relevant Content:\n['Old.', 'New.'] what 2"


@pytest.mark.parametrize("owner", ["agent", "crew"])
def test_cache_function_decides_what_is_cached(owner):
    scale = Scale(factor=1, cache_function=lambda arguments, result: result % 2 == 0)
    calls = [ToolCall("scale_a_number", {"number": n}) for n in (1, 2, 1, 2)]
    who = agent(script(*calls, "Done."), tools=[scale], cache=owner == "agent")
    crew(task(who), cache=owner == "crew").kickoff()
    assert scale.seen == [1, 2, 1]


def test_a_structured_tool_is_invoked_and_counts_for_its_original():
    scale = Scale(max_usage_count=3)
    structured = scale.to_structured_tool()
    assert (
        structured.invoke('{"number": "2"}') == asyncio.run(structured.ainvoke({"number": 2})) == 4
    )
    assert told(
        run(script(ToolCall("scale_a_number", {"number": 1}), "Done."), tools=[structured])
    ) == ["2"]
    assert scale.current_usage_count == 3
    with pytest.raises(ToolUsageLimitExceededError):
        structured.invoke({"number": 1})
    made = CrewStructuredTool.from_function(lambda word="": word, "echo", "Echo a word.")
    assert list(made.args) == ["word"]


def test_a_default_of_none_may_be_given_too():
    @tool
    def find(word: str, limit: int = None):  # noqa: RUF013 - As projects write it.
        """Find a word."""
        return f"{word} {limit}"

    call = ToolCall("find", {"word": "a", "limit": None})
    assert told(run(script(call, "Done."), tools=[find])) == ["a None"]


def test_a_resumed_run_caches_what_the_first_attempt_did():
    scale = Scale(factor=1, cache_function=lambda arguments, result: result % 2 == 0)
    calls = [ToolCall("scale_a_number", {"number": n}) for n in (1, 2, 1, 2)]
    who = agent(
        script(*calls, ConfigError("Down."), *calls[:2], "Done."), tools=[scale], cache=True
    )
    with contextlib.closing(SQLiteJournal("journal.db")) as journal:
        team = crew(task(who), journal=journal)
        with pytest.raises(ConfigError, match="Down"):
            team.kickoff(run_id="one")
        assert team.kickoff(run_id="one").raw == "Done."
    assert scale.seen == [1, 2, 1, 1]


def test_a_file_that_the_model_names_is_searched_beside_those_that_were_added():
    from crewai_tools import TXTSearchTool

    Path("lamps.txt").write_text("Lamps are blue.")
    Path("desks.txt").write_text("Desks are blue.")
    search = TXTSearchTool()
    search.add("lamps.txt")
    found = search.run(search_query="blue", txt="desks.txt")
    assert "Lamps" in found and "Desks" in found
