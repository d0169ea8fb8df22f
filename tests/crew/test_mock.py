from crewai_py import Agent, AgenticLoop, Crew, Task
from crewai_py.testing import MockLLM


def test_an_evaluation_does_not_use_up_the_replies_of_a_task_and_its_agent():
    scores = [{"score": 10, "feedback": "Vague."}, {"score": 90, "feedback": "Good."}]
    llm = MockLLM({("count", "Clerk"): ["Some.", "Twelve."], "evaluate": scores})
    task = Task("Count the lamps.", name="count", loop=AgenticLoop())
    assert Crew([Agent("Clerk", llm=llm)], [task]).kickoff().raw == "Twelve."
    llm.assert_finished()
