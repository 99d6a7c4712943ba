"""`nestrl serve`: a student behind OpenAI's chat API. Every error has OpenAI's shape."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import SecretStr
from starlette.exceptions import HTTPException

from nestrl.rollouts.batcher import Batcher
from nestrl.serving.chat import ChatRequest, completion, events
from nestrl.serving.predictor import Predictor
from nestrl.serving.server import is_secret, require_loopback, url_of
from nestrl.store.keys import find_key, is_loopback
from nestrl.types.errors import Fault, UserError
from nestrl.types.records import Json

KEY_NAME = "NESTRL_API_KEY"
MAX_BODY_BYTES = 1_000_000
MAX_WAITING = 1024
_CODES = {
    401: "invalid_api_key",
    403: "forbidden_host",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    502: "tool_outage",
}


def key_for(host: str) -> SecretStr | None:
    """The key that clients must send. Only a server on loopback may go without one."""
    key = find_key(KEY_NAME)
    if key is None and not is_loopback(url_of(host)):
        raise UserError(
            f"--host {host}: others could reach it, so it needs a key; "
            f"export {KEY_NAME}, or add the line {KEY_NAME}=... to ./.env"
        )
    return key


def chat_app(predictor: Predictor, key: SecretStr | None, say: Callable[[str], None]) -> FastAPI:
    """The routes. `say` hears why a request failed, and never gets a header or a prompt."""

    async def admit(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if key is None:
            refusal = f"with no key, Host and Origin must be loopback; set {KEY_NAME}"
            require_loopback(request, refusal)
        elif scheme.lower() != "bearer" or not is_secret(given.strip(), key.get_secret_value()):
            refusal = f"wrong or missing key; send the server's {KEY_NAME} as a bearer key"
            raise HTTPException(401, refusal, {"WWW-Authenticate": "Bearer"})

    errors = (HTTPException, UserError, Exception)
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(errors, _error))
    api = APIRouter(prefix="/v1", dependencies=[Depends(admit)])
    batcher, started = Batcher(predictor.answer), int(time.time())
    model = {"id": predictor.name, "object": "model", "created": started, "owned_by": "nestrl"}

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok", "waiting": len(batcher.waiting)}

    @api.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [model]}

    @api.get("/models/{name:path}")
    async def one_model(name: str) -> Json:
        if name != predictor.name:
            raise HTTPException(404, f"no such model; this server has {predictor.name}")
        return model

    @api.post("/chat/completions")
    async def chat(request: Request) -> Response:
        asked = ChatRequest.read(await _body(request))
        question = await asyncio.to_thread(asked.question, predictor)
        if len(batcher.waiting) >= MAX_WAITING:
            raise HTTPException(429, f"{MAX_WAITING:,} requests are waiting; try again later")
        # A stream starts only once the answer is known, so an outage is still an HTTP error.
        rollout = await batcher.ask(question)
        if isinstance(rollout, Exception):
            say(f"a request failed: {type(rollout).__name__}: {rollout}")
            if isinstance(rollout, Fault):
                raise HTTPException(502, "a tool's service failed; the server's log has the cause")
            raise HTTPException(500, "the student failed; the server's log has the cause")
        asked.require_uncut(rollout.transcript.answer or "", predictor)
        whole = completion(asked, rollout, predictor)
        if asked.stream:
            return StreamingResponse(events(asked, whole), media_type="text/event-stream")
        return JSONResponse(whole)

    @api.post("/{route:path}")
    async def other_route() -> None:
        raise HTTPException(404, "no such route; the student answers at /v1/chat/completions")

    app.include_router(api)
    return app


async def _body(request: Request) -> bytes:
    """The request's body. A server that is stopping does not wait for a half-sent one."""
    body = bytearray()
    while True:
        with suppress(TimeoutError):
            part = await asyncio.wait_for(request.receive(), timeout=0.2)
            body += part.get("body", b"")
            if len(body) > MAX_BODY_BYTES:
                raise HTTPException(413, f"the request is over {MAX_BODY_BYTES:,} bytes; send less")
            if not part.get("more_body"):
                return bytes(body)
        if request.app.state.server.should_exit:
            raise HTTPException(503, "the server is stopping; send the request again later")


async def _error(request: Request, error: Exception) -> Response:
    failure = HTTPException(400, str(error)) if isinstance(error, UserError) else error
    if not isinstance(failure, HTTPException):
        failure = HTTPException(500, "the server failed; its log has the cause")
    status = failure.status_code
    kind = "server_error" if status >= 500 else "invalid_request_error"
    body = {"message": failure.detail, "type": kind, "param": None, "code": _CODES.get(status)}
    # OpenAI's clients would ask twice more, and the user's tools would run each time.
    final = {"x-should-retry": "false"} if status in (500, 502) else {}
    return JSONResponse({"error": body}, status, {**(failure.headers or {}), **final})
