"""The frames that a client sends to be restyled. They are held only until their chunk begins."""

import asyncio
from collections import deque
from collections.abc import Iterator

import numpy as np
from PIL import Image

from inference.core.settings import Settings
from inference.errors import InputError, require
from inference.media.footage import Footage
from inference.serve.limits import Limits
from inference.serve.messages import open_picture

QUEUED_CHUNKS = 2


def _until_empty(queue: deque) -> Iterator:
    while queue:
        yield queue.popleft()


class Feed:
    """A bounded queue from one client's socket to its session. A camera's oldest frames make way for new ones."""

    def __init__(self, is_camera: bool, own: Settings, limits: Limits) -> None:
        self._is_camera, self._limits = is_camera, limits
        self.capacity = QUEUED_CHUNKS * own.geometry.chunk_pixel_frames
        self._queue: deque[tuple[int, bytes]] = deque(maxlen=self.capacity)
        """The frames as they came, each with its number."""
        self._received, self._has_ended = 0, False
        self._news = asyncio.Event()
        self._opened: deque[Image.Image] = deque()
        self._fitted: Iterator[np.ndarray] | None = None
        self._ready: deque[np.ndarray] = deque()
        self._numbers: deque[int] = deque()
        """The numbers of the frames that the session has been given, and has not yet shown."""
        self.problem: str | None = None
        """If the frames have ended for another reason than the client's word, this says which."""

    def frames(self) -> Iterator[np.ndarray]:
        """Return the session's source. It ends if it is read further than `supply` has provided."""
        return _until_empty(self._ready)

    def add(self, contents: bytes) -> None:
        has_room = self._is_camera or len(self._queue) < self.capacity
        require(has_room, f"More than {self.capacity} frames are waiting. Send the next when a chunk has come.")
        if not self._has_ended:
            self._queue.append((self._received, contents))
            self._received += 1
            self._news.set()

    def end(self, problem: str | None = None) -> None:
        self._has_ended, self.problem = True, problem or self.problem
        self._news.set()

    async def supply(self, count: int, settings: Settings) -> bool:
        """Wait for so many frames and make them ready, or for fewer at the end. Return whether there ever was one."""
        patience = self._limits.patience
        while len(self._queue) < count and not self._has_ended:
            self._news.clear()
            try:
                async with asyncio.timeout(patience):
                    await self._news.wait()
            except TimeoutError:
                self.end(f"No frame came for {patience:g} s, so the video ends here.")
        if problem := await asyncio.to_thread(self._decode, self._choose(count), settings):
            self._queue.clear()
            self.end(problem)
        return self._fitted is not None

    def _choose(self, count: int) -> list[tuple[int, bytes]]:
        """Take a file's next frames. Of a camera's, take some evenly from all that wait, up to the newest."""
        waiting, count = len(self._queue), min(count, len(self._queue))
        if not self._is_camera or not count:
            return [self._queue.popleft() for _ in range(count)]
        chosen = [self._queue[(index + 1) * waiting // count - 1] for index in range(count)]
        self._queue.clear()
        return chosen

    def _decode(self, chosen: list[tuple[int, bytes]], settings: Settings) -> str | None:
        """Make frames ready at the video's size, so that the model's thread need not. Return what stopped that."""
        limits = self._limits
        for number, contents in chosen:
            try:
                self._opened.append(open_picture(contents, limits.frame_bytes, limits.frame_pixels))
                if self._fitted is None:
                    size = settings.height, settings.width
                    self._fitted = Footage.open(_until_empty(self._opened), *size, settings.fps, settings.fit).frames()
                self._ready.append(next(self._fitted))
            except InputError as error:
                return f"Frame {number} of the source is refused, so the video ends here. {str(error).rstrip('.')}."
            self._numbers.append(number)
        return None

    def shown(self, count: int) -> list[int]:
        """Return the numbers of the frames from which the video's next so many were made."""
        return [self._numbers.popleft() for _ in range(count)]
