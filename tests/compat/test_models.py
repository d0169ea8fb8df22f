"""`LLM`, the default model, and other objects as models."""

import asyncio
import dataclasses
import types
from unittest import mock

import pytest
from crewai import LLM, BaseLLM
from crewai.events import LLMStreamChunkEvent, crewai_event_bus
from crewai.llms.providers.anthropic.completion import AnthropicCompletion
from crewai.tools import tool

from crewai_py import ConfigError, ModelError
from crewai_py.testing import ToolCall
from tests.compat.helpers import run, told
from tests.support.model_server import KEY, error, model_server


def test_settings_and_extras_go_to_the_provider():
    with model_server(["Hi.", "Again."]) as server:
        settings = {"temperature": 0.5, "max_completion_tokens": 9, "presence_penalty": 1}
        llm = LLM(
            model="openai/x", api_base=f"{server.url}/v1", api_key=KEY, top_p=None, **settings
        )
        assert run(llm).raw == "Hi."
        llm.temperature = 0
        assert llm.call("Hello.") == "Again."
    first, second = server.bodies
    assert first.items() >= {"model": "x", "max_tokens": 9, "presence_penalty": 1}.items()
    assert (first["temperature"], second["temperature"]) == (0.5, 0)
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert (llm.provider, llm.model) == ("openai", "x") and KEY not in repr(llm)


@pytest.mark.parametrize(
    "prefix",
    [
        "openai",
        "openrouter",
        "gemini",
        "google",
        "anthropic",
        "groq",
        "ollama",
        "ollama_chat",
        "azure",
    ],
)
def test_each_prefix_reaches_its_provider(prefix):
    with model_server(["Hi."]) as server:
        llm = LLM(model=f"{prefix}/org/x", base_url=server.url, api_key=KEY, top_k=3, max_tokens=9)
        assert run(llm).raw == "Hi."
    [body] = server.bodies
    assert (body["model"], body.get("options", body)["top_k"]) == ("org/x", 3)
    assert 9 in body.get("options", body).values()


@pytest.mark.parametrize(
    ("model", "complaint"), [("gpt-4o", "OPENAI_API_KEY"), ("bedrock/x", "region")]
)
def test_a_model_that_cannot_be_used_is_no_error_until_the_kickoff(model, complaint):
    llm = LLM(model=model)
    with pytest.raises(ValueError, match=complaint):
        run(llm)


@pytest.mark.parametrize("url", ["BASE_URL", "OPENAI_API_BASE", "OPENAI_BASE_URL", "API_BASE"])
@pytest.mark.parametrize("name", ["MODEL", "MODEL_NAME", "OPENAI_MODEL_NAME", None])
def test_the_default_model_comes_from_the_environment(name, url, monkeypatch):
    with model_server(["Hi."]) as server:
        for variable, value in {
            url: server.url,
            name or "OTHER": "x",
            "OPENAI_API_KEY": KEY,
        }.items():
            monkeypatch.setenv(variable, value)
        assert run(None).raw == "Hi."
    assert server.bodies[0]["model"] == ("x" if name else "gpt-6-luna")


def test_another_object_or_a_dict_is_read_for_its_model_key_and_url():
    with model_server(["A.", "B."]) as server:
        settings = {"model_name": "x", "api_key": KEY, "base_url": server.url}
        assert [run(each).raw for each in (types.SimpleNamespace(**settings), settings)] == [
            "A.",
            "B.",
        ]


@pytest.mark.parametrize("base", [BaseLLM, LLM])
def test_a_class_of_ones_own_is_retried_after_an_exception(base):
    class Flaky(base):
        calls = 0

        def call(self, messages, tools=None, callbacks=None):
            self.calls += 1
            return f"{self.model} {messages[0]['role']}" if self.calls > 2 else 1 / 0

    assert run(Flaky(model="mine", temperature=0)).raw == "mine system"
    with pytest.raises(ModelError, match="ZeroDivisionError"):
        run(Flaky(model="mine"), max_retry_limit=1)


def test_max_retry_limit_repeats_a_servers_failure_but_not_a_wrong_key():
    with model_server([error(500), "Hi.", error(401)]) as server:
        llm = LLM(model="x", base_url=server.url, max_retries=0)
        assert run(llm, max_retry_limit=1).raw == "Hi."
        with pytest.raises(ModelError):
            run(llm)
    assert len(server.requests) == 3


def test_a_streaming_model_sends_its_chunks_on_the_bus():
    chunks = []
    crewai_event_bus.on(LLMStreamChunkEvent)(lambda _, event: chunks.append(event.chunk))
    with model_server(["One two three."]) as server:
        run(LLM(model="x", base_url=server.url, stream=True))
    assert "".join(chunks) == "One two three." and len(chunks) > 1


def test_a_response_format_holds_for_an_agent_and_numbers_may_be_text():
    @dataclasses.dataclass
    class Stock:
        units: int

    with model_server(['{"units": 7}']) as server:
        settings = {"response_format": Stock, "temperature": "0.3", "base_url": f"{server.url}/v1"}
        run(LLM("openai/fake", api_key="k-123456", **settings))
    assert server.bodies[0]["temperature"] == 0.3
    assert "units" in server.bodies[0]["response_format"]["json_schema"]["schema"]["properties"]


def test_a_message_may_have_parts():
    def asking(url):
        parts = [
            {"type": "text", "text": "What?"},
            {"type": "image_url", "image_url": {"url": url}},
        ]
        return [{"role": "user", "content": parts}]

    messages = asking("data:image/gif;base64,R0lGODlh")
    with model_server(["A lamp."]) as server:
        llm = LLM("openai/fake", api_key="k-123456", base_url=f"{server.url}/v1")
        assert llm.call(messages) == "A lamp."
        with pytest.raises(ConfigError, match="image_url"):
            llm.call(asking("lamp.gif"))
    assert server.bodies[0]["messages"] == messages


@pytest.mark.parametrize(
    ("name", "provider", "model"),
    [
        ("gpt-4o-mini", "openai", "gpt-4o-mini"),
        ("claude/claude-sonnet-4-6", "anthropic", "claude-sonnet-4-6"),
        ("openrouter/openrouter/auto", "openrouter", "openrouter/auto"),
        ("groq/llama", "groq", "groq/llama"),
    ],
)
def test_a_name_is_split_as_crewai_splits_it(name, provider, model):
    llm = LLM(name, stop="END", max_completion_tokens=9)
    assert (llm.provider, llm.model, llm.stop, llm.max_completion_tokens) == (
        provider,
        model,
        ["END"],
        9,
    )
    assert (llm.stream, llm.top_p, llm.timeout, llm.seed, llm.logprobs) == (None,) * 5
    assert isinstance(llm, AnthropicCompletion) == (provider == "anthropic")
    assert LLM(**llm.to_config_dict()).model == model


def test_a_model_knows_its_window_and_adds_up_its_usage():
    assert LLM("gpt-4o-mini").get_context_window_size() == 108_800
    with model_server(["A.", "B."]) as server:
        llm = LLM("anthropic/claude-x", custom_openai=True, base_url=server.url, api_key=KEY)
        run(llm)
        asyncio.run(llm.acall("Hi."))
    used = llm.get_token_usage_summary()
    assert (used.total_tokens, used.successful_requests) == (30, 2)
    assert server.bodies[0]["model"] == "anthropic/claude-x"
    assert server.requests[0].path.endswith("/chat/completions")


DOUBLE = {"type": "function", "function": {"name": "double", "parameters": {"type": "object"}}}


@tool
def double(number: int) -> int:
    """Double a number."""
    return 2 * number


def test_a_direct_call_returns_tool_calls_or_makes_one():
    with model_server([*[ToolCall("double", {"number": 4})] * 2, "No need."]) as server:
        llm = LLM("x", base_url=server.url)
        [call] = llm.call("Go.", tools=[DOUBLE])
        assert (call.function.name, call.function.arguments) == ("double", '{"number": 4}')
        assert llm.call("Go.", tools=[DOUBLE], available_functions={"double": double.run}) == "8"
        assert llm.call("Go.", [DOUBLE]) == "No need."
        with pytest.raises(ValueError, match="Each of the tools="):
            llm.call("Go.", tools=["double"])
    assert server.bodies[0]["tools"][0]["function"]["name"] == "double"


@pytest.mark.parametrize(
    "call",
    [
        {"id": "1", "function": {"name": "double", "arguments": '{"number": 4}'}},
        types.SimpleNamespace(id="1", name="double", input={"number": 4}),
    ],
)
def test_a_class_of_ones_own_is_handed_tools_and_may_call_them(call):
    class Mine(BaseLLM):
        def supports_function_calling(self):
            return True

        def call(self, messages, tools=None, *, from_task, from_agent, **_):
            self._track_token_usage_internal({"input_tokens": 2, "output_tokens": 1})
            if messages[-1]["role"] != "tool":
                return [call]
            return f"{from_agent.role} {from_task.description} {tools[0]['function']['name']}"

    result = run(Mine(model="mine"), tools=[double])
    assert (told(result), result.raw) == (["8"], "Clerk Do it. double")
    assert result.token_usage.total_tokens == 6


def test_a_subclass_that_wraps_call_keeps_native_tools_and_its_usage():
    class Wrapped(LLM):
        def call(self, *args, **keywords):
            return super().call(*args, **keywords)

    with model_server([ToolCall("double", {"number": 4}), "Eight."]) as server:
        result = run(Wrapped("x", base_url=server.url), tools=[double])
    assert (told(result), result.raw, result.token_usage.total_tokens) == (["8"], "Eight.", 30)
    assert server.bodies[1]["messages"][-1]["role"] == "tool"


@pytest.mark.parametrize("llm", [None, "gpt-4o-mini"])
def test_a_projects_test_can_patch_call(llm):
    with mock.patch("crewai.LLM.call", return_value="Patched."):
        assert run(llm).raw == "Patched."
