import abc
import re
from dataclasses import dataclass

import pytest

from crewai_py import Agent, ConfigError, Crew, GuardrailError, Task
from crewai_py.project import (
    CrewBase,
    after_kickoff,
    agent,
    before_kickoff,
    cache_handler,
    callback,
    crew,
    llm,
    output_json,
    output_pydantic,
    task,
    tool,
)
from crewai_py.testing import MockLLM, ToolCall
from tests.project.programs import python

AGENTS = """\
writer:
  role: Writer
  llm: scripted
clerk:
  role: >
    {product} clerk
  llm: scripted
  tools: [stock]
  step_callback: note
"""
TASKS = """\
write:
  description: Write it up.
  agent: writer
  context: [count]
  output_pydantic: Report
  callback: note
count:
  description: Count the {product}.
  agent: clerk
"""


@CrewBase
class Shop:
    agents_config = tasks_config = None
    Agent = Agent

    def __init__(self, *replies):
        self.replies, self.noted = replies, []

    @output_pydantic
    @dataclass
    class Report:
        units: int

    @output_json
    @dataclass
    class Brief:
        text: str

    @llm
    def scripted(self):
        return MockLLM(self.replies)

    @tool
    def stock(self):
        def stock() -> int:
            """Units in stock."""
            return 412

        return stock

    @callback
    def note(self):
        return self.noted.append

    @cache_handler
    def cache(self):
        return "the cache"

    @agent
    def idle(self):
        return Agent("Idle", llm=self.scripted())

    @agent
    def writer(self):
        return self.Agent(config=self.agents_config["writer"])

    @agent
    def clerk(self):
        return self.Agent(config=self.agents_config["clerk"])

    @task
    def count(self):
        return Task(config=self.tasks_config["count"])

    @task
    def write(self):
        return Task(config=self.tasks_config["write"])

    @crew
    def crew(self):
        return Crew(agents=self.agents, tasks=self.tasks)


@pytest.fixture
def shop(tmp_path, monkeypatch):
    def with_files(agents=AGENTS, tasks=TASKS):
        (tmp_path / "agents.yaml").write_text(agents)
        (tmp_path / "tasks.yaml").write_text(tasks)
        monkeypatch.setattr(Shop, "agents_config", str(tmp_path / "agents.yaml"))
        monkeypatch.setattr(Shop, "tasks_config", tmp_path / "tasks.yaml")
        return Shop

    return with_files


def test_config_fills_the_keywords_that_are_left_out_or_none():
    config = {"role": "A", "goal": "B", "backstory": "C", "verbose": True, "max_iter": None}
    made = Agent("Clerk", goal=None, verbose=False, config=config)
    assert (made.role, made.goal, made.backstory) == ("Clerk", "B", "C")
    assert (made.verbose, made.max_iter) == (False, 25)
    assert Task(config={"description": "Count.", "agent": made}).agent is made
    with pytest.raises(ConfigError, match=r"Agent\(config=\) takes a dict"):
        Agent(config="agents.yaml")
    with pytest.raises(ConfigError, match=r"Task\(description=\) takes some text"):
        Task(config={})


def test_a_project_runs_with_every_name_resolved(shop):
    project = shop()(ToolCall("stock", {}), "412 lamps.", {"units": 412})
    result = project.crew().kickoff({"product": "lamps"})
    assert result.value == project.Report(412)
    assert "lamps clerk" in project.scripted().requests[0].text
    assert "412 lamps." in project.scripted().requests[-1].text
    trace, counted, written = project.noted
    assert (trace.output, counted.name, written.name) == ("412", "count", "write")


def test_tasks_are_in_order_of_definition_and_their_agents_come_first(shop):
    made = shop()().crew()
    assert made.name == "Shop"
    assert [each.name for each in made.tasks] == ["count", "write"]
    assert [each.role for each in made.agents] == ["{product} clerk\n", "Writer", "Idle"]


def test_all_who_name_a_method_share_its_value_within_one_instance(shop):
    shop()
    one, other = Shop(), Shop()
    assert one.tasks_config["write"]["context"] == [one.count()]
    assert one.tasks_config.get("count")["agent"] is one.clerk() is not other.clerk()
    assert one.crew() is one.crew() is not other.crew()


def test_methods_are_memoised_by_their_arguments_and_may_be_async():
    @CrewBase
    class Project:
        @task
        async def ask(self, about):
            return Task(str(about), name=about.get("name"))

    project, about = Project(), {"a": [1]}
    first = project.ask(about)
    assert first is project.ask({"a": [1]})
    about["name"] = "mine"
    assert (first.name, project.ask(about).name) == ("ask", "mine")


def test_other_spellings_of_a_reference(shop):
    tasks = TASKS.replace("[count]", "count").replace("pydantic: Report", "json: Brief")
    agents = AGENTS.replace("scripted", "ollama/qwen3", 1)
    project = shop(agents, tasks + "  context:\n  tools:\n    - stock\n")()
    assert project.write().context == [project.count()]
    assert project.write().output_json is project.Brief
    assert (project.count().context, project.count().tools[0].name) == ([], "stock")
    assert project.agents_config["writer"]["llm"] == "ollama/qwen3"


def test_kickoff_methods_run_in_order_of_definition():
    model = MockLLM(["Done"])

    @CrewBase
    class Project:
        @before_kickoff
        def second_by_name(self, inputs):
            return {**inputs, "x": "a"}

        @before_kickoff
        def first_by_name(self, inputs):
            return {"x": inputs["x"] + "b"}

        @after_kickoff
        def sign(self, output):
            output.raw += "!"
            return output

        @crew
        def crew(self):
            return Crew([Agent("A", llm=model)], [Task("Say {x}.")], name="Mine")

    project = Project()
    assert project.crew().name == "Mine"
    assert project.crew().kickoff().raw == "Done!"
    assert "Say ab." in model.requests[0].text


def test_a_subclass_loads_after_its_own_init_and_collects_its_own_tasks(shop):
    class Late(shop(), abc.ABC):
        def __init__(self):
            super().__init__()
            self.role = "Late"

        @agent
        def clerk(self):
            return Agent(self.role, super().clerk().role)

        @task
        def only(self):
            return Task("Only this.", agent=self.clerk())

        @agent
        def twin(self):
            return Agent(self.role)

    for cls in (Late, type("Again", (CrewBase(Late),), {"only": Late.only})):
        project = cls()
        assert project.count().agent.goal == "{product} clerk\n"
        assert project.crew().tasks == [project.only()]
        assert project.crew().agents == [project.clerk()]


@CrewBase
class Desk:
    tasks_config = {"answer": {"description": "{text}", "guardrail": "is_short"}}  # noqa: RUF012

    def is_short(self, output):
        return len(output.raw) < 20

    @before_kickoff
    def redact(self, inputs):
        return {"text": re.sub(r"\d", "x", inputs["text"])}

    @task
    def answer(self):
        return Task(config=self.tasks_config["answer"])

    @task
    def sign(self):
        return Task("Sign.")

    @crew
    def crew(self):
        echo = Agent("Echo", llm=MockLLM(lambda request: request.messages[-1].content))
        return Crew([echo], self.tasks)


def test_a_guardrail_that_names_a_method_is_that_method():
    assert Desk().crew().kickoff({"text": "short"}).tasks_output[0].raw == "short"
    with pytest.raises(GuardrailError):
        Desk().crew().kickoff({"text": "long " * 9})


def test_a_subclass_keeps_the_kickoff_methods_of_its_base():
    class Branch(Desk):
        @task
        def only(self):
            return Task("{text}")

    assert Branch().crew().kickoff({"text": "card 4242"}).raw == "card xxxx"


def test_a_subclass_that_replaces_one_task_does_not_silently_lose_the_others():
    class Branch(Desk):
        @task
        def sign(self):
            return Task("Sign twice.")

    with pytest.raises(ConfigError, match="leaves out the inherited 'answer'"):
        Branch().crew()
    Branch.answer = None
    assert [each.name for each in Branch().crew().tasks] == ["sign"]


def test_a_lenient_constructor_gets_the_keys_that_ours_would_refuse(shop, monkeypatch):
    dropped = {}

    class Lenient(Agent):
        def __init__(self, *args, config=None, **keywords):
            config = dict(config or {})
            dropped.update({k: config.pop(k) for k in list(config) if not hasattr(Agent, k)})
            super().__init__(*args, config=config, **keywords)

    monkeypatch.setattr(Shop, "Agent", Lenient)
    shop(AGENTS + "  mood: calm\n  cache_handler: cache\n")().crew()
    assert dropped == {"mood": "calm", "cache_handler": "the cache"}


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("role: Writer", "rol: Writer", "Did you mean 'role'? Its config= is 'writer' in *agents."),
        ("role: Writer", "role: 7", "Agent(role=) takes some text, not 7.*agents.yaml"),
        ("role: Writer", "yes: Writer", "no keyword 'True'*agents.yaml"),
        ("context:", "contxt:", "Did you mean 'context'?*'write' in *tasks.yaml"),
        ("agent: clerk", "agent: clerc", "tasks.yaml has 'clerc' in 'agent'*Did you mean 'clerk'?"),
        ("[count]", "[cuont]", "tasks.yaml has 'cuont' in 'context'*Did you mean 'count'?"),
        ("[stock]", "[stok]", "agents.yaml has 'stok' in 'tools'*Did you mean 'stock'?"),
        ("[stock]", "[note]", "Write @tool above it."),
        (": Report", ": Reprot", "Did you mean 'Report'?"),
        ("clerk:\n", "clerks:\n", "agents.yaml has no entry 'clerk'. Did you mean 'clerks'?"),
        ("agent: clerk", "context: [write]", "tasks.yaml: *circle, write -> count -> write."),
        ("  role: Writer\n  llm", "role: Writer\nllm", "agents.yaml: 'writer' has no keys below"),
        (TASKS, "- count", "tasks.yaml must map names to tasks"),
        (TASKS, "", "tasks.yaml has no entry 'count'"),
        ("  agent: clerk", "\tagent: clerk", "tasks.yaml, line 9"),
    ],
)
def test_a_mistake_names_the_file_and_the_fix(right, wrong, message, shop):
    shop(AGENTS.replace(right, wrong), TASKS.replace(right, wrong))
    with pytest.raises(ConfigError, match=re.escape(message).replace(r"\*", ".*")):
        Shop().crew()


def test_a_missing_file_warns_and_is_an_error_once_it_is_needed(shop, tmp_path, caplog):
    shop()
    (tmp_path / "tasks.yaml").rename(tmp_path / "task.yml")
    project = Shop()
    assert project.tasks_config == {}
    assert "There is no file" in caplog.text
    with pytest.raises(ConfigError, match=r"no file .*tasks\.yaml\. Did you mean .*task\.yml"):
        project.crew()
    with pytest.raises(KeyError):
        project.tasks_config["count"]


def test_misplaced_decorators():
    class Bare:
        agents_config = 7

        @agent
        def forgetful(self):
            Agent("Clerk")

        @crew
        def crew(self):
            return Crew()

    for mistake, message in [
        (Bare().crew, "Write @CrewBase above the class Bare"),
        (Bare().forgetful, r"forgetful is marked @agent, so it must return Agent\(...\)"),
        (lambda: CrewBase(Bare)(), "Bare.agents_config takes a path"),
        (lambda: CrewBase(print), "takes a class"),
        (lambda: tool("Search"), "@tool of crewai_py.project takes a method"),
    ]:
        with pytest.raises(ConfigError, match=message):
            mistake()


def test_the_default_paths_are_beside_the_class_and_not_in_the_working_folder(tmp_path):
    for folder, role in [(tmp_path / "app", "Beside"), (tmp_path, "Elsewhere")]:
        (folder / "config").mkdir(parents=True, exist_ok=True)
        (folder / "config" / "agents.yaml").write_text(f"a:\n  role: {role}")
    (tmp_path / "app" / "main.py").write_text(
        "from crewai_py.project import CrewBase\n"
        "@CrewBase\nclass App: pass\n"
        "print(App().agents_config, App().tasks_config)"
    )
    done = python("app/main.py", cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("{'a': {'role': 'Beside'}} {}\n", "")


def test_a_config_that_is_none_reads_no_file(tmp_path):
    @CrewBase
    class Plain:
        tasks_config = None

    (tmp_path / "config").mkdir(exist_ok=True)
    (tmp_path / "config/tasks.yaml").write_text("other:\n  agent: of_another_class\n")
    Plain.base_directory = tmp_path
    assert Plain().tasks_config == {}
