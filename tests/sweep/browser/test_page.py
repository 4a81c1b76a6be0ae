"""The report in headless Chromium: its conclusion, table, commands and figures, on a desktop and on a phone."""

import shlex

import imageio.v3 as iio
import numpy as np
import pytest
from PIL import Image

from inference.cli.main import main
from inference.evaluation.metrics import psnr
from inference.sweep import load_results, summarise
from tests.sweep.browser.pages import (
    AWKWARD,
    FRAMES_SHOWN,
    column,
    labels,
    numbered_video,
    reported,
    settled,
)
from tests.sweep.written import AWKWARD_LABEL, LINES, Line, write_held_sweep, write_recall_sweep, write_sweep

expect = pytest.importorskip("playwright.sync_api", reason="needs the extra browser, and Chromium").expect
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::inference.errors.MagiflowWarning")]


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
    expect(page.locator(".own .problem")).to_contain_text("RuntimeError: <b>no light</b> (conftest.py, line")
    page.get_by_text("Traceback", exact=True).click()
    expect(page.locator("#failures pre")).to_contain_text("in fussy")


def test_a_kv_sweep_shows_recall_bytes_seconds_and_kept_tokens(visit, kv):
    page, results = visit(kv), load_results(kv)
    expect(page.locator(".conclusion h2")).to_contain_text("By Recall")
    expect(page.locator(".conclusion li")).to_contain_text("kv=window kv.budget=1 (the same KV bytes)")
    assert column(page, "Recall") == [f"{value:.0%}" for value in results["recall"]]
    assert column(page, "KV bytes")[1:3] == ["81.9 kB"] * 2
    expect(page.locator(".plot")).to_contain_text(["KV bytes", "Latency (s)"])
    expect(page.locator("#terms")).to_contain_text("As much history as the model itself looks back on")
    page.wait_for_function("[...document.querySelectorAll('#kept img')].filter((img) => img.naturalWidth).length == 2")
    expect(page.locator("#where")).to_have_text("frame 1 of 8 · chunk 1 of 1")
    page.click("#back")
    expect(page.locator("#where")).to_contain_text("given frame")
    page.click("#worst")
    expect(page.locator("#where")).to_contain_text("of 8 · chunk 1 of 1")


def test_a_clip_beside_prompts_has_its_own_length_and_the_page_has_the_given_names(visit, home):
    folder = write_recall_sweep(home / "both", numbered_video(48))
    assert main(["report", str(folder), "--against", "kv=novelty", "--name", "kv=archive", "<i>Ours</i>"]) == 0
    page = visit(folder)
    assert labels(page) == ["defaults", "<i>Ours</i>", "kv=novelty"]
    assert column(page, "Over kv=novelty") == ["−50%", "+25%", "–"]
    expect(page.locator(".recall")).to_contain_text("<i>Ours</i>")
    expect(page.locator("#setting-shown")).to_have_text("<i>Ours</i>")
    expect(page.locator("#where")).to_have_text("frame 1 of 8 · chunk 1 of 1")
    assert page.evaluate(FRAMES_SHOWN) == [40, 40]
    assert page.inner_text("#command").endswith("kv=archive num_frames=8")


def test_what_was_held_opens_with_its_pictures(visit, home):
    page = visit(reported(write_held_sweep(home / "held")), width=390)
    page.get_by_text("What each setting held over time").click()
    expect(page.locator(".held .card")).to_contain_text(["defaults, on “a”", "kv=mine, on “a”"])
    expect(page.locator(".held image").first).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 390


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


@pytest.mark.parametrize("name", ["reuse", "kv", "numbered", "long"])
def test_a_dark_phone_shows_every_number_and_picture(visit, request, name):
    page = visit(request.getfixturevalue(name), width=390, theme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    rights = "(all) => all.map((each) => each.getBoundingClientRect().right)"
    assert 0 < max(page.eval_on_selector_all(".value, canvas, .plot svg, select, button", rights)) <= 390
    style = "(each, name) => Number(getComputedStyle(each)[name].match(/\\d+/)[0])"
    assert page.eval_on_selector("body", style, "backgroundColor") < 40
    assert page.eval_on_selector(".plot text", style, "fill") > 200


def test_a_rows_command_is_of_its_own_worst_video(visit, numbered):
    page = visit(numbered)
    page.select_option("#case", index=5)
    button = page.locator(".summary tr", has_text="preset=poor").locator(".copy")
    button.click()
    expect(button).to_have_text("Copied: “snow”, seed 3")
    assert page.evaluate("navigator.clipboard.readText()") == "magiflow generate snow seed=3 preset=poor"


def test_tied_videos_have_the_same_worst_in_the_sentence_and_the_list(visit, home):
    lines = [Line("", "reference"), Line("kv=a", scores={"recall": [1, 1, 1, 0, 0, 0]})]
    page = visit(reported(write_sweep(home / "tied", lines)))
    expect(page.locator(".verdict li")).to_contain_text("0% on 3 of 6 videos, of which the first is “hail”, seed 5.")
    names = [text.partition(" · ")[0] for text in page.locator("#case option").all_text_contents()]
    assert names[:3] == ["“hail”", "“sleet”", "“snow”"]


BROKEN_WORDS = """(all) => all.flatMap((each) => [...each.childNodes]).filter((node) => node.data).flatMap((node) =>
    [...node.data.matchAll(/\\w+/g)].filter((word) => {
        const range = new Range();
        range.setStart(node, word.index);
        range.setEnd(node, word.index + word[0].length);
        return range.getClientRects().length > 1;
    }).map((word) => word[0]))"""


def test_a_phone_shows_whole_names_and_the_newest_kept_tokens(visit, home):
    label = "kv=importance model.sampler.noise2clean_kvrange=5 num_inference_steps=16 kv.budget=0.25"
    lines = [LINES[0], Line(label, baseline="num_inference_steps=8"), Line("num_inference_steps=8", "fewer steps")]
    prompts = [f"{'a very long opening ' * 6}and then {ending}" for ending in ("a fox", "a cat")]
    folder = write_sweep(home / "phone", lines, prompts, numbered_video(48, 180))
    for video in folder.glob("videos/*/*.mp4"):
        Image.new("RGB", (4000, 130)).save(video.with_suffix(".png"))
    page = visit(reported(folder), width=390)
    assert page.eval_on_selector_all("figcaption code, .summary code, .over, .menu span", BROKEN_WORDS) == []
    expect(page.locator("#setting-shown")).to_have_text(label)
    assert page.eval_on_selector("#setting-shown", "(text) => text.getBoundingClientRect().right") < 390
    assert ["fox" in text for text in page.locator("#case option").all_text_contents()] == [False, True]
    page.wait_for_function("document.querySelector('#kept img').width > 1000")
    assert 300 < page.eval_on_selector("#kept img", "(picture) => picture.getBoundingClientRect().right") < 390
    assert page.evaluate("document.documentElement.scrollWidth") == 390
