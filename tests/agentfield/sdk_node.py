"""A node of the official SDK: python sdk_node.py CONTROL_PLANE_URL PORT.

Left to itself, the SDK looks for its own address on cloud metadata hosts and through an outward
socket. Both are turned off here, and the process is refused any address but loopback.
"""

import os
import sys


def loopback_only(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.bind"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else "127.0.0.1"
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1", "localhost", "::1"):
        raise PermissionError(f"{event} to {host!r} is not allowed in a test.")


def main(server, port):
    sys.addaudithook(loopback_only)
    os.environ["AGENTFIELD_DISABLE_IP_DETECTION"] = "1"
    import agentfield.agent

    agentfield.agent._detect_local_ip = lambda: None
    app = agentfield.Agent(
        "shop",
        agentfield_server=server,
        callback_url=f"http://127.0.0.1:{port}",
        api_key="the-key",
        enable_did=False,
        vc_enabled=False,
    )

    @app.skill(tags=["math"])
    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        return a + b

    @app.reasoner(tags=["sales"])
    async def order(item: str) -> dict:
        """Orders an item."""
        found = app.discover(tags=["stock"], include_input_schema=True, include_output_schema=True)
        [depot] = [node for node in found.json.capabilities if node.skills]
        left = await app.call(f"{depot.agent_id}.{depot.skills[0].id}", item=item)
        await app.client.request_approval(app.ctx.execution_id, "a1", "/review/a1")
        approval = await app.client.wait_for_approval(app.ctx.execution_id, poll_interval=0.05)
        return {"left": left, "approval": approval.status}

    @app.reasoner()
    async def relay(target: str) -> dict:
        """Calls another node."""
        try:
            return {"got": await app.call(target)}
        except Exception as error:
            return {"problem": str(error)}

    app.serve(host="127.0.0.1", port=port)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
