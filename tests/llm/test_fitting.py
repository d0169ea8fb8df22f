"""Whatever the schema and the history, each provider takes the request."""

import copy
import json
import os
import re
from random import Random

import pytest

from crewai_py import LLM, Agent, ModelError
from crewai_py.llm import Document, Fallback, Image, Message, Reply, ToolCall, ToolSpec, formats
from crewai_py.schema import validate
from tests.llm import generated
from tests.llm.helpers import PNG, STOCK, ask, history
from tests.support.model_server import error, model_server
from tests.support.strict_providers import strict_server, tool_schemas

SEEDS = range(int(os.environ.get("CREWAI_PY_SEEDS", "8")))
PDF = Document(b"%PDF-1.4", name="lease.pdf")

# A model, the fake that plays its provider, and its keywords.
KNOWN = [
    ("openai/gpt-6-luna", "openai", {"api": "responses"}),
    ("openai/gpt-4o", "openai", {"api": "responses"}),
    ("azure/gpt-4o", "azure", {}),
    ("azure/o1-mini", "azure", {}),
    ("azure/gpt-6-luna", "azure", {}),
    ("anthropic/claude-sonnet-5-5", "anthropic", {"thinking": False}),
    ("anthropic/claude-haiku-4-5", "anthropic", {"thinking": True}),
    ("gemini/gemini-3.6-flash", "gemini", {}),
    ("gemini/gemma-3-27b-it", "gemini", {}),
    ("groq/openai/gpt-oss-120b", "groq", {}),
    ("cerebras/gpt-oss-120b", "cerebras", {}),
    ("mistral/mistral-large-latest", "mistral", {}),
    ("vllm/mistralai/Devstral-Small", "mistral", {}),
    ("deepseek/deepseek-flash", "deepseek", {}),
    ("openrouter/openai/gpt-6-luna", "openai", {}),
    ("snowflake/claude-sonnet-5", "snowflake", {}),
    ("lmstudio/local", "lmstudio", {}),
    ("ollama/qwen3", "ollama", {}),
]
known = pytest.mark.parametrize(("model", "service", "options"), KNOWN, ids=[k[0] for k in KNOWN])


def at(server, model, **options):
    return LLM(model, base_url=server.url, api_key="test", max_retries=0, **options)


def marks(text):
    return sorted(re.findall(r"<\d+>", text))


@pytest.mark.slow
@known
def test_any_schema_is_taken_at_the_first_try(model, service, options):
    with strict_server(service) as server:
        llm = at(server, model, **options)
        for seed in SEEDS:
            schema, _ = generated.tool_schema(Random(seed))
            before = copy.deepcopy(schema)
            ask(llm, tools=[ToolSpec("f", "Does it.", schema)])
            ask(llm, output_schema=schema)
            assert (server.refusals, schema) == ([], before), seed


@known
def test_any_history_is_taken_at_the_first_try_and_loses_nothing(model, service, options):
    with strict_server(service) as server:
        llm = at(server, model, **options)
        for seed in SEEDS:
            messages = generated.history(Random(seed), documents=llm.takes_documents)
            ask(llm, messages, tools=[STOCK], tool_choice=("auto", "none")[seed % 2])
            assert server.refusals == [], seed
            sent = json.dumps(server.requests[-1].json)
            assert marks(sent) == marks("".join(each.content for each in messages)), seed
            assert sent.count(Image.load(PNG).base64) == sum(len(m.images) for m in messages)
            assert sent.count(PDF.base64) == sum(len(m.documents) for m in messages)


@pytest.mark.slow
@pytest.mark.parametrize(
    "service", ["openai", "mistral", "mixtral", "deepseek", "gemini", "lmstudio", "gemma"]
)
def test_an_unknown_server_teaches_its_quirks_by_its_refusals(service):
    with strict_server(service) as server:
        llm = at(server, "openai/gemini-3-relay" if service == "gemini" else "openai/relay")
        for again in (False, True):
            server.refusals.clear()
            for seed in SEEDS:
                tool = ToolSpec("stock", "", generated.tool_schema(Random(seed))[0])
                messages = generated.history(Random(seed))
                assert ask(llm, messages, tools=[tool]).text == "Done."
            assert not (again and server.refusals)


def test_a_fitted_schema_takes_what_the_original_takes():
    with model_server(lambda _: "Done.") as server:
        for model in ("vllm/any", "vllm/gpt-oss-20b"):
            llm = at(server, model)
            for seed in range(2 * len(SEEDS)):
                schema, value = generated.tool_schema(Random(seed))
                assert validate(value, schema) == [], seed
                ask(llm, tools=[ToolSpec("f", "", schema)])
                [sent] = tool_schemas(server.requests[-1].json)
                assert validate(value, sent) == [], seed
                assert value.keys() <= sent["properties"].keys(), seed
                assert "gpt-oss" not in model or '"$ref"' not in json.dumps(sent), seed


def sent_schema(model, schema, service="openai"):
    with strict_server(service) as server:
        ask(at(server, model), tools=[ToolSpec("f", "", schema)])
    assert server.refusals == []
    return next(tool_schemas(server.bodies[0]))


def test_alternatives_at_the_root_are_told_in_words():
    properties = {"id": {"type": "string"}, "email": {"type": "string"}}
    either = [{"required": ["id"]}, {"required": ["email"]}]
    sent = sent_schema("anthropic/claude-sonnet-5", {"properties": properties, "anyOf": either})
    assert sent == {
        "type": "object",
        "properties": properties,
        "description": f"(anyOf: {json.dumps(either)})",
    }


@pytest.mark.parametrize("model", ["anthropic/claude-sonnet-5", "azure/gpt-4o", "gemini/gemini-3"])
def test_older_drafts_and_pointers_into_the_schema_are_respelled(model):
    old = {
        "pair": {"type": "array", "items": [{"type": "number"}] * 2, "additionalItems": False},
        "size": {"type": "number", "minimum": 0, "exclusiveMinimum": True, "required": True},
        "same": {"$ref": "#/properties/pair/items/0"},
        "none": {"type": "object", "properties": [], "required": None},
    }
    sent = sent_schema(model, {"type": "object", "properties": old}, model.partition("/")[0])
    assert sent["properties"]["pair"]["items"] == sent["properties"]["same"] == {"type": "number"}
    assert "exclusiveMinimum" in str(sent["properties"]["size"])


@pytest.mark.slow
def test_references_that_double_at_each_level_or_nest_deeply_stay_small():
    below = [{"$ref": f"#/$defs/{n + 1}"} for n in range(200)]
    levels = {
        str(n): {"type": "object", "properties": {"a": to, "b": to}} for n, to in enumerate(below)
    }
    sent = sent_schema("groq/openai/gpt-oss-120b", {"$ref": "#/$defs/0", "$defs": levels})
    assert len(json.dumps(sent)) < 100_000


def test_a_parameter_that_grows_without_end_does_not_crowd_out_the_next():
    links = {name: {"$ref": f"#/$defs/{name}"} for name in "abcdefghi"}
    order = {"type": "string", "enum": ["asc", "desc"]}
    schema = {
        "properties": {"filter": links["a"], "order": {"$ref": "#/$defs/order"}},
        "$defs": {name: {"type": "object", "properties": links} for name in links},
    }
    schema["$defs"]["order"] = order
    sent = sent_schema("groq/openai/gpt-oss-120b", schema)
    assert sent["properties"]["order"] == order
    assert sent["properties"]["filter"]["properties"]["i"]["properties"].keys() == links.keys()
    assert len(json.dumps(sent)) < 50_000


@known
def test_no_description_or_choice_is_lost(model, service, options):
    level = {"$ref": "#/$defs/level"}
    schema = {
        "type": "object",
        "properties": {
            "a": level | {"description": "<1>"},
            "b": {"anyOf": [{"type": "integer", "enum": [77]}, {"type": "null"}]},
        },
        "$defs": {"level": {"type": "string", "description": "<2>"}},
    }
    schema["properties"]["b"]["description"] = "<3>"
    with strict_server(service) as server:
        llm = at(server, model, **options)
        ask(llm, tools=[ToolSpec("f", "", schema)])
        ask(llm, output_schema=schema)
    assert server.refusals == []
    for sent in map(json.dumps, server.bodies[: 1 if service == "deepseek" else 2]):
        assert marks(sent) == ["<1>", "<2>", "<3>"]
        assert "77" in sent


def test_keywords_with_invalid_values_are_mended_or_left_out():
    given = {"a": {"type": "int", "minimum": "3"}, "b": {"type": "any", "title": 1, "examples": ""}}
    given["c"] = {"type": ["STRING", None]}
    schema = {"properties": given, "required": ["a", "a"]}
    assert sent_schema("anthropic/claude-sonnet-5", schema, "anthropic") == {
        "type": "object",
        "properties": {"a": {"type": "integer"}, "b": {}, "c": {"type": ["string", "null"]}},
        "required": ["a"],
    }


def test_a_parameter_that_claude_cannot_name_is_renamed_and_arrives_as_itself():
    def weather(città: str, citt: int) -> str:
        """The weather."""
        return f"Sun in {città} {citt}."

    def answer(request):
        if len(request.json["messages"]) > 1:
            return request.json["messages"][-1]["content"][0]["content"]
        names = request.json["tools"][0]["input_schema"]["properties"]
        call = ToolCall("weather", dict(zip(names, ["Roma", 2], strict=True)))
        return Reply(tool_calls=[call], reasoning="Look it up.")

    with strict_server("anthropic", answer) as server:
        llm = at(server, "anthropic/claude-sonnet-5")
        assert Agent("Host", llm=llm, tools=[weather]).kickoff("Rome?").raw == "Sun in Roma 2."
    assert server.refusals == []
    assert server.bodies[1]["messages"][1]["content"][1]["input"] == {"citt_2": "Roma", "citt": 2}


@known
def test_a_model_takes_over_amid_another_models_calls(model, service, options):
    def stock(product: str) -> int:
        """How many are left."""
        return 12

    call = Reply(tool_calls=[ToolCall("stock", {"product": "a"}, "fn.stock:0")], reasoning="Hm.")
    with model_server([call, error(503)]) as first, strict_server(service) as second:
        chain = Fallback(first.llm(max_retries=0), at(second, model, **options))
        assert Agent("Clerk", llm=chain, tools=[stock]).kickoff("How many?").raw == "Done."
    assert second.refusals == []


@pytest.mark.parametrize("said", ["", "Edited."])
def test_reasoning_stays_with_its_reply_after_an_edit(said):
    thought = Reply("Wait.", [ToolCall("stock", {"product": "a"})], reasoning="Hm.")
    with strict_server("openai", thought) as server:
        llm = at(server, "openai/gpt-6-luna", api="responses")
        reply = ask(llm)
        ask(llm, history(Reply(said, reply.tool_calls, provider_data=reply.provider_data)))
    assert server.refusals == []
    assert server.bodies[1]["input"][1]["encrypted_content"] == "sealed"


@pytest.mark.parametrize("model", ["mistral/mistral-large", "gemini/gemma-3", "deepseek/any"])
def test_a_growing_history_keeps_its_start_and_is_encoded_once(model, monkeypatch):
    messages = [Message("system", "Be brief."), Message("user", "Go."), Message("user", "Now.")]
    tools, encoded, encode = [ToolSpec("f", "", {"anyOf": [STOCK.parameters]})], [], formats.encode
    monkeypatch.setattr(formats, "encode", lambda body: encoded.append(body) or encode(body))
    with model_server(lambda _: "Done.") as server:
        llm = at(server, model)
        for _ in range(6):
            encoded.clear()
            call = ToolCall("f", {}, "call_1")
            messages += [Message("assistant", "", (), [call]), Message("tool", "", answers=call)]
            ask(llm, list(messages), tools=tools)
    assert len(encoded) == 3  # The two new messages, and the body around them.
    assert server.bodies[-1]["messages"][:-2] == server.bodies[-2]["messages"]


def test_a_gateway_that_refuses_its_own_reasoning_does_so_once():
    thought = Reply("Wait.", [ToolCall("stock", {"product": "a"})], reasoning="Hm.")
    with strict_server("groq", thought) as server:
        llm = at(server, "openai/relay")
        reply = ask(llm)
        for _ in range(3):
            reply = ask(llm, history(reply), tools=[STOCK])
    assert len(server.refusals) == 1


def test_a_refusal_that_no_change_can_mend_is_not_repeated():
    script = [error(400, "Invalid 'messages[0].content': bad role.")]
    with model_server(script) as server, pytest.raises(ModelError, match="bad role"):
        ask(server.llm())


def test_a_chat_template_that_fails_with_a_500_is_a_refusal_too():
    with model_server([error(500, "Jinja Exception: System role not supported"), "Hi."]) as server:
        ask(server.llm(max_retries=0), [Message("system", "Be brief."), Message("user", "Go.")])
    assert server.bodies[1]["messages"] == [{"role": "user", "content": "Be brief.\n\nGo."}]


def test_a_model_that_always_thinks_says_so():
    with model_server() as server, pytest.raises(ModelError, match="always thinks"):
        ask(at(server, "anthropic/claude-opus-5-5", thinking=False))


@pytest.mark.parametrize(
    ("model", "takes"),
    [
        *((each, True) for each in ("gpt-6-luna", "gpt-4o-mini", "o3", "claude-sonnet-5")),
        *((each, True) for each in ("gemini-3.6-flash", "mistral/mistral-medium-latest")),
        *((each, True) for each in ("azure/gpt-6-luna", "openrouter/anthropic/claude-sonnet-5")),
        *((each, False) for each in ("o3-mini", "gpt-3.5-turbo", "azure/gpt-4o", "ollama/qwen3")),
        *((each, False) for each in ("gemini/gemma-3-27b-it", "mistral/codestral-latest")),
        *((each, False) for each in ("deepseek/deepseek-flash", "openrouter/qwen/qwen3")),
    ],
)
def test_which_models_take_documents(model, takes):
    assert LLM(model).takes_documents is takes


@pytest.mark.parametrize(
    ("model", "part"),
    [
        ("openai/any", {"type": "file", "file": {"filename": PDF.name, "file_data": PDF.as_url}}),
        ("mistral/mistral-medium-latest", {"type": "document_url", "document_url": PDF.as_url}),
        ("gemini/gemini-3.6-flash", {"type": "image_url", "image_url": {"url": PDF.as_url}}),
        ("azure/gpt-6-luna", {"type": "input_file", "filename": PDF.name, "file_data": PDF.as_url}),
        (
            "anthropic/claude-sonnet-5",
            {
                "type": "document",
                "source": {"type": "base64", "media_type": "application/pdf", "data": PDF.base64},
                "title": PDF.name,
            },
        ),
    ],
)
def test_a_document_is_written_as_its_provider_takes_it(model, part):
    with model_server(["Read."]) as server:
        ask(at(server, model), [Message("user", documents=[PDF])])
    body = server.bodies[0]
    assert (body.get("messages") or body["input"]) == [{"role": "user", "content": [part]}]


@pytest.mark.parametrize(
    ("status", "said", "what"),
    [
        (400, "Invalid content part type: file", r"a document \(lease.pdf\)"),
        (400, "unsupported content[].type", r"a document \(lease.pdf\)"),
        (400, "messages[0].content must be a string", "an image"),
        (400, "unknown variant `image_url`, expected `text`", "an image"),
        (404, "No endpoints found that support image input", "an image"),
        (500, "image input is not supported", "an image"),
    ],
)
def test_a_refused_image_or_document_is_named(status, said, what):
    files = {"images": [Image.load(PNG)]} if what == "an image" else {"documents": [PDF]}
    with model_server([error(status, said)]) as server, pytest.raises(ModelError) as caught:
        ask(server.llm(max_retries=0), [Message("user", "Look.", **files)])
    assert caught.match(f"did not take {what}")
    assert said in str(caught.value)


def test_ollama_is_not_left_to_drop_an_image():
    blind = model_server(capabilities=["completion"])
    with blind as server, pytest.raises(ModelError, match="cannot take an image"):
        ask(server.llm("ollama"), [Message("user", "Look.", [Image.load(PNG)])])
