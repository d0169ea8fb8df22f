import asyncio
import json
import os
import random
import shlex
import sys

import pytest

from crewai_py import ConfigError
from crewai_py.journal import SQLiteJournal
from crewai_py.tools import ShellTool
from tests.builtin_tools.helpers import (
    PYTHON,
    crew_calling,
    is_running,
    posix_only,
    refusal,
    traces,
)
from tests.project import programs
from tests.support.server import eventually

# It starts a child, which on Linux also leaves the process group if asked to.
FAMILY = """
import os, subprocess, sys, time
apart = sys.platform == "linux" and "apart" in sys.argv
sleeper = [sys.executable, "-Sc", "import time; time.sleep(60)"]
child = subprocess.Popen(sleeper, start_new_session=apart)
print("started", flush=True)
open("draft", "w").write(f"{os.getpid()} {child.pid}")
os.rename("draft", "pids")
time.sleep(0 if "leave" in sys.argv else 60)
"""


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "family.py").write_text(FAMILY)
    (tmp_path / "args.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    return lambda **options: ShellTool([sys.executable], cwd=tmp_path, **options)


def python(code):
    return f'{PYTHON} -Suc "{code}"'


def family_is_gone(folder):
    parent, child = map(int, (folder / "pids").read_text().split())
    return eventually(lambda: not is_running(parent) and not is_running(child))


def test_output_errors_and_exit_status_are_shown(shell):
    code = "import sys; print('out'); print('err', sys.stdin.read(), file=sys.stderr); sys.exit(3)"
    assert shell()(python(code)) == "out\nerr \n[Exit status 3]"
    assert shell()(python("pass")) == "[Exit status 0]"


def test_it_asks_for_approval_unless_told_not_to(shell):
    assert shell().requires_approval is True
    result = crew_calling(shell(requires_approval=False), {"command": python("print(7)")}).kickoff()
    assert traces(result)[0].output == "7\n[Exit status 0]"


@posix_only
def test_quoted_arguments_arrive_unchanged(shell):
    rng = random.Random(6)
    words = [
        "".join(rng.choices("a é'\"\\;|&$(){}`#*~<>\n", k=rng.randrange(6))) for _ in range(300)
    ]
    told = shell()(f"{PYTHON} -S args.py {shlex.join(words)} * #1 \\;")
    assert json.loads(told.splitlines()[0]) == [*words, "*", "#1", ";"]


@pytest.mark.parametrize("rest", ["; x", "&& x", "| x", "> out", "$(x)", "`x`", "\nx", "$HOME"])
def test_shell_syntax_is_refused_and_explained(shell, rest):
    assert "There is no shell" in refusal(shell(), f"{PYTHON} args.py {rest}")


@pytest.mark.parametrize(
    "name", ["other", "", f"./{PYTHON}", f"sub/{PYTHON}", f"{PYTHON}.bat", "A=1"]
)
def test_only_a_listed_name_runs(shell, name):
    assert f"allowed programs are: {PYTHON}." in refusal(shell(), name)


def test_a_command_that_cannot_be_passed_on_is_refused(shell):
    assert "quotes" in refusal(shell(), f"{PYTHON} 'open")
    assert "Could not start" in refusal(shell(), f"{PYTHON} a\0b")


@pytest.mark.parametrize(
    ("allow", "cause"),
    [
        ([], "needs the programs"),
        ("run.BAT", "batch"),
        ("npm.cmd ", "batch"),
        ("git log", "no program"),
    ],
)
def test_a_bad_allowlist_is_named_at_once(allow, cause):
    with pytest.raises(ConfigError, match=cause):
        ShellTool(allow)


@posix_only
def test_a_file_in_the_working_directory_cannot_stand_in_for_a_program(tmp_path, monkeypatch):
    (tmp_path / "ls").write_text("#!/bin/sh\necho impostor")
    (tmp_path / "ls").chmod(0o700)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f".::{os.environ['PATH']}")
    assert ShellTool("ls")("ls") == "ls\n[Exit status 0]"


def test_a_program_sees_no_keys_but_those_given_to_it(shell, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "SECRET")
    told = shell(env={"MINE": "given"})(python("import os; print(dict(os.environ))"))
    assert ("SECRET" in told, "'MINE': 'given'" in told, "'PATH'" in told) == (False, True, True)


def test_long_output_keeps_its_start_and_its_end(shell):
    told = shell(max_bytes=10)(python("print('first' + 'x' * 1000000 + 'last.', end='')"))
    assert told == "first\n[1,000,000 bytes were cut here.]\nlast.\n[Exit status 0]"


@pytest.mark.slow
@posix_only
def test_a_timeout_ends_the_whole_family_and_shows_the_output_so_far(shell, tmp_path):
    told = refusal(shell(timeout=1), f"{PYTHON} -S family.py apart")
    assert told.startswith("started\n[Killed after 1 seconds.")
    assert family_is_gone(tmp_path)


@posix_only
def test_cancelling_ends_the_whole_family(shell, tmp_path):
    async def main():
        crew = crew_calling(shell(requires_approval=False), {"command": f"{PYTHON} -S family.py"})
        run = asyncio.create_task(crew.kickoff_async())
        assert await asyncio.to_thread(eventually, (tmp_path / "pids").exists)
        run.cancel()
        await asyncio.wait([run])

    asyncio.run(main())
    assert family_is_gone(tmp_path)


@posix_only
def test_a_child_left_in_the_background_is_ended_too(shell, tmp_path):
    assert shell()(f"{PYTHON} -S family.py leave") == "started\n[Exit status 0]"
    assert family_is_gone(tmp_path)


@pytest.mark.slow
def test_after_a_timeout_the_model_has_the_output_so_far_and_the_shell(shell, tmp_path):
    hangs = f'{PYTHON} -Sc "import time; print(42); time.sleep(60)"'  # It does not flush.
    calls = {"command": hangs}, {"command": python("print(81)")}
    tool = shell(timeout=1, requires_approval=False)
    first, second = traces(
        crew_calling(tool, *calls, journal=SQLiteJournal(tmp_path / "runs.db")).kickoff()
    )
    assert first.output == "42\n[Killed after 1 seconds. It may have done part of its work.]"
    assert (first.failed, second.output) == (True, "81\n[Exit status 0]")


@pytest.mark.slow
@posix_only
def test_a_crash_during_a_command_leaves_it_in_doubt(tmp_path):
    (tmp_path / "crash.py").write_text(
        "import os; print(file=open('ran', 'a')); os.kill(os.getppid(), 9)"
    )
    program = f"""
import sys
from crewai_py import RunPaused
from crewai_py.journal import SQLiteJournal
from crewai_py.tools import ShellTool
from tests.builtin_tools.helpers import crew_calling
shell = ShellTool([sys.executable], requires_approval=False)
crew = crew_calling(shell, dict(command="{PYTHON} -S crash.py"), journal=SQLiteJournal("runs.db"))
try:
    crew.kickoff(run_id="one")
except RunPaused as pause:
    print(pause.pending[0].kind)
"""
    assert programs.python("-c", program, cwd=tmp_path).returncode == -9
    assert programs.python("-c", program, cwd=tmp_path).stdout == "in_doubt\n"
    assert (tmp_path / "ran").read_text() == "\n"
