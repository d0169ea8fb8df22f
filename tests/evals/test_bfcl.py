"""The benchmark's own scoring, with models that are always right or always wrong."""

import pytest

from crewai_py.testing import MockLLM, ToolCall
from tests.benchmarks import bfcl
from tests.support.shared import shared


def first_choice(accepted):
    if isinstance(accepted, dict):
        return {key: first_choice(each[0]) for key, each in accepted.items() if "" not in each}
    return list(map(first_choice, accepted)) if isinstance(accepted, list) else accepted


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "passes"),
    [(lambda calls: calls[::-1], 1), (lambda calls: [*calls[1:], ToolCall("other", {})], 0)],
)
def test_only_the_right_calls_pass(edit, passes):
    shared("data/bfcl")
    cases = bfcl.cases(3, tune=True)
    assert not {case.name for case in cases} & {case.name for case in bfcl.cases(10)}

    def reply(request):
        [case] = [each for each in cases if each.inputs["message"] in request.text]
        calls = edit([ToolCall(x["name"], first_choice(x["accepted"])) for x in case.expected])
        return "Done." if request.messages[-1].role == "tool" or not calls else calls

    comparison = bfcl.measure(MockLLM(reply, native_tools=True), cases)
    assert [report.pass_rate for report in comparison.values()] == [passes] * 2, comparison
