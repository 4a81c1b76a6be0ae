"""The report's player, driven in headless Chromium: its keys, its frames, its chart, and videos that fail to load."""

import io
import shutil

import imageio.v3 as iio
import numpy as np
import pytest

from inference.sweep import load_results
from tests.sweep.browser.pages import (
    FRAMES_SHOWN,
    LEVELS,
    address,
    numbered_video,
    reported,
    settled,
)
from tests.sweep.written import LINES, PROMPTS, Line, write_sweep

expect = pytest.importorskip("playwright.sync_api", reason="needs the extra browser, and Chromium").expect
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::inference.errors.MagiflowWarning")]


@pytest.mark.parametrize("served", [True, False])
def test_the_keyboard_steps_by_one_frame_and_finds_the_worst(visit, numbered, served):
    page = visit(numbered, served)
    page.locator(".verdict a").first.press("Enter")
    expect(page.locator("#prompt")).to_have_text(PROMPTS[2])
    for key, frame, chunk in [("w", 30, 4), ("ArrowRight", 31, 4), ("ArrowRight", 32, 5), ("ArrowLeft", 31, 4)]:
        page.keyboard.press(key)
        expect(page.locator("#where")).to_have_text(f"frame {frame + 1} of 48 · chunk {chunk} of 6")
    shot = iio.imread(io.BytesIO(page.locator(".own canvas").screenshot()))
    assert round(shot[40, 40, 1] / LEVELS) == 31
    expect(page.locator("#chart-title")).to_contain_text("preset=good: 31.0 dB")
    heights = page.eval_on_selector("polyline.own", "(line) => [...line.points].map((point) => point.y)")
    assert (len(heights), np.argmax(heights)) == (48, 30)


@pytest.mark.parametrize("clicks_play", [False, True])
def test_after_going_back_space_scrolls_and_starts_no_unseen_video(visit, numbered, clicks_play):
    page = visit(numbered)
    page.locator(".verdict a").first.click()
    if clicks_play:
        page.click("#play")
    page.go_back()
    expect(page.locator(".conclusion h2")).to_be_in_viewport()
    for key in ("w", "Space"):
        page.keyboard.press(key)
    page.wait_for_function("scrollY > 100")
    assert (settled(page).inner_text("#play"), address(page)) == ("Play", {})


@pytest.mark.parametrize("control", ["#worst", "#copy", "#difference", "#setting", ".summary .copy >> nth=0"])
def test_the_keys_are_the_players_after_a_click_on_any_control(visit, numbered, control):
    page = visit(numbered, at="#at=player&frame=31")
    page.click(control)
    if control == "#setting":
        page.keyboard.press("Escape")
    page.locator("#panes").scroll_into_view_if_needed()
    page.keyboard.press("ArrowRight")
    expect(page.locator("#where")).to_contain_text("frame 32 of 48")
    page.keyboard.press("Space")
    expect(page.locator("#play")).to_have_text("Pause")
    expect(page.locator("#setting-shown")).to_have_text("preset=good")
    assert page.is_checked("#difference") == (control == "#difference")


def test_a_control_that_is_reached_with_tab_keeps_its_own_keys(visit, numbered):
    page = visit(numbered, at="#player")
    for key in ("Tab", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#setting-shown")).to_have_text("preset=poor")
    page.focus("#worst")
    settled(page).keyboard.press("Space")
    expect(page.locator("#where")).to_contain_text("frame 31 of 48")
    expect(page.locator("#play")).to_have_text("Play")


def test_w_and_d_are_offered_only_where_they_work(visit, numbered, long):
    def offered(page):
        return [words in page.inner_text("#keys") for words in ("W goes", "D shows")]

    page = visit(numbered)
    assert offered(page) == [True, True]
    page.select_option("#setting", label="exact")
    assert offered(page) == offered(visit(long)) == [False, False]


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


def test_curves_are_drawn_with_the_change_of_prompt_and_no_comparison_is_offered(visit, long):
    page = visit(long)
    expect(page.locator(".curve").first).to_contain_text("a change of prompt")
    page.select_option("#setting", label="sinks=0")
    expect(page.locator("#difference")).to_be_hidden()
    expect(page.locator("#worst")).to_be_hidden()
    expect(settled(page).locator("#prompt")).to_have_text(f"Prompt 1 of 2: {PROMPTS[1]}")
    heights = page.eval_on_selector("polyline.own", "(line) => [...line.points].map((point) => point.y)")
    assert (heights[0] - np.array(heights)) / (heights[0] - heights[1]) == pytest.approx([0, 1, 2, 4, 5], abs=0.01)

    mark = page.locator("#chart .change")
    mark.scroll_into_view_if_needed()
    box = mark.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2 + 3, box["y"] + 20)
    expect(page.locator("#where")).to_have_text("frame 17 of 48 · chunk 3 of 6")
    expect(page.locator("#prompt")).to_have_text("Prompt 2 of 2: then <i>night</i>")
    expect(page.locator(".key.own")).to_have_text("sinks=0: 4")
    page.locator("#curves").get_by_text("Motion").click()
    page.reload()
    expect(page.locator(".key.own")).to_have_text("sinks=0: 1 px")


def test_a_continued_clip_loops_on_its_generated_frames(visit, home):
    page = visit(reported(write_sweep(home / "continued", LINES[:1], ["a"], numbered_video(60, 64))))
    assert page.evaluate(FRAMES_SHOWN) == [12]
    page.locator("#position").fill("46")
    page.click("#play")
    seen = page.evaluate("""async () => {
        const seen = new Set();
        while (seen.size < 6) {
            await new Promise(requestAnimationFrame);
            seen.add(document.getElementById("position").valueAsNumber);
        }
        return [...seen];
    }""")
    assert min(seen) >= 0


def test_while_videos_load_nothing_of_the_last_prompt_stays(visit, numbered):
    page, held = visit(numbered), []
    page.route("**/*.mp4", lambda route: held.append(route))
    page.select_option("#setting", label="preset=poor")
    expect(page.locator(".own .message")).to_have_text("Loading…")
    expect(page.locator(".key.own")).to_contain_text("preset=poor")
    page.unroute_all(behavior="ignoreErrors")
    page.select_option("#setting", label="preset=good")
    assert settled(page).evaluate(FRAMES_SHOWN) == [0, 0, 0]


def test_a_lost_network_is_not_blamed_on_the_sweep(visit, numbered):
    page = visit(numbered)
    page.context.set_offline(True)
    page.select_option("#case", index=2)
    expect(page.locator(".own .message")).to_contain_text("Check the connection")
    assert "sweep" not in page.inner_text("#panes")
    page.context.set_offline(False)
    page.click("#retry")
    expect(page.locator(".own canvas")).to_be_visible()
    expect(page.locator("#retry")).to_be_hidden()


def test_the_page_marks_only_the_changes_of_the_video_that_is_shown(visit, home):
    line = Line("", "reference", scores={"colour_shift": 1, "following": 1}, curves={"colour_shift": [1] * 6})
    line.curves["following"] = [0.67] * 6
    for prompt, frame in (("early", 8), ("late", 32)):
        more = {"changes": [[frame / 24, "night"]], "change_frames": [frame]}
        write_sweep(home / "timed", [line], [prompt], numbered_video(48), compares=False, more=more)
    page = visit(reported(home / "timed"))
    assert ["a change of prompt" in text for text in page.locator(".curve").all_text_contents()] == [False, True, True]
    assert "Follows prompt" not in page.text_content(".over-time") + page.text_content(".chart")
    for index, frame in enumerate((8, 32)):
        page.select_option("#case", index=index)
        assert float(page.get_attribute("#chart .change", "x1")) == page.evaluate(f"player.chart.x({frame})")
