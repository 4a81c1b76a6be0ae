"""A viewer's cues, from their arrival until the session has them."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from inference.errors import InputError, require
from inference.serve.house import House
from inference.serve.messages import Interaction, Message
from inference.serve.take import Take

Post = Callable[[Message], None]


class Steering:
    """Encodes prompts while chunks are made, and gives all that are ready in the next gap between two chunks.

    So the newest of several quick prompts takes over at the next chunk, and the others take no chunk of their own.
    """

    def __init__(self, house: House, request_id: str, post: Post) -> None:
        self._house, self._limits, self._request_id = house, house.model.limits, request_id
        self._post = post
        self.between_chunks, self.went_back = asyncio.Lock(), asyncio.Event()
        self._arrived: asyncio.Queue[Interaction] = asyncio.Queue(self._limits.waiting_prompts)
        self._encoded: asyncio.Queue[Interaction] = asyncio.Queue(self._limits.waiting_prompts)

    def add(self, interaction: Interaction) -> None:
        try:
            self._arrived.put_nowait(interaction)
        except asyncio.QueueFull:
            self._refuse(interaction, "Too many prompts are waiting. Send the next when one has been queued.")

    async def settled(self) -> None:
        """Wait until every cue so far has been given or refused."""
        await self._arrived.join()

    def _refuse(self, interaction: Interaction, reason: str) -> None:
        self._post({"type": "error", "message": reason, "event_id": interaction.event_id})

    def _tell(self, kind: str, **fields: object) -> None:
        self._post({"type": kind, "request_id": self._request_id, **fields})

    async def encode_all(self, take: Take) -> NoReturn:
        characters, most = 0, self._limits.video_characters
        is_full = f"This session's prompts have reached {most:,} characters. Start a new one."
        while True:
            interaction = await self._arrived.get()
            characters += len(interaction.prompt or "") + len(interaction.event_id)
            try:
                require(characters <= most, is_full)
                await asyncio.get_running_loop().run_in_executor(self._house.prompts, take.prepare, interaction)
            except InputError as error:
                self._refuse(interaction, self._house.explain(error))
                self._arrived.task_done()
            else:
                await self._encoded.put(interaction)

    async def give_all(self, take: Take) -> NoReturn:
        while True:
            first = await self._encoded.get()
            async with self.between_chunks:
                for interaction in [first, *(self._encoded.get_nowait() for _ in range(self._encoded.qsize()))]:
                    try:
                        await self._give(take, interaction)
                    except InputError as error:
                        self._refuse(interaction, self._house.explain(error))
                    self._arrived.task_done()

    async def _give(self, take: Take, interaction: Interaction) -> None:
        seconds = await asyncio.to_thread(take.steer, interaction)
        if interaction.instead_of is not None:
            self.went_back.set()
            place = {"chunks": take.chunks, "num_frames": take.frames, "record": await asyncio.to_thread(take.record)}
            self._tell("session.rewound", event_id=interaction.instead_of, **place)
        queued = {"event_id": interaction.event_id, "seconds": seconds, "returnable_event_ids": take.returnable}
        self._tell("session.interaction.queued", **queued)
