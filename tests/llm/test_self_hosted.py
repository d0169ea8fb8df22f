"""What `tool_mode="auto"` comes to at an OpenAI-compatible address."""

import contextlib

import pytest

from crewai_py import LLM, Agent
from crewai_py.llm import provider
from tests.support.json_replies import ending, plan, step
from tests.support.server import Response, serve

SMALL, LARGE = 1_700_000_000, 8 * 10**9
TOOLLESS = {"chat_template_caps": {"supports_tools": False}}


@pytest.fixture(autouse=True)
def forget_servers():
    """A later test's server may get the same port."""
    yield
    provider.KNOWN_SERVERS.clear()


def stock(product: str) -> int:
    """Units of a product in stock."""
    return 412


def ollama(parameters, *capabilities):
    card = {"capabilities": ["completion", "tools", *capabilities]}
    return "fp_ollama", {
        "/api/show": card | {"model_info": {"general.parameter_count": parameters}}
    }


def llama_cpp(parameters, **props):
    listing = {"data": [{"id": "a.gguf", "meta": {"n_params": parameters}}]}
    return "b9012-3c585b3", {"/props": props, "/v1/models": listing}


@contextlib.contextmanager
def server(fingerprint, routes):
    """Natively its model answers from its head."""

    def handle(request):
        if request.path != "/v1/chat/completions":
            return Response(json=routes[request.path]) if request.path in routes else Response(404)
        if "tools" in request.json:
            text = "About ten."
        elif "returned" in request.json["messages"][-1]["content"]:
            text = ending("412")
        else:
            text = plan(step("stock", product="lamp"))
        choice = {"message": {"content": text}, "finish_reason": "stop"}
        return Response(json={"choices": [choice], "system_fingerprint": fingerprint})

    with serve(handle) as http:
        yield http


def ask(http, model="local", **options):
    llm = LLM(f"openai/{model}", base_url=f"{http.url}/v1")
    return Agent("Clerk", llm=llm, tools=[stock], **options).kickoff("Lamps in stock?").raw


def chats(http):
    return [each.json for each in http.requests if each.path.endswith("completions")]


@pytest.mark.parametrize(
    "kind", [ollama(SMALL), llama_cpp(SMALL), llama_cpp(LARGE, **TOOLLESS)], ids=str
)
def test_a_small_model_is_asked_again_in_json_and_natively_only_once(kind):
    with server(*kind) as http:
        assert [ask(http), ask(http)] == ["412", "412"]
    assert ["tools" in body for body in chats(http)] == [True, False, False, False, False]


@pytest.mark.parametrize(
    "kind",
    [
        ollama(LARGE),
        ollama(SMALL, "thinking"),
        llama_cpp(LARGE),
        llama_cpp(SMALL, chat_template="<think>"),
        ("fp_ollama", {}),
        ("b1-abc", {}),
        ("b1-abc", {"/props": [], "/v1/models": {"data": []}}),
    ],
    ids=str,
)
def test_any_other_model_gets_no_extra_call(kind):
    with server(*kind) as http:
        assert ask(http) == "About ten."
    assert len(chats(http)) == 1


@pytest.mark.parametrize("fingerprint", [None, "fp_44709d6fcb", 7, ["b1-a"]])
def test_any_other_server_gets_no_other_request(fingerprint):
    with server(fingerprint, {}) as http:
        assert ask(http) == "About ten."
    assert len(http.requests) == 1


def test_a_named_mode_is_kept():
    with server(*ollama(SMALL)) as http:
        assert ask(http, tool_mode="native") == "About ten."
    assert len(http.requests) == 1


@pytest.mark.parametrize(
    ("name", "is_small"),
    [
        ("Qwen/Qwen2.5-1.5B-Instruct", True),
        ("llama-3.2-1b-instruct@q4_k_m", True),
        ("SmolLM2-360M-Instruct", True),
        ("stablelm-2-1_6b", True),
        ("Qwen2.5-7B-Instruct-1M", False),
        ("gpt-4.1-1m", False),
        ("lfm2-8b-a1b", False),
        ("mixtral-8x7b", False),
        ("llama-3-70b-4bit", False),
        ("qwen3-1.7b", False),
        ("DeepSeek-R1-Distill-Qwen-1.5B", False),
    ],
)
def test_a_size_in_the_name_needs_no_request(name, is_small):
    with server(None, {}) as http:
        assert ask(http, name) == ("412" if is_small else "About ten.")
    assert len(http.requests) == (2 if is_small else 1)
