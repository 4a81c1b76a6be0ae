"""Shows a session's picture to other windows, such as a projector's. Only those who know its channel's key see it."""

import asyncio
from contextlib import suppress

from inference.errors import InputError
from inference.serve.connection import REFUSED, Connection, Ending, Gone
from inference.serve.messages import Message, channel_key

UNSENT_CHUNKS = 2
"""A window that falls further behind misses chunks. It never holds up the session."""

Relayed = tuple[Message, bytes]


class Channels:
    """A channel shows the session that was last started with its key. It keeps no video."""

    def __init__(self) -> None:
        self._sessions: dict[str, str] = {}
        self._windows: dict[asyncio.Queue[Relayed], str] = {}
        """The chunks that wait for each window, and the key of the channel that it watches."""

    def claim(self, key: str, session: str) -> None:
        self._sessions[key] = session

    def release(self, session: str) -> None:
        self._sessions = {key: owner for key, owner in self._sessions.items() if owner != session}

    def post(self, key: str, metadata: Message, media: bytes) -> None:
        """Pass on a chunk. Its media must have the mp4's header, since a window may have just come."""
        if self._sessions.get(key) == metadata["request_id"]:
            for window, watched in self._windows.items():
                if watched == key and not window.full():
                    window.put_nowait((metadata, media))

    async def show(self, key: str, connection: Connection) -> None:
        """Send a channel's chunks to one window, until it leaves or speaks."""
        try:
            channel_key("channel", key)
        except InputError as error:
            return await connection.end(Ending({"type": "error", "message": str(error)}, REFUSED))
        window: asyncio.Queue[Relayed] = asyncio.Queue(UNSENT_CHUNKS)

        async def relay() -> None:
            with suppress(Gone):
                while True:
                    for frame in await window.get():
                        await connection.send(frame)

        async def listen() -> None:
            with suppress(Gone, InputError):
                await connection.receive(longest=0)

        self._windows[window] = key
        parts = [asyncio.create_task(part()) for part in (relay, listen)]
        try:
            await asyncio.wait(parts, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for part in parts:
                part.cancel()
            del self._windows[window]
