"""From a string and the environment to a provider. Hosted addresses are read, never called."""

import copy
import pickle
import subprocess
import sys

import pytest

import crewai_py.llm
from crewai_py.compat.models import LLM as CrewAILLM
from crewai_py.errors import ConfigError, ModelError
from crewai_py.llm import LLM, XAI, Anthropic, BaseLLM, Embedder, Ollama, OpenAI, default_llm
from tests.support.model_server import model_server
from tests.support.server import Response, serve, trusting_context
from tests.support.shared import ROOT

OPENAI = "https://api.openai.com/v1"
GEMINI = "https://generativelanguage.googleapis.com/v1beta/openai"
LOCAL_OLLAMA = "http://127.0.0.1:11434"


@pytest.fixture
def environment(monkeypatch):
    return lambda **values: [monkeypatch.setenv(name, value) for name, value in values.items()]


@pytest.mark.parametrize(
    ("given", "kind", "model", "url", "variable"),
    [
        ("gpt-6-luna", OpenAI, "gpt-6-luna", OPENAI, "OPENAI_API_KEY"),
        (" OpenAI/gpt-6-luna\n", OpenAI, "gpt-6-luna", OPENAI, "OPENAI_API_KEY"),
        ("claude-opus-5", Anthropic, "claude-opus-5", "https://api.anthropic.com", "ANTHROPIC_"),
        ("anthropic/c", Anthropic, "c", "https://api.anthropic.com", "ANTHROPIC_API_KEY"),
        ("gemini-3.6-flash", OpenAI, "gemini-3.6-flash", GEMINI, "GEMINI_API_KEY"),
        ("google/g", OpenAI, "g", GEMINI, "GEMINI_API_KEY"),
        ("xai/grok", XAI, "grok", "https://api.x.ai/v1", "XAI_API_KEY"),
        ("groq/openai/oss", OpenAI, "openai/oss", "https://api.groq.com/openai/v1", "GROQ_API_KEY"),
        ("together_ai/a/b", OpenAI, "a/b", "https://api.together.xyz/v1", "TOGETHER_API_KEY"),
        ("openrouter/a/b", OpenAI, "a/b", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
        ("deepseek/d", OpenAI, "d", "https://api.deepseek.com", "DEEPSEEK_API_KEY"),
        ("mistral/m", OpenAI, "m", "https://api.mistral.ai/v1", "MISTRAL_API_KEY"),
        ("azure/mine", OpenAI, "mine", "", "AZURE_OPENAI_ENDPOINT"),
        ("ollama_cloud/q", Ollama, "q", "https://ollama.com", "OLLAMA_API_KEY"),
        ("ollama/qwen3:8b", Ollama, "qwen3:8b", LOCAL_OLLAMA, None),
        ("ollama_chat/hf.co/a/b", Ollama, "hf.co/a/b", LOCAL_OLLAMA, None),
        ("hosted_vllm/a/b", OpenAI, "a/b", "http://localhost:8000/v1", None),
        ("lm_studio/l", OpenAI, "l", "http://localhost:1234/v1", None),
    ],
)
def test_a_string_chooses_class_address_and_key(given, kind, model, url, variable):
    llm = LLM(model=given)
    assert (type(llm), llm.model, llm.base_url, llm.native_tools) == (kind, model, url, True)
    assert isinstance(llm, LLM)
    assert isinstance(llm, BaseLLM)
    if variable:
        with pytest.raises(ConfigError, match=variable):
            llm.check()
    else:
        llm.check()


def test_a_direct_call_names_what_is_missing_too():
    with model_server() as server, pytest.raises(ConfigError, match="AZURE_OPENAI_API_KEY"):
        LLM("azure/mine", base_url=server.url).call("Hi")


def test_openai_itself_gets_responses_and_other_servers_chat_completions():
    assert (
        OpenAI("gpt-6-luna").api == OpenAI("gpt-6-luna", base_url=OPENAI + "/").api == "responses"
    )
    assert LLM("gpt-4o", api="completions").api == "completions"
    with model_server(["Hi"]) as server:
        assert LLM("openai/gpt-6-luna", base_url=f"{server.url}/v1").call("Hi") == "Hi"
    request = server.requests[0]
    assert request.path == "/v1/chat/completions"
    assert "authorization" not in request.headers
    assert request.headers["user-agent"].startswith("crewai_py")


def test_an_organisations_name_is_kept_on_a_compatible_server():
    url = "http://localhost:8000/v1"
    assert LLM("Qwen/Qwen3-8B", base_url=url).model == "Qwen/Qwen3-8B"
    assert LLM("openai/google/gemma", base_url=url).model == "google/gemma"
    assert OpenAI("openai/gpt-oss", base_url=url).model == "openai/gpt-oss"
    assert (OpenAI("openai/gpt-4o").model, Ollama("ollama/q").model) == ("gpt-4o", "q")


@pytest.mark.parametrize(
    ("model", "given", "url"),
    [
        ("ollama/q", "http://box:11434/v1/", "http://box:11434"),
        ("ollama/q", "https://box/ollama/api", "https://box/ollama"),
        ("ollama/q", "box", "http://box:11434"),
        ("ollama/q", "0.0.0.0", LOCAL_OLLAMA),
        ("ollama/q", ":9999", "http://127.0.0.1:9999"),
        ("ollama/q", "[::1]", "http://[::1]:11434"),
        ("ollama/q", "ollama.com", "https://ollama.com"),
        ("anthropic/c", "http://box/v1", "http://box"),
        ("openai/m", "http://box/v1/chat/completions", "http://box/v1"),
        ("azure/m", "https://box/", "https://box/openai/v1"),
        ("azure/m", "https://box/openai/v1/", "https://box/openai/v1"),
    ],
)
def test_a_url_is_understood_as_people_write_it(model, given, url):
    assert LLM(model, base_url=given).base_url == url


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("antropic/c", {}, "Did you mean 'anthropic'"),
        ("bedrock/x", {"region_name": "example.com/"}, "region is not valid"),
        ("", {}, "must name a model"),
        ("ollama/", {}, "must name a model"),
        (None, {}, "must name a model"),
        ("m", {"temprature": 0}, "Did you mean 'temperature'"),
        ("claude-x", {"thinkng": True}, "Did you mean 'thinking'"),
        ("m", {"frequency_penalty": 1}, "extra_body"),
        ("m", {"api": "chat"}, "'completions' or 'responses'"),
        ("m", {"temperature": "0.7"}, "temperature="),
        ("m", {"top_p": float("nan")}, "top_p="),
        ("m", {"max_tokens": 0}, "max_tokens="),
        ("m", {"max_retries": -1}, "max_retries="),
        ("m", {"timeout": 0}, "timeout="),
        ("m", {"context_window": "8k"}, "context_window="),
        ("m", {"stop": [1]}, "stop="),
        ("m", {"extra_body": {"a": object()}}, "extra_body="),
        ("m", {"headers": {"a": "b\r\nc: d"}}, "headers="),
        ("m", {"api_key": 7}, "api_key="),
        ("m", {"api_version": "1"}, "Azure"),
        ("m", {"base_url": "localhost:8000"}, "http://"),
        ("m", {"base_url": "http://box:port"}, "http://"),
        ("m", {"base_url": 8000}, "base_url="),
        ("claude-x", {"thinking": 10}, "1024"),
        ("ollama/q", {"thinking": "high"}, "reasoning_effort="),
    ],
)
def test_a_mistake_is_named_at_once(model, options, words):
    with pytest.raises(ConfigError, match=words):
        LLM(model, **options)


def test_a_class_needs_a_model_and_a_provider():
    with pytest.raises(ConfigError, match="Did you mean 'model'"):
        OpenAI(modle="m")
    with pytest.raises(ConfigError, match="must name a model"):
        Anthropic()
    with pytest.raises(ConfigError, match="BaseLLM"):
        type("Mine", (LLM,), {})("m")


def keys_seen(server):
    return ["sk-of" in str(each.headers) for each in server.requests]


@pytest.mark.parametrize("name", ["m", "Qwen/m", "openai/m", "anthropic/m", "groq/m", "ollama/m"])
def test_a_providers_key_goes_to_no_other_server(environment, name):
    for provider in ("OPENAI", "ANTHROPIC", "GROQ", "OLLAMA"):
        environment(**{f"{provider}_API_KEY": f"sk-of-{provider}"})
    environment(OPENAI_BASE_URL="http://127.0.0.1:1/v1")  # The same host, but another server.
    with model_server(lambda request: "Hi") as server:
        LLM(name, base_url=server.url).call("Hi")
        environment(MODEL=name, BASE_URL=server.url)
        default_llm().call("Hi")
    assert keys_seen(server) == [False, False]


def test_an_embedder_gets_no_key_of_another_server_and_the_refusal_says_so(environment):
    environment(OPENAI_API_KEY="sk-of-openai")
    refusing = serve(Response(status=401))
    with refusing as server, pytest.raises(ModelError, match="OPENAI_API_KEY is not sent"):
        Embedder("openai/e", base_url=server.url).embed("Hi")
    assert keys_seen(server) == [False]


def test_a_key_goes_to_the_server_that_was_set_beside_it_or_that_it_is_for(environment):
    with model_server(lambda request: "Hi") as server:
        environment(OPENAI_API_KEY="sk-of-gateway", OPENAI_BASE_URL=server.url)
        LLM("Qwen/m").call("Hi")
        LLM("m", base_url=server.url).call("Hi")
        environment(VLLM_API_KEY="sk-of-vllm")
        LLM("vllm/m", base_url=server.url).call("Hi")
    assert keys_seen(server) == [True] * 3


def test_crewais_projects_keep_their_gateways(environment):
    environment(OPENAI_API_KEY="sk-of-gateway")
    with model_server(lambda request: "Hi") as server:
        for name in ("openai/m", "gpt-4o", "Qwen/m"):
            CrewAILLM(name, base_url=server.url).call("Hi")
    assert keys_seen(server) == [True, True, False]


def test_a_key_from_the_environment_stays_out_of_a_pickle(environment):
    environment(OPENAI_API_KEY="sk-of-openai")
    pickled = pickle.dumps(LLM("m"))
    assert b"sk-of" not in pickled
    pickle.loads(pickled).check()


def test_a_key_from_the_environment_stays_out_of_a_pickle_once_it_has_been_sent(environment):
    with model_server(["a", "b"]) as server:
        environment(OPENAI_API_KEY="sk-of-openai", OPENAI_BASE_URL=f"{server.url}/v1")
        llm = LLM("m")
        llm.call("Hi")
        pickled = pickle.dumps(llm)
        assert b"sk-of" not in pickled
        environment(OPENAI_API_KEY="sk-next")
        pickle.loads(pickled).call("Hi")
    keys = [sent.headers["authorization"] for sent in server.requests]
    assert keys == ["Bearer sk-of-openai", "Bearer sk-next"]


def test_a_known_address_needs_its_own_key(environment):
    environment(OPENAI_API_KEY="sk-of-openai")
    with pytest.raises(ConfigError, match="GROQ_API_KEY"):
        OpenAI("m", base_url="https://api.groq.com/openai/v1").check()


def test_openais_variables_may_point_at_another_provider(environment):
    environment(OPENAI_API_KEY="of-mistral", OPENAI_API_BASE="https://api.mistral.ai/v1")
    llm = LLM("mistral-large-latest")
    llm.check()
    assert llm.provider == "mistral"


def test_a_key_may_be_set_after_the_model_is_declared(environment):
    with model_server(["Hi"]) as server:
        environment(ANTHROPIC_BASE_URL=server.url)
        llm = LLM("anthropic/c")
        environment(ANTHROPIC_API_KEY=" late-key\n")
        llm.call("Hi")
    assert server.requests[0].headers["x-api-key"] == "late-key"


@pytest.mark.parametrize(
    ("variables", "provider", "model", "url"),
    [
        ({"OPENAI_API_KEY": "k", "ANTHROPIC_API_KEY": "k"}, "openai", "gpt-6-luna", OPENAI),
        ({"OPENAI_API_KEY": " ", "ANTHROPIC_API_KEY": "k"}, "anthropic", "claude-sonnet-5", None),
        ({"GROQ_API_KEY": "k"}, "groq", "openai/gpt-oss-120b", None),
        ({"OPENAI_API_KEY": "k", "BASE_URL": "http://my-site"}, "openai", "gpt-6-luna", OPENAI),
        ({"MODEL": "ollama/q", "MODEL_NAME": "b"}, "ollama", "q", LOCAL_OLLAMA),
        ({"MODEL": "ollama/q", "OLLAMA_HOST": "box:1"}, "ollama", "q", "http://box:1"),
        ({"MODEL": "ollama/q", "API_BASE": "http://box:1/v1"}, "ollama", "q", "http://box:1"),
        ({"MODEL_NAME": "a/b", "BASE_URL": "http://box"}, "compatible", "a/b", "http://box"),
        ({"OPENAI_MODEL_NAME": "m", "OPENAI_API_BASE": "http://b"}, "compatible", "m", "http://b"),
        (
            {"MODEL": "claude-x", "OPENAI_BASE_URL": "http://box"},
            *("anthropic", "claude-x", "https://api.anthropic.com"),
        ),
    ],
)
def test_the_default_comes_from_the_environment(environment, variables, provider, model, url):
    environment(**variables)
    llm = default_llm()
    assert (llm.provider, llm.model, llm.base_url) == (provider, model, url or llm.base_url)


def test_there_is_no_default_without_a_model_or_a_key(environment):
    environment(GOOGLE_API_KEY="for-search", MODEL="")
    assert default_llm() is None


WINDOWS = {
    8192: "gpt-4",
    128_000: "gpt-4o-mini gpt-5-chat-latest ft:gpt-4o-mini-2024-07-18:shop::x1",
    131_072: "groq/openai/gpt-oss-120b deepseek/deepseek-chat",
    200_000: "o3-mini claude-sonnet-4-5-20250929 openrouter/anthropic/claude-haiku-4.5",
    262_144: "mistral/mistral-small-latest openrouter/mistralai/mistral-large-2512",
    272_000: "gpt-5 gpt-5-mini gpt-5.2-codex gpt-5.4-nano openrouter/openai/gpt-5:nitro",
    922_000: "gpt-5.4 gpt-6-luna",
    1_000_000: "claude-opus-4-6 openrouter/anthropic/claude-sonnet-4.6 xai/grok-4.3",
    1_048_576: "gemini-2.5-pro openrouter/google/gemini-3.6-flash",
    None: "groq/x gpt-50 gpt-7 gemini-2.5-pro-preview-tts vllm/gpt-4o lmstudio/openai/gpt-oss-20b "
    "openrouter/openai/gpt-oss-20b openrouter/deepseek/deepseek-v4-flash:free",
}


@pytest.mark.parametrize("size", WINDOWS)
def test_a_hosted_model_has_the_window_that_its_input_may_take(size):
    names = WINDOWS[size].split()
    assert {name: LLM(name).context_window for name in names} == dict.fromkeys(names, size)


def test_the_address_decides_whether_a_name_tells_the_window():
    for name in ("gpt-4o", "claude-sonnet-5", "mistral/mistral-small-latest"):
        assert LLM(name, base_url="http://localhost:8000/v1").context_window is None
    assert LLM("azure/gpt-5", base_url="https://shop.openai.azure.com").context_window == 272_000
    groq = LLM("openai/openai/gpt-oss-20b", base_url="https://api.groq.com/openai/v1")
    assert groq.context_window == 131_072
    assert LLM("gpt-4o", context_window=1000).context_window == 1000


def test_a_model_can_be_copied_and_pickled():
    with model_server(["a", "b"], tls=True) as server:
        assert copy.deepcopy(server.llm(ssl_context=trusting_context())).call("Hi") == "a"
    with model_server(["a"]) as server:
        assert pickle.loads(pickle.dumps(LLM("ollama/q", base_url=server.url))).call("Hi") == "a"


def test_every_public_name_loads():
    assert all(getattr(crewai_py.llm, name).__name__ == name for name in crewai_py.llm.__all__)


@pytest.mark.slow
def test_choosing_a_provider_imports_no_other():
    program = (
        "import sys; from crewai_py.llm import LLM; LLM('ollama/q');"
        "print(*(name for name in sys.modules if name.startswith('crewai_py.llm.')))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert "llm.ollama" in loaded
    assert not any(name in loaded for name in ("openai", "anthropic", "responses", "oauth"))
