"""The page, driven in headless Chromium. The picture on screen is compared with the frames that it should be."""

import json
import re
import shutil

import numpy as np
import pytest

from inference.evaluation.metrics import psnr
from inference.serve.access import Access
from scripts.serve_client import Client
from tests.serve.common import CHUNK, RED, decoded, image_file, quietly, repeated

playwright = pytest.importorskip("playwright.sync_api", reason="needs the extra browser, and Chromium")
expect, CHROMIUM = playwright.expect, shutil.which("chromium")
pytestmark = [pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH"), pytest.mark.slow, quietly]

AWKWARD = '../a red <img src=x onerror="document.title=1"> circle $HOME `id` moves right'
PICTURE = """(video) => new Promise((resolve) => video.requestVideoFrameCallback((_, { mediaTime }) => {
    const canvas = new OffscreenCanvas(video.videoWidth, video.videoHeight).getContext("2d");
    canvas.drawImage(video, 0, 0);
    resolve([mediaTime, [...canvas.getImageData(0, 0, video.videoWidth, video.videoHeight).data]]);
}))"""


@pytest.fixture(scope="module")
def pipe(nano):
    return nano.variant("num_inference_steps=8", "fps=16")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser):
    """Opens a server's page. It may raise no error, and ask for nothing from elsewhere."""
    problems, pages = [], []

    def visit(server, query="", width=1280, theme="light"):
        page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=theme)
        pages.append(page)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: server.address in request.url or problems.append(request.url))
        page.goto(f"{server.address}/{query}")
        return page

    yield visit
    for page in pages:
        page.close()
    assert problems == []


def picture(page):
    """The number of the next frame that is presented, and its pixels."""
    seconds, pixels = page.locator("video").evaluate(PICTURE)
    return round(16 * seconds), np.array(pixels, np.uint8).reshape(64, 64, 4)[..., :3]


def showing(page):
    return page.locator("#timeline [data-state=showing] .text")


def download(page, folder, files=2):
    """Press Download, and return the mp4 once all the files are in the folder."""
    downloads = []
    page.on("download", lambda file: downloads.append(file))
    page.click("#download")
    for _ in range(600):
        if len(downloads) < files:
            page.wait_for_timeout(50)
    for file in downloads:
        file.save_as(folder / file.suggested_filename)
    [video] = folder.glob("*.mp4")
    return video


def test_start_steer_go_back_and_download(serve, pipe, visit, tmp_path):
    page, left, down = visit(serve(pipe)), RED.replace("right", "left"), RED.replace("right", "down")
    page.fill("#seed", "3")
    page.get_by_role("button", name=RED, exact=True).click()
    expect(showing(page)).to_have_text(RED)
    first_number, first_picture = picture(page)
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#timeline li").first).to_have_attribute("data-state", "waiting")
    expect(showing(page)).to_have_text(left)
    expect(page.locator("#figures")).to_have_text(re.compile(r"made, 16 played.*\d\.\d s.*\d kB", re.S))
    expect(page.locator("#settings")).to_contain_text("64×64 · 8 steps · cpu · seed 3")
    time = page.locator("#timeline time").first.inner_text()

    page.get_by_role("button", name=f"Go back to: {left}").click()
    expect(page.locator("#returning")).to_contain_text(f"Back at {time}")
    page.keyboard.press("ArrowDown")
    expect(showing(page)).to_have_text(down)
    # The chunks that were in flight are played first, so the frame that was held must not count as the new prompt's.
    assert float(page.locator("#timeline li").first.get_attribute("data-delay")) > 0.5
    expect(page.locator("#timeline .text")).to_have_text([down, RED])
    expect(page.locator("#timeline time").first).to_have_text(time)
    at = round(16 * float(time.partition(":")[2]))
    while (later := picture(page))[0] < at + 10:
        pass
    page.click("#stop")
    expect(page.locator("#status")).to_contain_text("Stopped.")

    video = download(page, tmp_path)
    frames = decoded(video)
    assert np.array_equal(frames, repeated(f"{video}.json", tmp_path / "again.mp4"))
    abandoned = pipe([(0, RED), (at / 16, left)], seed=3, num_frames=later[0] + 1, endless=True).frames
    assert psnr(first_picture[None], frames[None, first_number]) > 30
    assert psnr(later[1][None], frames[None, later[0]]) > 30 > psnr(later[1][None], abandoned[-1:])


def test_going_back_to_the_start_leaves_nothing_of_the_old_path(serve, pipe, visit, tmp_path):
    page, up = visit(serve(pipe)), RED.replace("right", "up")
    page.get_by_role("button", name=RED, exact=True).click()
    expect(showing(page)).to_have_text(RED)
    page.get_by_role("button", name=f"Go back to: {RED}").click()
    page.fill("#prompt", up)
    page.keyboard.press("Enter")
    expect(showing(page)).to_have_text(up)
    video = download(page, tmp_path)
    assert video.name.startswith("magiflow-a-red-circle-moves-up-")
    assert [cue["text"] for cue in json.loads(video.with_suffix(".mp4.json").read_text())["prompts"]] == [up]


def test_after_a_lost_connection_the_video_is_kept_and_its_prompt_stays_text(serve, pipe, visit, tmp_path):
    server = serve(pipe)
    page = visit(server, width=360, theme="dark")
    page.set_input_files("#image", {"name": "mine.png", "mimeType": "image/png", "buffer": image_file()})
    page.fill("#prompt", AWKWARD)
    page.keyboard.press("Enter")
    expect(showing(page)).to_have_text(AWKWARD)
    expect(page.locator("#unknown")).to_contain_text("does not know “img")
    number, on_screen = picture(page)
    for connection in list(server._web.server_state.connections):
        connection.loop.call_soon_threadsafe(connection.transport.abort)
    expect(page.locator("#status")).to_have_text("The connection was lost. What was made can be downloaded.")
    server.stop()

    video = download(page, tmp_path, files=3)
    assert re.fullmatch(r"magiflow-a-red-img-src-x-[a-z0-9-]+\.mp4", video.name)
    assert json.loads(video.with_suffix(".mp4.json").read_text())["prompt"] == AWKWARD
    assert np.array_equal(decoded(video), repeated(f"{video}.json", tmp_path / "again.mp4"))
    assert np.abs(on_screen.mean(2) - decoded(video)[number].mean(2)).mean() < 8
    assert (page.title(), page.locator("img").count()) == ("magiflow", 0)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.locator("#timeline").scroll_into_view_if_needed()
    expect(page.locator("video")).to_be_in_viewport(ratio=0.95)
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 21, 27)"


def test_the_page_says_when_it_is_loading_waiting_refused_or_full(serve, pipe, visit):
    token = "a-secret-of-some-length"
    server = serve(pipe, Access(port=0, token=token), warm=False, viewers=1, stored_bytes=1, image_bytes=1000)
    expect(visit(server).locator("body")).to_contain_text("needs its token")
    page = visit(server, f"?token={token}")
    status = page.locator("#status")
    expect(status).to_have_text("The model is loading…")
    server.model.warm_up(chunks=1)
    expect(status).to_contain_text("Ready")
    for contents, place, complaint in (
        (image_file(), "#problem", "the limit is 1 kB"),
        (b"no image", "#status", "Refused. The image cannot be read"),
    ):
        page.set_input_files("#image", {"name": "mine.png", "mimeType": "image/png", "buffer": contents})
        page.click("#send")
        expect(page.locator(place)).to_contain_text(complaint)
    page.set_input_files("#image", [])
    with Client(server.port, f"?token={token}") as other:
        other.send("start", prompt=RED)
        other.until(CHUNK)
        page.click("#send")
        expect(status).to_have_text("Waiting. The server has no room for another viewer. You are number 1 in line.")
    expect(status).to_contain_text("Stopped, because the page keeps at most")
    expect(page.locator("#download")).to_be_enabled()
