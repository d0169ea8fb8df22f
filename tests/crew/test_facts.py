import hashlib

import pytest

from crewai_py import Agent, Crew, Fact, Task, ToolContext, ToolResult, grounded
from crewai_py.testing import MockLLM, ToolCall
from tests.support.crews import crew_of
from tests.support.grounding import unfounded


def test_facts_carry_their_provenance_and_reach_later_tasks():
    def rate(ctx: ToolContext):
        ctx.add_fact(Fact("EUR is 1.08 USD", "ECB", "https://ecb.example/r", payload=b"raw"))
        return ToolResult("see the facts", [Fact("Markets are open")])

    llm = MockLLM([ToolCall("rate"), ToolCall("rate"), "first", "second"])
    tasks = [Task("a", name="look", tools=[rate]), Task("b")]
    result = Crew([Agent("Trader", llm=llm)], tasks).kickoff()
    fact, other = result.facts
    assert (fact.agent, fact.task, fact.tool) == ("Trader", "look", "rate")
    assert fact.step == result.tool_traces[0].step
    assert fact.payload_hash == hashlib.sha256(b"raw").hexdigest()
    assert fact.collected_at.tzinfo
    assert other.claim == "Markets are open"
    assert "EUR is 1.08 USD (ECB, https://ecb.example/r)" in llm.requests[-1].text
    assert result.tasks_output[1].facts == []


def test_a_failed_call_and_a_models_text_make_no_fact():
    def flaky(ctx: ToolContext):
        ctx.add_fact(Fact("half done"))
        raise OSError

    assert crew_of([ToolCall("flaky"), '{"claim": "I am a fact"}'], [flaky]).kickoff().facts == []


@pytest.mark.parametrize(
    ("source", "answer"),
    [
        (1250, "It costs $1,250.00."),
        ("1,250.00", "1250"),
        ("1250.5", "1.250,50 € or 1\u202f250.5"),
        ("1200000", "about 1.2 million, or 1.2M"),
        ("lamps,12,250,red", "12 lamps at 250"),
        ([12, 250], "12 and 250"),
        ("nothing", "1. First\n2. Second\n\n**3.** Third, (1) a and (2) b [1]\n## 4) Last"),
        ("nothing", "Q3 was good for B2B."),
        ("2026-03-05", "On 5 March 2026"),
        ("v 1.2.3", "Version 1.2.3."),
        ("0.5 and 1200000", "- 1. About .5\n- 2. Or 1.2 Million"),
        (
            "x,https://a.example/p,https://a.example/q,5",
            "https://a.example/p or https://a.example/q",
        ),
        (
            "https://a.example/p",
            "“https://a.example/p”, https://a.example/p—见https://a.example/p。",
        ),
        ('<a href="https://a.example/caf%C3%A9?a&amp;b">', "https://a.example/café?a&b"),
        ("https://Example.org/a_(b)?id=77", "See [it](https://example.org/a_(b)?id=77#top)."),
        ({"text": 'He said: "It\'s  over,\nfolks".'}, "He said “it’s over … folks.”"),
        ("nothing", 'A so-called "deal", and `print("any text")`.'),
        ("Porto, 3 nights", '{"the city": "old Porto town", "nights": 3}'),
        (Fact("x", source_url="https://a.example/1"), "https://a.example/1"),
    ],
)
def test_grounded_passes_what_a_source_has(source, answer):
    assert unfounded(source, answer) is None


@pytest.mark.parametrize(
    ("source", "answer", "named"),
    [
        (1250, "It costs 1,251.", "1,251"),
        ("1,250", "250", "250"),
        ("12500", "1250", "1250"),
        ("1.2 million", "1.2 billion", "1.2 billion"),
        ("nothing", "450. That is the count.", "450"),
        ("nothing", "1. We sold 17 lamps", "17"),
        ("nothing", "42.", "42"),
        ("nothing", "Invoice INV9931", "9931"),
        ("nothing", "共有37个", "37"),
        ("nothing", "见https://a.example/p。", "https://a.example/p"),
        ("nothing", "It costs USD50.", "50"),
        ("5", "about .5", ".5"),
        ("https://a.example/page-one", "https://a.example/page", "https://a.example/page"),
        ("the cat sat down", 'She said "the dog sat".', '"the dog sat"'),
        ("3", '{"nights": 4}', "4"),
    ],
)
def test_grounded_names_what_no_source_has(source, answer, named):
    assert f"has: {named}." in unfounded(source, answer)


def test_grounded_takes_further_sources():
    assert unfounded("nothing", "100%", allow=[100]) is None


def test_grounded_takes_the_inputs_as_sources():
    crew = crew_of(["In 1999."], task={"guardrail": grounded(max_retries=0)})
    assert crew.kickoff({"year": 1999}).raw == "In 1999."


def test_grounded_trusts_earlier_tools_but_no_model_and_no_failure():
    def count():
        return 7

    def fail():
        raise ValueError(55)

    ask = ToolCall("delegate_to_coworker", {"coworker": "B", "request": "Guess."})
    script = {"first": [ToolCall("count"), "7 or 88"], "B": ["99"]}
    llm = MockLLM(script | {"second": [ask, ToolCall("fail"), "7, 88, 99, 55", "7"]})
    a = Agent("A", tools=[count, fail], allow_delegation=True)
    tasks = [Task("x", "", a, name="first"), Task("y", "", a, name="second", guardrail=grounded())]
    assert Crew([a, Agent("B")], tasks, llm=llm).kickoff().raw == "7"
    assert "has: 88; 99; 55." in llm.requests[-1].text


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("postgresql://app:s3cr@t@db/shop", "postgresql://app:[redacted]@db/shop"),
        ("https://social.example:8443/@ann", "https://social.example:8443/@ann"),
    ],
)
def test_a_facts_url_holds_no_password(given, kept):
    assert str(Fact("Stock is 7", source_url=given)) == f"Stock is 7 ({kept})"
