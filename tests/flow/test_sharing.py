"""A flow gives what plain Python gives: with no journal, with one, and resumed after any step."""

import contextlib
import math
import os
import random
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field, is_dataclass, replace
from typing import NamedTuple

import pytest

from crewai_py import ConfigError, Flow
from crewai_py.flow import and_, listen, or_, start

SEEDS = int(os.environ.get("CREWAI_PY_SEEDS", "10"))


@dataclass
class Box:
    held: object = None
    other: object = None


@dataclass(frozen=True, slots=True)
class Sealed:
    held: object


@dataclass(eq=False)
class Job:
    number: int
    held: object = None


@dataclass(frozen=True)
class Tag:
    number: int
    held: object = field(compare=False, default=None)


class Pair(NamedTuple):
    left: object
    right: object


@dataclass(repr=False)
class Result:
    """A run that fails gives its last result as text, which is long for a random graph."""

    not_json: float
    held: object


def order(member):
    """Of a set's members, since that of the set differs from one process to the next."""
    member = member[0] if isinstance(member, tuple) else member
    return getattr(member, "number", member)


def inside(value):
    if is_dataclass(value):
        return [getattr(value, name) for name in value.__dataclass_fields__]
    if isinstance(value, dict):
        return [each for pair in value.items() for each in pair]
    if isinstance(value, set | frozenset):
        return sorted(value, key=order)
    return list(value) if isinstance(value, list | tuple | deque) else None


def reachable(*roots):
    found, seen = [], set()
    waiting = list(roots)
    for value in waiting:
        is_new = isinstance(value, tuple | frozenset) or id(value) not in seen
        if is_new and inside(value) is not None:
            seen.add(id(value))
            found.append(value)
            waiting += inside(value)
    return found


def picture(value, seen=None):
    """Unlike ==, it shows types, the order of keys, and which places hold one object."""
    seen = {} if seen is None else seen
    if inside(value) is None:
        return repr(value)
    if not isinstance(value, tuple | frozenset):
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)
    return type(value).__name__, [picture(each, seen) for each in inside(value)]


class Editor:
    """Makes the same random edits to any state that has the same picture."""

    def __init__(self, seed, *roots):
        self.dice, self.roots = random.Random(seed), roots
        self.old = reachable(*roots)

    def value(self, depth=2):
        dice = self.dice
        if self.old and dice.random() < 0.4:
            return dice.choice(self.old)
        if not depth:
            return dice.choice([0, 1, True, 1.0, -0.0, 0.0, None, "x", "x" * 300, "x" * 301])
        items = [self.value(depth - 1) for _ in range(dice.randrange(4))]
        keyed = {self.key(): item for item in items}
        first = self.value(depth - 1)
        made = dice.choice(
            [
                *(items, items, tuple(items), deque(items), deque(items, 3), Pair(first, items)),
                *(keyed, keyed, OrderedDict(keyed), defaultdict(list, keyed), Counter(a=1)),
                *(set(keyed), frozenset(keyed), Box(first), Sealed(first), self.key(), first),
            ]
        )
        self.old += reachable(made)[:1]
        return made

    def key(self):
        dice, number = self.dice, self.dice.randrange(10**9)
        known = [each for each in self.old if isinstance(each, Job | Tag)]
        made = [number, Job(number, []), Tag(number, []), (Job(number), 1)]
        return dice.choice(made + dice.sample(known, min(3, len(known))))

    def member(self, holder):
        """No two that `order` cannot tell apart."""
        key = self.key()
        return key if order(key) not in map(order, holder) else self.dice.randrange(10**9)

    def version(self, old):
        if type(old) is list:
            return [*old[self.dice.randrange(2) :], self.value(1)]
        return {**old, self.key(): self.value(1)} if type(old) is dict else self.value()

    def edit(self):
        dice, target = self.dice, self.dice.choice(self.old)
        if isinstance(target, Box | Job):
            target.held = dice.choice([self.value, lambda: self.version(target.held)])()
        elif isinstance(target, set):
            if target and dice.random() < 0.5:
                target.remove(dice.choice(inside(target)))
            else:
                target.add(self.member(target))
        elif isinstance(target, dict):
            key = dice.choice([*target, self.key()])
            old = target.pop(key, None) if dice.random() < 0.4 else target.get(key)
            if dice.random() < 0.8:
                target[key] = dice.choice([old, self.version(old), self.value()])
        elif isinstance(target, list | deque):
            self.edit_sequence(target)

    def edit_sequence(self, target):
        index, action = self.dice.randrange(len(target) or 1), self.dice.randrange(6)
        if not target or action < 2:
            target.append(self.value())
        elif action == 2:
            target.reverse()
        elif action == 3:
            target[index] = self.value()
        else:
            del target[index * (action - 4)]

    def run(self, edits=5):
        for _ in range(edits):
            self.edit()
        return self.value()


def first_state(seed):
    editor = Editor(seed)
    return Box([editor.value() for _ in range(4)], {1: editor.value(), 2: editor.value()})


def work(seed, name, holder, argument):
    editor = Editor(f"{seed}{name}", holder.state, argument and argument.held)
    if editor.dice.random() < 0.15:
        holder.state = replace(holder.state, other=editor.value())
    return Result(math.nan, editor.run())


class Crash(Exception):
    pass


def chain(seed, crashes=(), **options):
    """`d` gets the result of `a`, which `b` and `c` may have edited since."""
    left = set(crashes)

    def step(name):
        def method(self, argument=None):
            result = work(seed, name, self, argument)
            if name in left:
                left.remove(name)
                raise Crash
            return result

        return method

    steps = {
        "a": start()(step("a")),
        "b": listen("a")(step("b")),
        "c": listen("b")(step("c")),
        "d": listen(or_(and_("a", "c"), and_("b", "c", "a")))(step("d")),
        "e": listen("d")(step("e")),
    }
    return lambda: flow_class(steps)(first_state(seed), **options)


def flow_class(steps):
    """Its own result is nothing, since making a text of a random graph takes long."""
    return type("Random", (Flow,), steps | {"end": listen(and_(*steps))(lambda self: None)})


def outcome(make, **options):
    while True:
        with contextlib.suppress(Crash):
            (flow := make()).kickoff(**options)
            return picture([flow.state, [step.result for step in flow.output.steps[:-1]]])


@pytest.mark.slow
def test_property_steps_in_turn_give_what_plain_python_gives(journal):
    refused = 0
    for seed in range(SEEDS):
        plain, results = type("Plain", (), {"state": first_state(seed)}), {}
        for name, trigger in zip("abcde", " abad", strict=True):
            results[name] = work(seed, name, plain, results.get(trigger))
        expected = picture([plain.state, list(results.values())])
        assert outcome(chain(seed)) == expected, seed
        assert outcome(chain(seed, fail_fast=False)) == expected, seed
        try:
            assert outcome(chain(seed, journal=journal)) == expected, seed
        except ConfigError as error:
            assert "holds itself" in str(error), seed
            refused += 1
            continue
        assert outcome(chain(seed, "abcde", journal=journal), run_id=f"{seed}") == expected, seed
    assert refused < SEEDS / 3


def fan(seed, crashes=(), **options):
    """`b` and `c` run side by side."""
    left = set(crashes)

    def step(name):
        def method(self):
            result = Result(math.nan, Editor(f"{seed}{name}", self.state).run(2))
            if name in left:
                left.remove(name)
                raise Crash
            return result

        return method

    steps = {"b": start()(step("b")), "c": start()(step("c"))}
    steps["d"] = listen(and_("b", "c"))(step("d"))
    return lambda: flow_class(steps)(first_state(seed), max_workers=1, **options)


@pytest.mark.slow
def test_property_parallel_steps_give_the_same_with_a_journal_or_are_refused(journal):
    def ending(make, **options):
        try:
            return outcome(make, **options)
        except ConfigError as error:
            assert "both changed state" in str(error) or "holds itself" in str(error)
            return "cycle" if "holds itself" in str(error) else "conflict"

    endings = []
    for seed in range(SEEDS):
        endings.append(expected := ending(fan(seed)))
        resumed = ending(fan(seed, "bcd", journal=journal), run_id=f"{seed}")
        assert resumed in (expected, "cycle"), seed
    assert endings.count("conflict") < SEEDS / 2


@pytest.mark.slow
@pytest.mark.parametrize("journalled", [False, True])
def test_property_parallel_appends_keep_every_write_and_all_sharing(journalled, journal):
    def append(seed, state):
        """The choices are made among what was there before the wave, as a parallel step's are."""
        editor = Editor(seed, state)
        lists = [each for each in editor.old if type(each) is list]
        writes = [(editor.dice.choice(lists), editor.value()) for _ in range(3)]
        return lambda: [target.append(value) or value for target, value in writes]

    for seed in range(SEEDS):
        plain = first_state(seed)
        results = [do() for do in [append(f"{seed}{name}", plain) for name in "abc"]]
        steps = {n: start()(lambda self, *, s=f"{seed}{n}": append(s, self.state)()) for n in "abc"}
        flow = flow_class(steps)
        options = {"journal": journal} if journalled else {}
        got = outcome(lambda flow=flow, seed=seed: flow(first_state(seed)), **options)
        assert got == picture([plain, results]), seed
