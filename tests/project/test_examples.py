import pytest

from crewai_py.llm import ToolCall
from tests.project.programs import python
from tests.support.model_server import error, model_server
from tests.support.shared import ROOT

EXAMPLES = ROOT / "examples"
REPORT = EXAMPLES / "report.py"
NOTES = "Bees make honey.\n\nBees sting, café bees too.\n"
FIGURES = "2 lines with text, 8 words. Most common: bees (3), make (1)"


def report(folder, *arguments, **env):
    return python("-m", "examples.report", *arguments, cwd=folder, **env)


def saved(folder):
    return (folder / "report.md").read_text(encoding="utf-8")


def assert_refused(done, cause):
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    last = done.stderr.splitlines()[-1]
    assert last.startswith("Error: ")
    assert cause in last


EVERYDAY = ["ask_documents", "everyday_tools", "refund"]
OTHERS = sorted({path.stem for path in EXAMPLES.glob("*.py")} - {"report", *EVERYDAY})


@pytest.mark.parametrize(
    "name", EVERYDAY + [pytest.param(name, marks=pytest.mark.slow) for name in OTHERS]
)
def test_every_example_runs_with_no_model_and_leaves_nothing_behind(name, tmp_path):
    done = python("-m", f"examples.{name}", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip()
    assert list(tmp_path.iterdir()) == []


def test_the_main_example_runs_as_a_file_with_no_install_and_owns_up_to_the_mock(tmp_path):
    done = python("-S", REPORT, cwd=tmp_path, PYTHONPATH="")
    assert done.stdout.startswith("Model: a mock"), done.stderr
    assert "10 lines with text" in saved(tmp_path)
    assert "product,stars,review" in saved(tmp_path)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-16", "\r\n")])
def test_the_mock_reports_on_the_file_that_was_named(encoding, newline, tmp_path):
    (tmp_path / "my {notes}.txt").write_text(NOTES, encoding=encoding, newline=newline)
    done = report(tmp_path, "my {notes}.txt", PYTHONIOENCODING="ascii")
    assert done.returncode == 0, done.stderr
    assert FIGURES in saved(tmp_path)
    assert "Bees sting, café bees too." in saved(tmp_path)


@pytest.mark.parametrize("server_kind", ["Ollama", "OpenAI"])
def test_the_main_example_uses_the_model_at_hand_and_shows_it_one_file(server_kind, tmp_path):
    (tmp_path / "notes.txt").write_text(NOTES, encoding="utf-8")
    (tmp_path / "diary.txt").write_text("Private.")
    script = [
        "A guess, which the guardrail sends back.",
        ToolCall("count_words", {"path": "notes.txt"}),
        ToolCall("read_file", {"path": "diary.txt"}),
        "# Bees",
    ]
    with model_server(script) as server:
        compatible = {"MODEL": "openai/fake", "BASE_URL": f"{server.url}/v1"}
        env = {"OLLAMA_HOST": server.url} if server_kind == "Ollama" else compatible
        done = report(tmp_path, "notes.txt", **env)
    assert done.stdout.startswith(f"Model: {server_kind}('fake"), done.stderr
    told = [body["messages"][-1]["content"] for body in server.bodies]
    assert FIGURES in told[3]
    assert NOTES.strip() in told[3]
    assert saved(tmp_path) == "# Bees"


BAD_FILES = {
    "there is no file": None,
    "is empty": b"",
    "some text in it": b"\xef\xbb\xbf \r\n",
    "binary": b"PK\x03\x04\x00\x00",
    "save it as UTF-8": "café".encode("cp1252"),
    "over 10,000,000 bytes": b"x" * 10_000_001,
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_line_before_any_model_is_chosen(cause, tmp_path):
    if BAD_FILES[cause] is not None:
        (tmp_path / "bad").write_bytes(BAD_FILES[cause])
    done = report(tmp_path, "bad")
    assert_refused(done, cause)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)


def test_the_report_never_replaces_its_own_source(tmp_path):
    (tmp_path / "report.md").write_text("Mine.")
    assert_refused(report(tmp_path, "report.md"), "Rename")
    assert saved(tmp_path) == "Mine."


def test_a_model_error_gets_one_line_and_no_report(tmp_path):
    with model_server([error(401, "Wrong key")]) as server:
        done = report(tmp_path, MODEL="openai/fake", BASE_URL=f"{server.url}/v1")
    assert_refused(done, "Wrong key")
    assert list(tmp_path.iterdir()) == []
