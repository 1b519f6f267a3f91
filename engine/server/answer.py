"""Answers one request for completions, for as long as its client listens."""

import asyncio
from collections.abc import Iterable

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from transom.engine.server.bodies import Body
from transom.engine.server.dispatcher import Dispatcher
from transom.engine.server.errors import ApiError
from transom.engine.server.exchange import Exchange
from transom.engine.server.replies import Json, Reply
from transom.engine.tokenizer import Tokenizer

CLIENT_LEFT = 499  # As in nginx's logs. It is counted and never sent.
# The last asks nginx not to collect the chunks.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Answer(Response):
    """The engine works on the request only inside `__call__`, so that no way out of it leaves a sequence running.

    A server may drop what is sent to a closed connection without a word, so the client's leaving is watched
    for, whether the answer streams or not.
    """

    def __init__(self, body: Body, reply_type: type[Reply], dispatcher: Dispatcher, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._request = body
        self._reply_type = reply_type
        self._dispatcher = dispatcher
        self._tokenizer = tokenizer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._dispatcher.running(self._request) as exchange:
            reply = self._reply_type(self._request, exchange, self._tokenizer)
            watch = asyncio.create_task(_watch(receive, exchange))
            try:
                if self._request.stream:
                    status = await _stream(exchange, reply, send)
                else:
                    await exchange.ended()
                    answers = await exchange.news()
                    # Log-probabilities can make it large.
                    data = await asyncio.to_thread(lambda: to_json(reply.whole(answers)))
                    await Response(data, media_type="application/json")(scope, receive, send)
                    status = 200
            finally:
                watch.cancel()
        self._dispatcher.metrics.requests.labels(status).inc()


async def _watch(receive: Receive, exchange: Exchange) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    exchange.fail(ApiError(CLIENT_LEFT, "the client has left"))


async def _stream(exchange: Exchange, reply: Reply, send: Send) -> int:
    """Returns the status that the request would have had if it had not begun with 200."""

    async def write(data: bytes, *, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": data, "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        await exchange.scored()
        if openings := reply.openings():
            await write(_events(map(reply.chunk, openings)))
        while deltas := await exchange.news():
            await write(_events(reply.chunk(reply.choice(delta)) for delta in deltas))
    except ApiError as error:
        await write(_events([error.body()]), more=False)
        return error.status
    await write(_events(reply.closing_chunks()) + b"data: [DONE]\n\n", more=False)
    return 200


def _events(chunks: Iterable[Json]) -> bytes:
    # In ASCII, since some clients split a stream into lines at U+2028 and U+0085 too.
    return b"".join(b"data: %b\n\n" % to_json(chunk, ensure_ascii=True) for chunk in chunks)
