import html
import re

import pytest

from crewai_py import Agent, Crew, Flow, Limits, ModelError, Task
from crewai_py.evals import Case, Comparison, compare, evaluate
from crewai_py.flow import listen, start
from crewai_py.testing import MockLLM
from tests.evals.helpers import CASES, atlas, geographer


def rows(shown):
    return [re.split(r"\s{2,}", line.strip()) for line in str(shown).splitlines()]


def test_a_report_prints_its_figures_and_why_cases_failed():
    llm = atlas(Peru="Cusco")
    limits = Limits(prices={llm.model: (1_000_000, 1_000_000)})
    report = evaluate(geographer(llm), CASES, limits=limits)
    tokens = report.token_usage.total_tokens
    assert rows(report)[:4] == [
        ["Passed", "3 of 4, 75% (30-95%)"],
        ["equals", "75% (30-95%)"],
        ["Tokens", str(tokens)],
        ["Cost", f"{tokens}.0000"],
    ]
    assert repr(report).endswith("Peru: equals: Expected 'Lima', got 'Cusco'.")


def test_a_tiny_cost_is_not_shown_as_nothing():
    llm = atlas()
    report = evaluate(geographer(llm), CASES, limits=Limits(prices={llm.model: (0.01, 0.01)}))
    assert ["Cost", "< 0.0001"] in rows(report)
    assert "<td>&lt; 0.0001" in report.html
    assert "cost <b>&lt; 0.0001</b>" in report.html


def test_variants_stand_side_by_side_with_the_cases_that_changed(journal):
    variants = {
        "old": geographer(atlas(Peru="Cusco", Chad="Sarh")),
        "new": geographer(atlas(Spain="Toledo")),
    }
    for _ in range(2):
        comparison = compare(variants, CASES, journal=journal, run_id="x")
        assert [each.pass_rate for each in comparison.values()] == [0.5, 0.75]
    assert [(each.case.label, each.pass_rates["new"]) for each in comparison.changed] == [
        ("Spain", 0),
        ("Peru", 1),
        ("Chad", 1),
    ]
    assert rows(comparison)[:2] == [
        ["old", "new"],
        ["Passed", "2 of 4, 50% (15-85%)", "3 of 4, 75% (30-95%)"],
    ]
    assert "new against old: 2 better and 1 worse, which could be chance (p = 1)" in str(comparison)
    assert "Spain: old 1 of 1, new 0 of 1" in str(comparison)


def test_reports_made_apart_are_compared_by_their_cases_in_any_order():
    cases = [Case(str(number), "yes") for number in range(12)]

    def agreeing(is_right):
        llm = MockLLM(lambda r: "yes" if is_right(int(r.messages[-1].content)) else "no")
        return Agent("Clerk", llm=llm)

    old, new = evaluate(agreeing(lambda n: n < 2), cases), evaluate(agreeing(bool), cases[::-1])
    comparison = Comparison({"old": old, "new": new})
    assert comparison.p_value("new") == pytest.approx(2 * 12 / 2**11)
    assert "10 better and 1 worse, which is unlikely to be chance" in str(comparison)


def test_a_case_is_the_same_with_its_keys_in_another_order_and_twins_stay_apart():
    old = evaluate(geographer(atlas()), [Case({"land": "Peru", "n": 1}, "Lima") for _ in "ab"])
    new = evaluate(
        geographer(atlas(Peru="?")), [Case({"n": 1, "land": "Peru"}, "Lima") for _ in "ab"]
    )
    assert len(Comparison({"old": old, "new": new}).changed) == 2


def test_a_budget_that_runs_out_makes_no_case_look_changed():
    variants = {"old": geographer(atlas()), "new": geographer(atlas())}
    comparison = compare(variants, CASES, limits=Limits(model_calls=5), concurrency=1)
    assert [each.pass_rate for each in comparison.values()] == [0.75, 0.5]
    assert comparison.changed == []
    assert "new: Unfinished, and counted as not passed: 2." in str(comparison)


def test_the_page_holds_every_run_and_each_link_stays_in_its_own(tmp_path):
    comparison = compare({"a": geographer(atlas()), "b": geographer(atlas(Peru="Cusco"))}, CASES)
    page = comparison.save(tmp_path / "out" / "page.html").read_text(encoding="utf-8")
    runs = page.split('<details class="run">')[1:]
    assert len(runs) == 8
    assert ["Cusco" in each for each in runs[:2]] == [False, True]
    for run in runs:
        assert "Name the capital of" in run
        assert set() < set(re.findall(' href="#(.*?)"', run)) <= set(re.findall(' id="(.*?)"', run))
    ids = re.findall(' id="(.*?)"', page)
    assert len(ids) == len(set(ids))


def test_text_stays_text_in_the_page_the_notebook_and_the_terminal():
    evil = '<img src=x id="a" href="#b">\x1b[2J\ud83d'
    agent = Agent("Clerk", llm=MockLLM(lambda request: f"{evil} no"))
    checks = {evil: lambda output: (False, evil)}
    variants = {evil: agent, "other": agent}
    cases = [Case(evil, evil, name=evil)]
    for shown in (evaluate(agent, cases, checks=checks), compare(variants, cases, checks=checks)):
        in_frame = html.unescape(re.search('srcdoc="(.*)"', shown._repr_html_(), re.DOTALL)[1])
        for page in (shown.html, in_frame):
            assert b"<img" not in page.encode()
            assert "&lt;img src=x id=&quot;a&quot; href=&quot;#b&quot;&gt;" in page
        assert b"\x1b" not in str(shown).encode()


@pytest.mark.slow
def test_a_long_list_is_cut_in_a_terminal_and_one_failure_is_never_rounded_away():
    agent = Agent("Clerk", llm=MockLLM(lambda request: "yes"))
    assert str(evaluate(agent, [Case(str(n), "no") for n in range(25)])).endswith("and 5 more")
    cases = [Case(str(number), "yes" if number else "no") for number in range(250)]
    assert "249 of 250, 99%" in str(evaluate(agent, cases))


REFUSED = "No way into postgres://app:hunter2secret@db/shop"


class Lookup(Flow):
    @start()
    def guess(self):
        return "Paris"

    @listen(guess)
    def confirm(self):
        raise ValueError(REFUSED)


def drafting(**options):
    llm = MockLLM({"draft": ["Paris"] * 3, "edit": [ModelError(REFUSED)] * 3})
    tasks = [Task("Draft.", name="draft"), Task("Edit.", name="edit")]
    return Crew([Agent("Writer", llm=llm)], tasks, **options)


def test_what_is_saved_or_shown_of_an_error_has_no_password():
    reports = [evaluate(target, CASES[:1]) for target in (Lookup, drafting())]
    flow, crew = reports[0].results[0].output, drafting(fail_fast=False).kickoff()
    pages = [each._repr_html_() for each in (*reports, flow, crew, crew.tasks_output[1])]
    pages += [each.html for each in reports]
    for text in (*pages, *map(str, reports), str(drafting().test(1, checks=bool))):
        assert "No way into" in text
        assert "hunter2secret" not in text


def test_a_report_counts_the_runs_that_went_on_from_a_failure():
    note = "after a task or step failed: 1."
    for target in (Lookup(fail_fast=False), drafting(fail_fast=False)):
        assert note in str(evaluate(target, CASES[:1]))
    for target in (Lookup(), drafting(), geographer(atlas())):
        assert note not in str(evaluate(target, CASES[:1]))
