"""One conversation, held through an official SDK as its documentation shows.

Run by `test_sdks.py` in another interpreter: `sdk_conversation.py API URL STREAM SETTINGS`.
The model asks for a tool, and its own reply goes back, as the SDK read it, with the result.
"""

import json
import sys

api, url = sys.argv[1:3]
stream, given = json.loads(sys.argv[3]), json.loads(sys.argv[4])
KEY, SYSTEM, QUESTION, IMAGE, TOOL, SCHEMA, RESULT = (
    given[name] for name in ("key", "system", "question", "image", "tool", "schema", "result")
)
IMAGE_URL = f"data:image/png;base64,{IMAGE}"
STRICT = {"name": "answer", "schema": SCHEMA, "strict": True}


def completions():
    import openai

    chat = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY).chat.completions

    def send(**more):
        more |= {"model": "fake", "messages": messages, "temperature": 0.5, "max_tokens": 99}
        if not stream:
            return chat.create(**more, stop=["END"]).choices[0].message
        with chat.stream(**more, stop=["END"], stream_options={"include_usage": True}) as events:
            return events.get_final_completion().choices[0].message

    picture = {"type": "image_url", "image_url": {"url": IMAGE_URL}}
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": [{"type": "text", "text": QUESTION}, picture]},
    ]
    reply = send(tools=[{"type": "function", "function": TOOL}])
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": RESULT}
    messages += [reply, result]
    send(response_format={"type": "json_schema", "json_schema": STRICT})


def responses():
    import openai

    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY)

    def send(**more):
        reply = client.responses.create(
            model="fake",
            instructions=SYSTEM,
            input=items,
            tools=[{"type": "function", **TOOL, "strict": False}],
            temperature=0.5,
            max_output_tokens=99,
            store=False,
            include=["reasoning.encrypted_content"],
            stream=stream,
            **more,
        )
        return list(reply)[-1].response if stream else reply

    picture = {"type": "input_image", "image_url": IMAGE_URL, "detail": "auto"}
    items = [{"role": "user", "content": [{"type": "input_text", "text": QUESTION}, picture]}]
    output = send().output
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": RESULT}
    items += [*output, result]
    send(tool_choice="none", text={"format": {"type": "json_schema", **STRICT}})


def messages():
    import anthropic

    client = anthropic.Anthropic(base_url=url, api_key=KEY)
    tool = {"name": TOOL["name"], "description": TOOL["description"]}

    def send(**more):
        more |= {
            "model": "fake",
            "max_tokens": 99,
            "system": SYSTEM,
            "messages": turns,
            "tools": [tool | {"input_schema": TOOL["parameters"]}],
            "stop_sequences": ["END"],
            "thinking": {"type": "adaptive"},
            "cache_control": {"type": "ephemeral"},
        }
        if not stream:
            return client.messages.create(**more)
        with client.messages.stream(**more) as events:
            return events.get_final_message()

    source = {"type": "base64", "media_type": "image/png", "data": IMAGE}
    content = [{"type": "text", "text": QUESTION}, {"type": "image", "source": source}]
    turns = [{"role": "user", "content": content}]
    blocks = send().content
    result = {"type": "tool_result", "tool_use_id": blocks[-1].id, "content": RESULT}
    turns += [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    answer = {"type": "json_schema", "schema": anthropic.transform_schema(SCHEMA)}
    send(tool_choice={"type": "none"}, output_config={"format": answer})


def ollama():
    import ollama

    client = ollama.Client(url, headers={"authorization": f"Bearer {KEY}"})
    options = {"temperature": 0.5, "num_predict": 99, "stop": ["END"], "num_ctx": 8192}

    def send(**more):
        reply = client.chat("fake", messages, options=options, stream=stream, **more)
        if not stream:
            return reply.message
        pieces = [chunk.message for chunk in reply]
        return ollama.Message(
            role="assistant",
            content="".join(piece.content for piece in pieces),
            thinking="".join(piece.thinking or "" for piece in pieces),
            tool_calls=[call for piece in pieces for call in piece.tool_calls or ()],
        )

    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": QUESTION, "images": [IMAGE]},
    ]
    reply = send(tools=[{"type": "function", "function": TOOL}])
    messages += [reply, {"role": "tool", "tool_name": TOOL["name"], "content": RESULT}]
    options["repeat_penalty"] = 1
    send(format=SCHEMA)


globals()[api]()
