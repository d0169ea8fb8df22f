import pytest

from tests.project.programs import python
from tests.support.shared import ROOT

EVERYDAY = ["ask_documents", "everyday_tools", "refund"]
EXAMPLES = {path.stem for path in (ROOT / "examples").glob("[!_]*.py")}
OTHERS = sorted(EXAMPLES - {"report", *EVERYDAY})


@pytest.mark.parametrize(
    "name", EVERYDAY + [pytest.param(name, marks=pytest.mark.slow) for name in OTHERS]
)
def test_every_example_runs_with_no_model_and_leaves_nothing_behind(name, tmp_path):
    done = python("-m", f"examples.{name}", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip()
    assert list(tmp_path.iterdir()) == []
