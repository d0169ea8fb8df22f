"""The least that an MCP server with two tools can be. As a program, it serves standard input."""

import json
import sys


def answer(message):
    if "id" not in message:
        return None
    params = message.get("params", {})
    result = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "sums", "version": "1"},
        },
        "tools/list": {
            "tools": [{"name": name, "inputSchema": {"type": "object"}} for name in ("add", "drop")]
        },
        "tools/call": {"content": [{"type": "text", "text": f"{params.get('name')} was called"}]},
    }.get(message["method"])
    outcome = {"result": result} if result else {"error": {"code": -32601, "message": "Unknown"}}
    return {"jsonrpc": "2.0", "id": message["id"], **outcome}


if __name__ == "__main__":
    for line in sys.stdin:
        if reply := answer(json.loads(line)):
            print(json.dumps(reply), flush=True)
