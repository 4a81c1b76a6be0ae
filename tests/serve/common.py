import base64
import gc
import io

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image

from inference.cli.main import main
from inference.engine.session import Session

RED, BLUE, GREEN = "a red circle moves right", "a blue square moves up", "a green triangle moves down"
CHUNK, QUEUED, DONE = "video.chunk_metadata", "session.interaction.queued", "session.done"
quietly = pytest.mark.filterwarnings("ignore::inference.errors.MagiflowWarning")


def decoded(path):
    """The frames that ffmpeg plays from a file."""
    reader = imageio_ffmpeg.read_frames(path)
    width, height = next(reader)["size"]
    return np.stack([np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader])


def played(video, folder):
    (folder / "received.mp4").write_bytes(video)
    return decoded(folder / "received.mp4")


def repeated(record, output):
    """What `generate --like` writes: an mp4's frames, or a folder's lossless ones."""
    assert main(["generate", "--like", str(record), "-o", str(output)]) == 0
    if output.suffix:
        return decoded(output)
    return np.stack([np.asarray(Image.open(file)) for file in sorted(output.glob("*.png"))])


def image_file(side=40, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)).save(file, kind)
    return file.getvalue()


def reference_to(contents):
    return {"image_url": "data:image/png;base64," + base64.b64encode(contents).decode()}


def sessions_with_kv():
    """How many sessions and forks in this process still hold their K/V."""
    gc.collect()
    return sum(type(thing) is Session and bool(thing.sampler.store.history) for thing in gc.get_objects())
