import json
import os

import pytest

from tests.project.programs import python


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork and SIGKILL")
@pytest.mark.parametrize("kind", ["crew", "flow"])
def test_a_kill_at_any_write_or_in_any_tool_repeats_nothing_and_changes_no_result(kind, tmp_path):
    done = python("-m", "tests.durable.crashes", kind, cwd=tmp_path, timeout=900)
    assert done.returncode == 0, done.stderr
    unbroken, *lives = map(json.loads, done.stdout.splitlines())
    killed = [life for life in lives if life["killed"]]
    assert len(killed) > 50
    assert {life["point"][0] for life in killed} >= {"before refund", "after refund", "after email"}
    assert len(unbroken["result"]) == 1

    for life in killed:
        assert life["result"] == unbroken["result"], life
        for recorded in life["recorded"][0][0]:
            assert (life["paid"] + life["step"]).count(recorded) == 1, life
        once = sorted(effect for effect in life["effect"] if effect[0] != "look_up")
        assert once == [["email", "A"], ["email", "B"], ["refund", "A"]], life
        assert life["asked"].count(["approval", "refund"]) == 1, life
        assert ["in_doubt", "look_up"] not in life["asked"], life
        if (name := life["point"][0].split()[1]) in ("refund", "email"):
            assert ["in_doubt", name] in life["asked"], life
