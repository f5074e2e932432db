"""Carries a job's output to its client, for as long as the client is there."""

import asyncio

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pyweb.server.api.failures import ApiError, as_api_error
from pyweb.server.api.runner import Job, shutting_down

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]


class Relay(Response):
    """Nothing is sent before there is a first event or an outcome, so that an early error has its own status."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # With the body read, all that is left to receive is word that the client has gone.
        gone = asyncio.ensure_future(receive())
        gone.add_done_callback(lambda _: self._job.outcome.cancel())
        try:
            if (first := await self._job.events.get()) is not None:
                await self._stream(first, send)
            elif failure := self._failure():
                await failure.response()(scope, receive, send)
            else:
                await Response(self._job.outcome.result(), media_type="application/json")(scope, receive, send)
        finally:
            gone.cancel()

    async def _stream(self, event: str | None, send: Send) -> None:
        async def send_event(data: str, more: bool) -> None:
            await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        while event is not None:
            await send_event(event, more=True)
            await asyncio.sleep(0)  # A backlog must not keep the loop from other clients, or from a lost connection.
            event = await self._job.events.get()
        failure = self._failure()
        await send_event(failure.json() if failure else "[DONE]", more=False)

    def _failure(self) -> ApiError | None:
        if self._job.outcome.cancelled():
            return shutting_down()  # The only other cause leaves nobody to tell.
        error = self._job.outcome.exception()
        return as_api_error(error) if error else None
