"""All but the last test use a fake client, which notes its arguments and runs no code."""

import asyncio
import os
from pathlib import Path

import pytest

from crewai_py.tools import DockerTool
from tests.builtin_tools.helpers import posix_only, refusal
from tests.support.server import eventually

FAKE = """#!/bin/sh
[ "$1" = run ] && code=$(cat)
echo "$@" >> "$0.log"
case "$code" in
  hang) exec sleep 60;;
  exit*) echo went wrong >&2; exit "${code#exit }";;
  say*) echo "${code#say ??? }" >&2; exit "$(echo "$code" | cut -c5-7)";;
  *) printf 'got %s' "$code";;
esac
"""
pytestmark = posix_only


@pytest.fixture
def client(tmp_path):
    (tmp_path / "docker").write_text(FAKE)
    (tmp_path / "docker").chmod(0o700)
    (tmp_path / "docker.log").touch()
    return str(tmp_path / "docker")


def calls(client):
    return [line.split() for line in Path(f"{client}.log").read_text().splitlines()]


def was_removed(client):
    assert eventually(lambda: len(calls(client)) == 2)
    run, removal = calls(client)
    return removal == ["rm", "--force", run[run.index("--name") + 1]]


def test_the_code_goes_on_stdin_to_a_restricted_container(client):
    code = "print('é; $(x)')\n\"second\""
    assert DockerTool(client=client)(code) == f"got {code}\n[Exit status 0]"
    [run] = calls(client)
    assert " ".join(word for word in run if not word.startswith("--env=")) == (
        f"run --rm --interactive --name {run[4]} --network none --cap-drop ALL "
        "--security-opt no-new-privileges:true --read-only --tmpfs /tmp:rw,noexec,nosuid,size=64m "
        "--workdir /tmp --user 1000:1000 --pids-limit 100 --log-driver none "
        "--memory 512m --memory-swap 512m --cpus 0.5 python:3.11-slim python -u -"
    )


def test_the_user_chooses_the_image_and_each_call_has_its_own_container(client):
    tool = DockerTool("node:22", command=["node", "-"], memory_mb=64, cpus=2, client=client)
    tool("1"), tool("2")
    first, second = calls(client)
    assert " ".join(first).endswith("--memory 64m --memory-swap 64m --cpus 2 node:22 node -")
    assert first[4] != second[4]


def test_the_codes_failure_is_a_result_and_the_engines_an_error(client):
    assert DockerTool(client=client)("exit 3") == "went wrong\n[Exit status 3]"
    assert "Is it running?\nwent wrong" in refusal(DockerTool(client=client), "exit 125")


@pytest.mark.parametrize(
    "said",
    [
        "001 failed to connect to the docker API at unix:///a.sock; check if the path is correct",
        "001 permission denied while trying to connect to the docker API at unix:///a.sock",
        "001 Failed to initialize: unable to resolve docker endpoint",
        "127 docker: Error response from daemon: failed to create task for container",
    ],
)
def test_a_failure_of_the_client_does_not_pass_for_the_codes(client, said):
    assert "could not start" in refusal(DockerTool(client=client), f"say {said}")
    assert DockerTool(client=client)(f"say 000 {said[4:]}").endswith("[Exit status 0]")


def test_the_proxies_of_the_clients_settings_are_blanked(client):
    DockerTool(client=client)("1")
    [run] = calls(client)
    names = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY", "NO_PROXY"]
    blanked = {f"--env={name}=" for name in [*names, *map(str.lower, names)]}
    assert blanked <= set(run[: run.index("python:3.11-slim")])


@pytest.mark.slow
def test_a_timeout_removes_the_container(client):
    assert "Killed after 0.5 seconds" in refusal(DockerTool(client=client, timeout=0.5), "hang")
    assert was_removed(client)


def test_cancelling_removes_the_container(client):
    async def main():
        call = asyncio.create_task(DockerTool(client=client).run_async("hang"))
        assert await asyncio.to_thread(eventually, lambda: calls(client))
        call.cancel()  # And the loop closes at once.

    asyncio.run(main())
    assert was_removed(client)


def test_with_no_docker_the_code_does_not_run_at_all(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "Install Docker" in refusal(DockerTool(), f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not list(tmp_path.iterdir())


@pytest.mark.docker
@pytest.mark.skipif(
    os.environ.get("CREWAI_PY_TEST_DOCKER") != "1",
    reason="set CREWAI_PY_TEST_DOCKER=1 to use Docker",
)
def test_a_real_engine_applies_the_restrictions():
    code = (
        "import os, socket, sys\n"
        "print(os.getuid(), bool(os.statvfs('/').f_flag & os.ST_RDONLY), os.access('.', os.W_OK),\n"
        "      'eth0' in dict(socket.if_nameindex()).values())\n"
        "sys.exit(3)"
    )
    assert DockerTool()(code).endswith("1000 True True False\n[Exit status 3]")
