import asyncio
import traceback

import pytest

from crewai_py.net import NetError, request
from tests.support.server import Response, eventually


async def fetch(url, method="GET", **options):
    async with request(method, url, **options) as response:
        response.body = await response.read()
    return response


def get(url, method="GET", **options):
    return asyncio.run(fetch(url, method, **options))


def failure(reason, url, **options):
    with pytest.raises(NetError) as caught:
        get(url, **options)
    assert caught.value.reason == reason
    return caught.value


async def all_closed(server):
    """Asked inside the loop, since its shutdown would close everything anyway."""
    return await asyncio.to_thread(eventually, lambda: server.open_connections == 0)


def redirect(location, status=302):
    return Response(status, headers={"Location": location})


def everything_in(error):
    """The text of an error and of all that it is chained to, suppressed or not."""
    if error is None:
        return ""
    text = repr(error) + "".join(traceback.format_exception_only(error))
    return text + everything_in(error.__cause__) + everything_in(error.__context__)
