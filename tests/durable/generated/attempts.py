"""Kicks a program off once, and has a person decide what it asks."""

import contextlib
import threading
import traceback

from crewai_py import JournalError, RunDiverged, RunPaused
from crewai_py.journal import Decision, SQLiteJournal

from .building import Builder, text_of
from .edits import edited
from .histories import Effect, Outcome
from .model import DRAFT, FEEDBACK, asked_for, turns_in
from .programs import locate
from .receipts import receipt

SECONDS_TO_HANG = 60


class World:
    """What is outside a worker. Once the worker has died, nothing that it does arrives here.

    That is all that a kill leaves behind, at a fraction of the cost of a process.
    """

    def __init__(self, attempt, database, reviewer):
        self.attempt, self.outcome, self.is_dead = attempt, Outcome(), False
        self.journal = FatalJournal(database, self) if database else None
        self.reviewer, self.lock = reviewer, threading.RLock()

    def passes(self, point):
        count = self.outcome.points[point] = self.outcome.points.get(point, 0) + 1
        self.is_dead |= (point, count) == self.attempt.stop

    def act(self, id, case, context, kind):
        place = _place(context.run_id, context._step.key)
        effect = Effect(id, case, context.owner, kind, context.idempotency_key, place)
        with self.lock:
            self.passes("before an effect")
            if not self.is_dead:
                self.outcome.effects.append(effect)
            self.passes("after an effect")

    def note_answer(self, owner, case, text):
        if not self.is_dead:
            self.outcome.answers.append((owner, case, text))

    def is_down(self, request):
        job, turns = self.attempt.outage or (None, 0)
        is_down = job is not None and asked_for(request)[0] == job and turns_in(request) >= turns
        self.outcome.had_outage |= is_down
        return is_down


def _place(run_id, step):
    """A tool's step and the request about it have the same parent."""
    return run_id + step.rpartition("/")[0]


class FatalJournal(SQLiteJournal):
    def __init__(self, database, world):
        super().__init__(database)
        self._world = world

    def _submit(self, job):
        if job.mode == "read":
            return super()._submit(job)
        with self._world.lock:
            self._world.passes("before a write")
            if self._world.is_dead:
                job.work = _refuse
            self._world.passes("after a write")
            return super()._submit(job)


def _refuse(store):
    raise JournalError("The worker has died.")


class Person:
    """Always gives the same answer, and looks whether a call in doubt did its work."""

    def __init__(self, program, effects=(), insists=False):
        self.program, self.effects, self.insists = program, effects, insists
        self.insisted = []

    def decide(self, request):
        if request.kind == "question":
            return Decision(result=request.text)
        if request.kind == "review":
            return Decision(feedback=FEEDBACK) if request.text.startswith(DRAFT) else Decision(True)
        if request.kind == "approval":
            call, _ = locate(self.program, request.arguments["item"])
            return Decision(not (call and call.denied))
        return self.settle(request)

    def settle(self, request):
        place = _place(request.run_id, request.step)
        done = next((each for each in self.effects if each.place == place), None)
        if done and not self.insists:
            return Decision(result=receipt(*done.identity))
        self.insisted += [done] if done else []
        return Decision(True)


def run(program, attempt, database=None, effects=(), on_the_spot=False):
    """The `Outcome` of one kickoff. `effects` are those of earlier attempts."""
    world = World(attempt, database, Person(program).decide if on_the_spot else None)
    worker = threading.Thread(target=_work, args=(program, world, effects), daemon=True)
    worker.start()
    worker.join(SECONDS_TO_HANG)
    world.is_dead = True
    world.outcome.ending = world.outcome.ending or "hung"
    return world.outcome


def _work(program, world, effects):
    attempt, outcome = world.attempt, world.outcome
    options = {"owner": program.owner, "reviewer": world.reviewer}
    options |= {"journal": world.journal, "run_id": "run"} if world.journal else {}
    try:
        with world.journal or contextlib.nullcontext():
            errors = _kick_off(edited(program, attempt.version.edits), world, options)
        pending = [each for e in errors if isinstance(e, RunPaused) for each in e.pending]
        if pending and not world.is_dead:
            person = Person(program, [*effects, *outcome.effects], attempt.insists)
            with SQLiteJournal(world.journal.path) as journal:
                for request in pending[: {"all": None, "one": 1, "none": 0}[attempt.decides]]:
                    journal.decide(request.run_id, request, person.decide(request))
            outcome.insisted = person.insisted
    except Exception as error:
        errors = [error]
    outcome.ending, outcome.detail = ("stopped", "") if world.is_dead else _ending(errors)


def _kick_off(program, world, options):
    """Notes the results, and gives the errors of a batch's rows or the run's pause."""
    builder = Builder(program, world.attempt.version.stamp, world)
    more = {"locale": "en"} if program.extra_input else {}
    results = {}
    try:
        if program.rows:
            inputs = [{"case": case, **more} for case in program.rows]
            rows = builder.runner(program.target).kickoff_for_each(inputs, **options)
            results = {row.inputs["case"]: text_of(row.output) for row in rows if not row.error}
            return [row.error for row in rows if row.error]
        output = builder.kickoff(program.target, {"case": "top", **more}, **options)
        results = {"top": text_of(output)}
    except RunPaused as pause:
        return [pause]
    finally:
        world.outcome.results = {} if world.is_dead else results
    return []


def _ending(errors):
    """Of a batch's rows, one that can go on counts before one that has diverged."""
    for error in errors:
        if not isinstance(error, RunPaused | RunDiverged):
            frame = "".join(traceback.format_tb(error.__traceback__, limit=-1)).split("\n")[0]
            return "failed", f"{type(error).__name__}: {error} {frame.strip()}"
    for error in errors:
        if isinstance(error, RunPaused):
            return "paused", ", ".join(f"{each.kind} at {each.step}" for each in error.pending)
    return ("diverged", str(errors[0]).partition("\n")[0]) if errors else ("finished", "")
