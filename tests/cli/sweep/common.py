"""A small sweep of nano, and ways to read its folder."""

from bs4 import BeautifulSoup

from inference.cli.main import main

PLAIN = "a red circle moves right"
AWKWARD = '=a "blue", square # ${x} </script><script>alert(1)</script> {{ 7*7 }} é'
SMALL = ("num_frames=16", "num_inference_steps=8", "device=cpu")
GRID = ("reuse=none,flowcache", "reuse.threshold=9", "reuse.warmup_steps=1")
METHOD = "reuse=flowcache reuse.threshold=9 reuse.warmup_steps=1"


def sweep(folder, *arguments, prompts=(PLAIN,)):
    file = folder.parent / "prompts.txt"
    file.write_bytes(("\ufeff" + "\r\n\r\n".join(prompts) + "\r\n").encode())
    return main(["sweep", "--prompts", str(file), "-o", str(folder), *SMALL, *arguments])


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("videos/*/*.mp4")}


def page(folder):
    return BeautifulSoup((folder / "report.html").read_text("utf-8"), "html.parser")
