"""`python -m examples.report`, as a user runs it."""

import os
import re
import signal
import subprocess
import sys
import threading

import pytest

from crewai_py.llm import ToolCall
from examples._tables import Table
from tests.project.programs import python
from tests.support.model_server import error, model_server
from tests.support.server import STALL
from tests.support.shared import ROOT

HANDBOOK = ROOT / "examples" / "data" / "handbook"
NOTES = "Bees make honey.\n\nBees sting, café bees too.\n"
MEASURE = ToolCall("table_figures", {})
slow = pytest.mark.slow


def report(folder, *arguments, server=None, **env):
    return python("-m", "examples.report", *arguments, cwd=folder, **pointing_at(server), **env)


def pointing_at(server):
    return {"MODEL": "openai/fake", "BASE_URL": f"{server.url}/v1"} if server else {}


def saved(folder):
    [file] = folder.glob("reports/*/report.md")
    return file.read_text(encoding="utf-8")


def prompts(server):
    return [body["messages"][-1]["content"] for body in server.bodies]


def assert_refused(done, cause):
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    last = done.stderr.splitlines()[-1]
    assert last.startswith("Error: ")
    assert cause in last


def test_it_runs_as_a_file_with_no_install_and_owns_up_to_the_mock(tmp_path):
    done = python("-S", ROOT / "examples" / "report.py", cwd=tmp_path, PYTHONPATH="")
    assert done.stderr.startswith("Model: a mock"), done.stderr
    assert "Reading 2 of 3: Office chair" in done.stderr
    assert "| Desk lamp | 3 | 4.67 | 4 | 5 | 14 |" in saved(tmp_path)
    [page] = tmp_path.glob("reports/*/run.html")
    assert "table_figures" in page.read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_figure_that_the_tool_did_not_give_is_sent_back(tmp_path):
    script = ["A guess.", MEASURE, "Lamps.", "Chairs.", "Shelves.", "Lamps: 4.9.", "Lamps: 4.67."]
    with model_server(script) as server:
        done = report(tmp_path, OLLAMA_HOST=server.url)
    assert done.stderr.startswith("Model: Ollama('fake"), done.stderr
    assert "4.9" in prompts(server)[-1]
    assert saved(tmp_path).startswith("# Report on reviews.csv\n\nLamps: 4.67.\n")
    findings = prompts(server)[-2]
    assert "The lowest average of stars is that of Office chair: 2.00." in findings
    assert "|" not in findings
    chairs = prompts(server)[3]
    assert "two screws were missing" in chairs
    assert "dimmer" not in chairs


@slow
def test_an_answer_that_stays_ungrounded_is_left_out_with_a_note(tmp_path):
    script = [MEASURE, *["It costs 87 dollars."] * 3, "Chairs.", "Shelves.", "Mixed."]
    with model_server(script) as server:
        report(tmp_path, server=server)
    body, notes = saved(tmp_path).split("## Notes")
    assert "87" not in body
    assert "Desk lamp was left out" in notes


@slow
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-16", "\r\n")])
def test_it_reports_on_the_file_that_was_named(encoding, newline, tmp_path):
    (tmp_path / "my {notes}.txt").write_text(NOTES, encoding=encoding, newline=newline)
    done = report(tmp_path, "my {notes}.txt", PYTHONIOENCODING="ascii")
    assert done.returncode == 0, done.stderr
    assert "Bees sting, café bees too." in saved(tmp_path)


@slow
@pytest.mark.parametrize("file", sorted(HANDBOOK.iterdir()), ids=lambda file: file.suffix)
def test_it_reads_each_format(file, tmp_path):
    done = report(tmp_path, file)
    assert done.returncode == 0, done.stderr
    is_table = file.suffix in (".csv", ".xlsx")
    assert ("## Figures" if is_table else "## Main points") in saved(tmp_path)


@slow
def test_a_long_text_is_read_whole_or_the_report_says_how_much_was_not(tmp_path):
    lines = [f"Hive {number} is doing well." for number in range(3_000)]
    (tmp_path / "hives.txt").write_text("\n".join(lines))
    with model_server(lambda request: "The hives are well. " * 40) as server:
        done = report(tmp_path, "hives.txt", "--parts=2", server=server)
        assert "only the first 11,9" in done.stdout
        [option] = re.findall(r"--parts=\d+", done.stdout)
        done = report(tmp_path, "hives.txt", option, server=server)
    assert "Notes" not in done.stdout
    assert set(lines) <= set("\n".join(prompts(server)).splitlines())
    assert max(map(len, prompts(server))) < 6_500


@slow
def test_it_overwrites_nothing_and_pays_for_nothing_twice(tmp_path):
    (tmp_path / "report.md").write_text(NOTES, encoding="utf-8")
    with model_server(["About bees.", "About wasps."]) as server:
        report(tmp_path, "report.md", server=server)
        [first] = tmp_path.glob("reports/*/report.md")
        first.write_text("Edited.")
        assert "About bees." in report(tmp_path, "report.md", server=server).stdout
        assert (tmp_path / "report.md").read_text(encoding="utf-8") == NOTES
        (tmp_path / "report.md").write_text("Wasps sting.")
        assert "About wasps." in report(tmp_path, "report.md", server=server).stdout
    assert first.read_text() == "Edited."
    assert len(list(tmp_path.glob("reports/*/report.md"))) == 2


@slow
@pytest.mark.skipif(sys.platform == "win32", reason="Ctrl-C cannot be sent to one process.")
def test_it_goes_on_after_ctrl_c(tmp_path):
    is_waiting = threading.Event()
    script = [MEASURE, "Lamps.", lambda _: is_waiting.set() or STALL, "Chairs.", "Shelves.", "All."]
    with model_server(script) as server:
        with subprocess.Popen(
            [sys.executable, "-m", "examples.report"],
            cwd=tmp_path,
            env=os.environ | pointing_at(server) | {"PYTHONPATH": str(ROOT)},
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            assert is_waiting.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.stderr.read().endswith("Stopped. Run the same command to go on.\n")
        report(tmp_path, server=server)
    assert "## Desk lamp\n\nLamps.\n\n## Office chair\n\nChairs." in saved(tmp_path)


@slow
def test_a_model_error_gets_one_line_and_the_same_command_goes_on(tmp_path):
    script = [MEASURE, "Lamps.", error(401, "Wrong key"), "Chairs.", "Shelves.", "All."]
    with model_server(script) as server:
        assert_refused(report(tmp_path, server=server), "Wrong key")
        assert list(tmp_path.glob("reports/*/report.md")) == []
        report(tmp_path, server=server)
    assert "## Desk lamp\n\nLamps.\n\n## Office chair\n\nChairs." in saved(tmp_path)


BAD_FILES = {
    "bad.txt": None,
    "has no text": b"\xef\xbb\xbf \r\n",
    "binary": b"\x7fELF\x00\x00\x01",
    "UTF-8": "café".encode("cp1252"),
}


@slow
@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_line_before_any_model_is_chosen(cause, tmp_path):
    if BAD_FILES[cause] is not None:
        (tmp_path / "bad.txt").write_bytes(BAD_FILES[cause])
    done = report(tmp_path, "bad.txt")
    assert_refused(done, cause)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert not (tmp_path / "reports").exists()


@pytest.mark.parametrize(
    ("cells", "total", "note"),
    [
        (["0.1", "0.2"], "0.3", ""),
        (["$1,200.50", "($200.25)", "-$0.25"], "1,000.00", ""),
        (["1.200,50 €", "3,5 €"], "1,204.00", ""),
        (["1.5e3", "５", "+2", "7-"], "1,500", ""),
        (["1,200", "5"], "1,205", "1,200 was read with '.' as the decimal mark"),
        (["1", "2", "3", "n/a", "broken"], "6", "leave out rows with no number: 2"),
        (["$5", "5 €"], None, "mixes $ and €"),
        (["31.12.2026", "1.1.2027"], None, "is not written as numbers"),
    ],
)
def test_a_column_is_added_up_as_people_write_it(cells, total, note):
    table = Table([{"amount": cell} for cell in cells])
    assert re.findall(r"All rows .* (\S+) \|", table.figures()) == ([total] if total else [])
    assert note in "".join(table.notes)
    assert bool(note) == bool(table.notes)


@pytest.mark.parametrize("name", ["id", "Order No.", "customerId", "zip_code", "Year"])
def test_labels_that_look_like_numbers_are_not_added_up(name):
    figures = Table([{name: "2025"}, {name: "2026"}]).figures()
    assert figures.endswith(f"- {name}: 2 values, all different.")


def test_spellings_of_one_label_are_one_group():
    regions = ["North", "NORTH", "north.", "NA"]
    figures = Table([{"region": region, "units": "2"} for region in regions]).figures()
    assert "| North | 3 | 2.00 | 2 | 2 | 6 |" in figures
    assert figures.endswith("North (3), NA (1).")
