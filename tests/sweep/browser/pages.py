"""Helpers for reading the report in a browser."""

from urllib.parse import parse_qsl

import numpy as np

from inference.cli.main import main
from inference.media.writer import encode_mp4

AWKWARD = "a 'red' \"circle\" $HOME `id` 5%_x <b>moves</b> </script> right"
SMALL = ("num_inference_steps=8", "device=cpu")
LEVELS = 5
"""In the numbered videos, frame n is a grey of 5 n."""
FRAMES_SHOWN = f"""[...document.querySelectorAll("canvas")].map(
    (canvas) => Math.round(canvas.getContext("2d").getImageData(8, 8, 1, 1).data[1] / {LEVELS}))"""


def settled(page):
    page.wait_for_selector("#panes[aria-busy=false]")
    return page


def column(page, title):
    return page.locator(f'.summary td[data-title="{title}"] .value').all_inner_texts()


def address(page):
    return dict(parse_qsl(page.evaluate("location.hash")[1:]))


def numbered_video(length, width=640):
    greys = (LEVELS * np.arange(length) % 255).astype(np.uint8)
    return encode_mp4(np.broadcast_to(greys[:, None, None, None], (length, 180, width, 3)), 24)


def reported(folder):
    assert main(["report", str(folder)]) == 0
    return folder


def labels(page):
    return page.locator(".summary tbody th code").all_inner_texts()
