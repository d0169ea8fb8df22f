"""Whether the model behind an OpenAI-compatible address needs the JSON tool mode.

The format has no field for a model's size. Its name may give it, as on vLLM and LM Studio. Ollama
and llama.cpp tell it on routes of their own, which are asked only once a reply has shown that it
is one of them, so that no other server gets a request that it does not know.
"""

from __future__ import annotations

import asyncio
import re

from crewai_py._util.json import Json
from crewai_py.llm.formats import CallFailure, count
from crewai_py.llm.ollama import LOOKUP_SECONDS, SMALL_MODEL, read_card
from crewai_py.llm.provider import ModelEndpoint

# "a3b" counts the parameters that are active, and "8x7b" those of one expert.
_SIZE = re.compile(r"(?<![a-z\d.])(\d+(?:[._]\d)?)([bm])(?![a-z\d])", re.IGNORECASE)
_PARAMETERS = {"b": 10**9, "m": 10**6}
_SMALLEST = 50 * 10**6  # The "1M" in a name is its window.
_THINKS = re.compile(r"qwen-?3|smollm3|think|reason|\br1\b", re.IGNORECASE)


async def needs_json_mode(endpoint: ModelEndpoint, model: str, server: str) -> bool:
    if server == "ollama":
        card = await read_card(endpoint.above("/v1"), model)
        if card and card.parameters:
            return card.needs_json_mode
    if server == "llama.cpp":
        try:
            async with asyncio.timeout(LOOKUP_SECONDS):
                return await _ask_llama_cpp(endpoint, model)
        except (CallFailure, TimeoutError):
            pass  # A proxy in front of it may pass only the chat on.
    sizes = (float(n.replace("_", ".")) * _PARAMETERS[u.lower()] for n, u in _SIZE.findall(model))
    return _SMALLEST < max(sizes, default=0) < SMALL_MODEL and not _THINKS.search(model)


async def _ask_llama_cpp(endpoint: ModelEndpoint, model: str) -> bool:
    def size(listing: Json) -> int:
        served = listing["data"]  # With one model, it answers to any name.
        entry = next((each for each in served if each["id"] == model), served[0])
        return count(entry, "meta", "n_params")

    def template(props: Json) -> tuple[bool, bool]:
        caps = props.get("chat_template_caps") or {}
        return caps.get("supports_tools", True), "<think>" in props.get("chat_template", "")

    has_tools, thinks = await endpoint.above("/v1").json("/props", None, template, retry=False)
    if not has_tools:  # It then leaves them out of the prompt, without a word.
        return True
    return not thinks and 0 < await endpoint.json("/models", None, size, retry=False) < SMALL_MODEL
