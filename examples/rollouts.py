"""Tries every action in a copy of one snapshot, and goes on from the best. Needs `pip install mcp`.

The environment here is a number that should reach 10. It could be anything that a sandbox holds:
a repository with failing tests, a database, a running game.
"""

from __future__ import annotations

import asyncio
import os
from typing import Any

from mcp import Client, StdioServerParameters

SERVER = StdioServerParameters(command="cryobox", args=["mcp"], env=dict(os.environ))
ENVIRONMENT = """
position = 0

def step(action):
    global position
    position += action
    return -abs(10 - position)
"""
ACTIONS = [-1, 1, 4]
LABELS = {"experiment": f"rollouts-{os.getpid()}"}


async def call(client: Client, tool: str, **arguments: Any) -> Any:
    result = await client.call_tool(tool, arguments)
    if result.is_error:
        raise RuntimeError(result.content)
    return result.structured_content


async def rollout(client: Client, copy: str, action: int) -> tuple[int, str]:
    """Returns the reward, and the sandbox that earned it."""
    run = await call(client, "runCode", sandbox_id=copy, code=f"step({action})")
    return int(run["value"]), copy


async def main() -> None:
    async with Client(SERVER) as client:
        best = (await call(client, "createSandbox", metadata=LABELS))["sandbox_id"]
        await call(client, "runCode", sandbox_id=best, code=ENVIRONMENT)
        reward = -10
        while reward < 0:
            snapshot = (await call(client, "createSnapshot", sandbox_id=best))["snapshot_id"]
            await call(client, "killSandbox", metadata=LABELS)
            new = {"from_snapshot": snapshot, "count": len(ACTIONS), "metadata": LABELS}
            copies = (await call(client, "createSandbox", **new))["sandbox_ids"]
            rollouts = [rollout(client, copies[n], action) for n, action in enumerate(ACTIONS)]
            reward, best = max(await asyncio.gather(*rollouts))
            await call(client, "deleteSnapshot", snapshot_id=snapshot)
            print("best reward:", reward)
        print("reached", (await call(client, "runCode", sandbox_id=best, code="position"))["value"])
        await call(client, "killSandbox", metadata=LABELS)


if __name__ == "__main__":
    asyncio.run(main())
