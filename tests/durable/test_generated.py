"""No resume repeats an effect, in programs and histories that are generated from seeds."""

import dataclasses

import pytest

from tests.durable.generated import attempts, workers
from tests.durable.generated.checks import Trial

QUICK_SEEDS = range(300, 320)
"""None of these waits for a divergence among concurrent kickoffs."""


@pytest.mark.parametrize("seed", QUICK_SEEDS)
def test_a_generated_run_keeps_the_journals_promises(seed):
    trial = Trial(seed, attempts.run).conduct()
    assert not trial.faults, str(trial)


@pytest.mark.slow
def test_hundreds_of_generated_runs_keep_the_journals_promises():
    failed = [str(trial) for trial in workers.trials(range(300)) if trial.faults]
    assert not failed, "\n".join(failed)


def faults_with(run):
    return (kind for seed in QUICK_SEEDS for kind in Trial(seed, run).conduct().faults)


def test_the_checks_notice_a_journal_that_forgets():
    def run(program, attempt, database=None, effects=(), **options):
        forgotten = database and database.with_name(f"{database.name}-{len(effects)}")
        return attempts.run(program, attempt, forgotten, effects, on_the_spot=True)

    assert "repeated effect" in faults_with(run)


def test_the_checks_notice_answers_that_go_to_other_kickoffs():
    def run(*arguments, **options):
        outcome = attempts.run(*arguments, **options)
        pairs = zip(outcome.answers, reversed(outcome.answers), strict=True)
        return dataclasses.replace(outcome, answers=[(*own[:2], other[2]) for own, other in pairs])

    assert "another's result" in faults_with(run)
