import json
import random

import pytest

from crewai_py.net.jsonrpc import Call, Failure, Result, RPCError, decode, encode

ATOMS = [None, True, 0, -1.5, "", "2.0", 'a"[{\n', "é\ud800"]


def any_json(rng, depth=3):
    kind = rng.randrange(3) if depth else 0
    if kind == 0:
        return rng.choice(ATOMS)
    items = [any_json(rng, depth - 1) for _ in range(rng.randrange(4))]
    keys = rng.sample(["id", "method", "params", "result", "error", "code"], len(items))
    return items if kind == 1 else dict(zip(keys, items, strict=True))


def test_property_a_message_comes_back_as_it_went_on_one_line():
    rng = random.Random(1)
    for _ in range(300):
        id, value = rng.choice([0, 7, "", "é"]), any_json(rng)
        for message in (Call("m", {"a": value}, id), Call("m", {"a": value}), Result(id, value)):
            assert b"\n" not in encode(message)
            assert decode(encode(message)) == message
        failure = decode(encode(Failure(id, RPCError("No.", code=-1, data=value))))
        assert (failure.id, failure.error.code, failure.error.data) == (id, -1, value)


def test_property_anything_else_is_a_message_or_one_of_two_errors():
    rng, seen = random.Random(2), set()
    for _ in range(3000):
        body = any_json(rng)
        text = json.dumps(body | {"jsonrpc": "2.0"} if isinstance(body, dict) else body)
        try:
            seen.add(type(decode(text[: rng.choice([None, None, rng.randrange(len(text))])])))
        except RPCError as error:
            seen.add(error.code)
    assert {Call, Result, -32600, -32700} <= seen <= {Call, Result, Failure, -32600, -32700}


@pytest.mark.parametrize("value", ["NaN", "[" * 201 + "]" * 201, "[" * 100_000], ids=range(3))
def test_what_could_not_be_handled_later_is_refused(value):
    with pytest.raises(RPCError):
        decode(f'{{"jsonrpc": "2.0", "id": 1, "result": {value}}}')


def test_brackets_in_a_text_are_no_depth():
    assert decode(encode(Result(1, "[" * 1000))).value == "[" * 1000
