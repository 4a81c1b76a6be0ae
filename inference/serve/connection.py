"""One client's socket. It keeps what goes out in order, and bounds what comes in and how long a client may dawdle."""

import asyncio
import json
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

from starlette.websockets import WebSocket, WebSocketDisconnect

from inference.errors import InputError, require
from inference.serve.limits import Limits
from inference.serve.messages import Message

NORMAL_CLOSE, REFUSED, FAILED = 1000, 1008, 1011


class Gone(Exception):
    """The client has left, or has stopped reading. Nothing more can be said to it."""


def failure(error: Exception) -> tuple[Message, int]:
    """Return the last message of a session that an error ends, and its closing code. A bug goes to the log."""
    if isinstance(error, InputError):
        return {"type": "error", "message": str(error)}, REFUSED
    logging.getLogger(__name__).error("A session failed.", exc_info=error)
    return {"type": "error", "message": "The session failed. The server's log has the reason."}, FAILED


class Connection:
    def __init__(self, socket: WebSocket, limits: Limits) -> None:
        self._socket, self._limits = socket, limits
        self._outbox: asyncio.Queue[Callable[[], Awaitable[None]] | None] = asyncio.Queue()
        self._arrivals: deque[float] = deque(maxlen=limits.messages_a_second)

    async def receive(self, longest: int) -> str | None:
        """Return the next frame's text, or None if it is binary. An `InputError` from here ends the session."""
        frame = await self._socket.receive()
        if frame["type"] == "websocket.disconnect":
            raise Gone
        now, rate = time.monotonic(), self._limits.messages_a_second
        require(
            len(self._arrivals) < rate or now - self._arrivals[0] >= 1,
            f"There were more than {rate} messages in a second. Send fewer.",
        )
        self._arrivals.append(now)
        size = len(frame.get("text") or frame.get("bytes") or "")
        require(size <= longest, f"A message has {size:,} characters, and the limit is {longest:,}. Send less.")
        return frame.get("text")

    def post(self, message: Message) -> None:
        """Send a message after all that was posted before it."""
        self.post_action(partial(self.send, message))

    def post_action(self, action: Callable[[], Awaitable[None]]) -> None:
        """Run something that sends, after all that was posted before it."""
        self._outbox.put_nowait(action)

    def post_end(self, message: Message, code: int) -> None:
        """Send the last message, and close the socket."""
        self.post(message)
        self.post_action(lambda: self._patiently(self._socket.close(code)))
        self._outbox.put_nowait(None)

    async def deliver(self) -> None:
        """Send what is posted, until the end."""
        try:
            while action := await self._outbox.get():
                await action()
        except Gone:
            raise
        except Exception as error:  # a chunk could not be encoded, so no later one may follow
            message, code = failure(error)
            await self.send(message)
            await self._patiently(self._socket.close(code))
            raise Gone from None

    async def send(self, frame: Message | bytes) -> None:
        if isinstance(frame, bytes):
            await self._patiently(self._socket.send_bytes(frame))
        else:
            await self._patiently(self._socket.send_text(json.dumps(frame)))

    async def _patiently(self, sending: Awaitable[None]) -> None:
        try:
            async with asyncio.timeout(self._limits.patience):
                await sending
        except (TimeoutError, WebSocketDisconnect, RuntimeError):  # the last is for a socket that is closed already
            raise Gone from None
