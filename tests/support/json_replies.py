"""What a model writes in the JSON tool mode."""

import json

JSON = {"tool_mode": "json"}


def step(name, words="", **arguments):
    return {"step": words, "name": name, "arguments": arguments}


def plan(*steps):
    return json.dumps({"steps": [*steps, {"step": "answer"}]})


def call(name, key="next_call", **arguments):
    return json.dumps({key: {"name": name, "arguments": arguments}})


def bare(name, **arguments):
    """As a model writes a call when its server ignores the schema."""
    return json.dumps({"name": name, "arguments": arguments, "reason": "It is needed."})


def ending(value, key="answer"):
    return json.dumps({key: value})


def choices(request):
    return [key for each in request.output_schema["anyOf"] for key in each["properties"]]
