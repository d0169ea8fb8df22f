import tomllib

import pytest

from crewai_py import ConfigError
from crewai_py.project import create_project
from tests.project.programs import python
from tests.support.model_server import model_server


@pytest.mark.slow
def test_the_starters_own_test_passes(tmp_path):
    root = create_project(tmp_path / "new" / "Tide-Pools")
    done = python("-m", "pytest", "-q", cwd=root, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 passed" in done.stdout
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    assert project["scripts"] == {"tide_pools": "tide_pools.main:main"}


@pytest.mark.slow
def test_the_starters_main_runs_on_the_model_that_the_environment_names(tmp_path):
    root = create_project(tmp_path, name="crew")
    with model_server(["Facts.", "# Bees"]) as server:
        env = {"MODEL": "openai/fake", "BASE_URL": f"{server.url}/v1"}
        done = python("-m", "crew.main", "honey", "bees", cwd=root, **env)
    assert (done.stdout, done.stderr) == ("# Bees\n", "")
    assert "honey bees" in str(server.bodies[0])
    assert (root / "report.md").read_text() == "# Bees"


@pytest.mark.parametrize("name", ["README.md", "tests/test_crew.py", "app"])
def test_nothing_is_written_when_a_file_is_in_the_way(name, tmp_path):
    mine = tmp_path / name
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("Mine.")
    with pytest.raises(ConfigError, match=mine.name):
        create_project(tmp_path, name="app")
    assert [each for each in tmp_path.rglob("*") if each.is_file()] == [mine]
    assert mine.read_text() == "Mine."


@pytest.mark.parametrize("name", ["", "2024", "class", "json", "tests", "a/b", "café", 'a"b'])
def test_a_name_that_could_not_be_imported_is_refused(name, tmp_path):
    with pytest.raises(ConfigError, match="cannot name a package"):
        create_project(tmp_path, name=name)
    assert list(tmp_path.iterdir()) == []
