"""The report, driven in headless Chromium."""

import functools
import http.server
import io
import shlex
import shutil
import sys
import threading
import types

import imageio.v3 as iio
import numpy as np
import pytest

from inference.cli.main import main
from inference.evaluation.metrics import psnr
from inference.media.writer import encode_mp4
from inference.sweep import grid, load_results, summarise
from inference.sweep.report import outputs
from tests.sweep.written import AWKWARD_LABEL, PROMPTS, write_sweep

playwright = pytest.importorskip("playwright.sync_api", reason="needs the extra browser, and Chromium")
expect, CHROMIUM = playwright.expect, shutil.which("chromium")
pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH"),
    pytest.mark.filterwarnings("ignore::inference.errors.MagiflowWarning"),
]

AWKWARD = "a 'red' \"circle\" $HOME `id` 5%_x <b>moves</b> </script> right"
SMALL = ("num_inference_steps=8", "device=cpu")
LEVELS = 5
"""In the numbered videos, frame n is a grey of 5 n."""
FRAMES_SHOWN = f"""[...document.querySelectorAll("canvas")].map(
    (canvas) => Math.round(canvas.getContext("2d").getImageData(8, 8, 1, 1).data[1] / {LEVELS}))"""


@pytest.fixture(scope="module", autouse=True)
def _quickly():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grid, "compose", functools.cache(grid.compose))
        patch.setattr(outputs, "plot_files", lambda *args: {})
        yield


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("pages")


@pytest.fixture(scope="module")
def server(home):
    """As `python -m http.server`, which has no Range requests."""

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=home)) as served:
        threading.Thread(target=served.serve_forever).start()
        yield f"http://127.0.0.1:{served.server_port}"
        served.shutdown()


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser, server, home):
    """Opens a folder's page. It may raise no error, and ask for nothing outside the folder."""
    problems, contexts = [], []

    def visit(folder, served=True, width=1280, theme="light"):
        base = f"{server}/{folder.name}/" if served else f"{folder.as_uri()}/"
        contexts.append(browser.new_context(viewport={"width": width, "height": 800}, color_scheme=theme))
        contexts[-1].grant_permissions(["clipboard-read", "clipboard-write"])
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda sent: sent.url.startswith((base, "blob:", "data:")) or problems.append(sent.url))
        page.goto(f"{base}report.html")
        return settled(page)

    yield visit
    for context in contexts:
        context.close()
    assert problems == []


def settled(page):
    page.wait_for_selector("#panes[aria-busy=false]")
    return page


def column(page, title):
    return page.locator(f'.summary td[data-title="{title}"] .value').all_inner_texts()


def labels(page):
    return page.locator(".summary tbody th code").all_inner_texts()


@pytest.fixture(scope="module")
def numbered(home):
    frames = np.broadcast_to(LEVELS * np.arange(48, dtype=np.uint8)[:, None, None, None], (48, 180, 640, 3))
    assert main(["report", str(write_sweep(home / "numbered", video=encode_mp4(frames, 24)))]) == 0
    return home / "numbered"


@pytest.fixture(scope="module")
def reuse(home):
    """Its user's metric fails on one video."""

    def fussy(frames, reference, prompt):
        if prompt == AWKWARD and (frames != reference).any() and not failed:
            failed.append(prompt)
            raise RuntimeError("<b>no light</b>")
        return 1

    failed = []
    (home / "prompts.txt").write_text(f"a blue square moves up\n{AWKWARD}")
    arguments = ["--prompts", str(home / "prompts.txt"), "-o", str(home / "reuse"), "--metric", "mine.fussy"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "mine", types.SimpleNamespace(fussy=fussy))
        assert main(["sweep", *arguments, *SMALL, "num_frames=16", "reuse=forecast", "reuse.plan=[1,1,1,1]"]) == 2
    return home / "reuse"


@pytest.fixture(scope="module")
def kv(home):
    assert main(["sweep", "--recall", "1", "-o", str(home / "kv"), *SMALL, "kv=novelty"]) == 0
    return home / "kv"


def test_a_reuse_sweep_opens_with_its_conclusion_and_numbers(visit, reuse):
    page, summary = visit(reuse, served=False), summarise(load_results(reuse))
    expect(page.locator(".conclusion")).to_be_in_viewport()
    expect(page.locator(".conclusion li")).to_contain_text(f"PSNR is {summary['psnr'][1]:.1f} dB")
    expect(page.locator(".conclusion li")).to_contain_text("num_inference_steps=4")
    assert labels(page) == list(summary["setting"])
    assert column(page, "PSNR (dB)") == [f"{value:.1f}" for value in summary["psnr"][1:]]
    assert column(page, "Gain")[1] == f"{summary['gain'][1]:+.1f}".replace("-", "−")
    expect(page.locator(".plot").first).to_contain_text("4 steps")
    assert page.locator("#panes figcaption code").all_inner_texts() == labels(page)


def test_a_copied_command_gives_the_scored_frames(visit, reuse, tmp_path):
    page, results = visit(reuse), load_results(reuse).query("prompt == @AWKWARD")
    page.select_option("#case", results["case"].iloc[0])
    expect(page.locator("#prompt")).to_have_text(AWKWARD)
    page.click("#copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    _, *arguments = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert arguments[:2] == ["generate", AWKWARD]
    assert main([*arguments, "-o", f"{tmp_path}/again/"]) == 0
    frames = np.stack([iio.imread(path) for path in sorted(tmp_path.glob("again/*.png"))])
    reference = np.load((reuse / results["video"].iloc[0]).with_suffix(".npz"))["frames"]
    assert psnr(frames, reference) == results["psnr"].iloc[1]


def test_a_failed_video_is_listed_and_says_why_in_the_player(visit, reuse):
    page = visit(reuse)
    page.get_by_text("1 of them failed").click()
    expect(page.locator("#failures li")).to_be_in_viewport()
    expect(page.locator("#failures li")).to_contain_text(AWKWARD)
    expect(page.locator(".summary")).to_contain_text("1 of 2 videos")
    page.select_option("#case", load_results(reuse).query("status == 'failed'")["case"].item())
    expect(page.locator(".own .problem")).to_have_text("The metric fussy failed. RuntimeError: <b>no light</b>")


def test_a_kv_sweep_shows_recall_bytes_seconds_and_kept_tokens(visit, kv):
    page, results = visit(kv), load_results(kv)
    expect(page.locator(".conclusion h2")).to_contain_text("By Recall")
    expect(page.locator(".conclusion li")).to_contain_text("kv=window kv.budget=1 (the same KV bytes)")
    assert column(page, "Recall") == [f"{value:.0%}" for value in results["recall"]]
    assert column(page, "KV bytes")[1:3] == ["81.9 kB"] * 2
    expect(page.locator(".plot")).to_contain_text(["KV bytes", "Latency (s)"])
    expect(page.locator("#terms")).to_contain_text("As much history as the model itself looks back on")
    page.wait_for_function("[...document.querySelectorAll('#kept img')].filter((img) => img.naturalWidth).length == 2")
    expect(page.locator("#where")).to_contain_text("given frame 1 of")
    page.click("#worst")
    expect(page.locator("#where")).to_contain_text("of 8 · chunk 1 of 1")


@pytest.mark.parametrize("served", [True, False])
def test_the_keyboard_steps_by_one_frame_and_finds_the_worst(visit, numbered, served):
    page = visit(numbered, served)
    page.locator(".conclusion a").first.press("Enter")
    expect(page.locator("#prompt")).to_have_text(PROMPTS[2])
    for key, frame, chunk in [("w", 30, 4), ("ArrowRight", 31, 4), ("ArrowRight", 32, 5), ("ArrowLeft", 31, 4)]:
        page.keyboard.press(key)
        expect(page.locator("#where")).to_have_text(f"frame {frame + 1} of 48 · chunk {chunk} of 6")
    shot = iio.imread(io.BytesIO(page.locator(".own canvas").screenshot()))
    assert round(shot[40, 40, 1] / LEVELS) == 31
    expect(page.locator("#chart-title")).to_contain_text("preset=good: 31.0 dB")
    heights = page.eval_on_selector("polyline.own", "(line) => [...line.points].map((point) => point.y)")
    assert (len(heights), np.argmax(heights)) == (48, 30)


def test_playing_videos_are_always_at_the_same_frame(visit, numbered):
    page = visit(numbered)
    page.click("#play")
    seen = page.evaluate(f"""async () => {{
        const seen = new Set();
        while (seen.size < 24) {{
            await new Promise(requestAnimationFrame);
            seen.add(String([...{FRAMES_SHOWN}, document.getElementById("position").valueAsNumber]));
        }}
        return [...seen];
    }}""")
    assert [len(set(frames.split(","))) for frames in seen] == [1] * 24
    assert len(seen[0].split(",")) == 4


def test_the_difference_is_explained_and_starts_nothing(visit, numbered):
    page = visit(numbered)
    page.check("#difference")
    expect(page.locator(".own .message")).to_have_text("Identical to the reference before encoding.")
    page.click("#worst")
    expect(page.locator("#difference-note")).to_contain_text("of the encoded videos")
    assert settled(page).evaluate(FRAMES_SHOWN) == [30, 0, 0]
    page.uncheck("#difference")
    page.wait_for_timeout(200)
    assert settled(page).evaluate(FRAMES_SHOWN) == [30, 30, 30]
    expect(page.locator("#play")).to_have_text("Play")


@pytest.mark.parametrize("served", [True, False])
def test_a_missing_reference_gives_a_message(visit, numbered, home, served):
    folder = shutil.copytree(numbered, home / f"missing{served}")
    for video in load_results(folder).query("role == 'reference'")["video"]:
        (folder / video).unlink()
    page = visit(folder, served)
    expect(page.locator(".reference .message")).to_contain_text("Cannot play videos/")
    page.check("#difference")
    expect(page.locator(".own .message")).to_contain_text("without the reference's video")
    expect(page.locator(".own canvas")).to_be_hidden()


def test_the_table_sorts_and_the_address_keeps_the_selection(visit, numbered):
    page = visit(numbered)
    page.get_by_role("button", name="Gain").press("Enter")
    assert column(page, "Gain") == ["+5.5", "+0.3", "−9.5", "–", "–"]
    page.get_by_role("button", name="Gain").press("Enter")
    assert labels(page)[:3] == ["preset=poor", AWKWARD_LABEL, "preset=good"]
    page.locator(".summary .copy").nth(1).click()
    assert shlex.split(page.evaluate("navigator.clipboard.readText()"))[-1] == AWKWARD_LABEL
    page.select_option("#setting", label=AWKWARD_LABEL)
    page.select_option("#beside", label="preset=poor")
    page.select_option("#case", index=1)
    page.click("#worst")
    before = labels(page), settled(page).inner_text("#panes"), page.inner_text("#command")
    page.reload()
    assert (labels(page), settled(page).inner_text("#panes"), page.inner_text("#command")) == before
    assert page.evaluate(FRAMES_SHOWN) == [30, 30, 30]


@pytest.mark.parametrize("name", ["reuse", "kv", "numbered"])
def test_a_dark_phone_shows_every_number_and_picture(visit, request, name):
    page = visit(request.getfixturevalue(name), width=390, theme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    rights = "(all) => all.map((each) => each.getBoundingClientRect().right)"
    assert 0 < max(page.eval_on_selector_all(".value, canvas, .plot svg, select, button", rights)) <= 390
    style = "(each, name) => Number(getComputedStyle(each)[name].match(/\\d+/)[0])"
    assert page.eval_on_selector("body", style, "backgroundColor") < 40
    assert page.eval_on_selector(".plot text", style, "fill") > 200
