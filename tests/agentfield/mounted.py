"""A node in FastAPI, under uvicorn: python -m tests.agentfield.mounted CONTROL_PLANE_URL PORT."""

import sys

from crewai_py.integrations.agentfield import AgentFieldNode

if __name__ == "__main__":
    import uvicorn
    from fastapi import FastAPI

    server, port = sys.argv[1:]
    node = AgentFieldNode("shop", server, callback_url=f"http://127.0.0.1:{port}/node")

    @node.reasoner
    async def think() -> str:
        await node.request_approval_async("a1")
        return (await node.wait_for_approval_async()).status

    site = FastAPI(lifespan=node.lifespan)
    site.mount("/node", node)
    uvicorn.run(site, host="127.0.0.1", port=int(port))
