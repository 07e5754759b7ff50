"""What listens on a study's address. The SuperLink behind it listens on loopback only.

A SuperLink serves its sites and takes apps on one and the same port, and its sites run whatever app it sends. So this
passes on nothing but a site's requests, and those only under a site's key. The SuperLink checks their signatures.
"""

import json
import os
import re

import httpx
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_OF_ONE_CONNECTION = {"connection", "content-encoding", "content-length", "host", "transfer-encoding"}


def app() -> Starlette:
    """For uvicorn. With no keys, the address is on loopback itself."""
    keys = json.loads(os.environ["SAMESTEP_SITE_KEYS"])
    link = httpx.AsyncClient(base_url=os.environ["SAMESTEP_SUPERLINK"], timeout=None, trust_env=False)

    async def forward(request: Request) -> Response:
        is_a_site = not keys or request.headers.get(FLEET_HTTP_PUBLIC_KEY_HEADER) in keys
        if not (is_a_site and re.fullmatch(r"[a-z-]+", action := request.path_params["action"])):
            # A SuperNode ends at a 401, so that its site says so. After a 403 it would stay, idle.
            return Response("This key is not among the server's federation.flower.site_keys.", 401)
        if keys and action.endswith("register-node"):
            return Response("The server registers its sites itself.", 403)
        headers = {name: value for name, value in request.headers.items() if name not in _OF_ONE_CONNECTION}
        reply = await link.post(f"/v1/fleet/{action}", content=await request.body(), headers=headers)
        headers = {name: value for name, value in reply.headers.items() if name not in _OF_ONE_CONNECTION}
        return Response(reply.content, reply.status_code, headers)

    return Starlette(routes=[Route("/v1/fleet/{action}", forward, methods=["POST"])])
