"""The report's address, the browser's history, and a folder that has been moved."""

import shlex

import imageio.v3 as iio
import numpy as np
import pytest

from inference.cli.main import main
from inference.evaluation.metrics import psnr
from inference.sweep import load_results
from tests.sweep.browser.pages import address, labels, reported, settled
from tests.sweep.written import LINES, Line, write_sweep

expect = pytest.importorskip("playwright.sync_api", reason="needs the extra browser, and Chromium").expect
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::inference.errors.MagiflowWarning")]


def test_the_address_follows_a_choice_that_is_made_while_the_video_plays(visit, numbered):
    page = visit(numbered)
    page.click("#play")
    page.select_option("#setting", label="preset=poor")
    page.select_option("#case", index=4)
    page.check("#difference")
    chosen = {name: page.input_value(f"#{name}") for name in ("setting", "beside", "case")}
    assert address(page).items() >= (chosen | {"at": "player", "difference": "1"}).items()
    first = address(page)["frame"]
    page.wait_for_function("(first) => new URLSearchParams(location.hash.slice(1)).get('frame') != first", arg=first)
    expect(page.locator("#play")).to_have_text("Pause")

    afresh = visit(numbered, at=page.evaluate("location.hash"))
    assert {name: afresh.input_value(f"#{name}") for name in chosen} == chosen
    expect(afresh.locator("#panes")).to_be_in_viewport()


def test_back_and_forward_stay_in_the_report(visit, numbered):
    page = visit(numbered)
    page.locator(".verdict a", has_text="preset=poor").click()
    expect(page.locator("#panes")).to_be_in_viewport()
    page.click("#play")
    page.go_back()
    expect(page.locator(".conclusion h2")).to_be_in_viewport()
    expect(page.locator("#setting-shown")).to_have_text("preset=good")
    assert address(settled(page)) == {}
    page.go_forward()
    expect(page.locator("#setting-shown")).to_have_text("preset=poor")
    expect(page.locator("#panes")).to_be_in_viewport()


def test_an_address_that_is_pasted_into_an_open_tab_keeps_its_sort_and_place(visit, numbered):
    page, other = visit(numbered), visit(numbered)
    written = labels(page)
    page.get_by_role("button", name="Worst", exact=True).click()
    assert labels(page) != written
    other.goto(page.url)
    expect(other.locator("#table-1")).to_be_in_viewport()
    assert labels(other) == labels(page)
    other.go_back()
    expect(other.locator(".summary tbody th code")).to_have_text(written)


def test_a_second_section_is_announced_and_has_an_address(visit, home):
    folder = write_sweep(home / "two", LINES[:1], ["a"])
    write_sweep(folder, [Line("height=32", "reference"), Line("height=32 preset=fast")], ["a"])
    page = visit(reported(folder))
    expect(page.locator("nav")).to_contain_text("This report has 2 sections")
    page.locator("nav a", has_text="height=32").click()
    afresh = visit(folder, at=page.evaluate("location.hash"))
    expect(afresh.locator("#section-2 .part")).to_have_text("Section 2 of 2, against height=32")
    expect(afresh.locator("#section-2 .part")).to_be_in_viewport()
    expect(visit(folder, at="#terms").locator("#terms h2")).to_be_in_viewport()


@pytest.mark.parametrize("served", [True, False])
def test_a_moved_folder_plays_and_its_recall_command_gives_the_scored_frames(visit, kv, home, served, monkeypatch):
    moved = kv.rename(home / "moved")
    try:
        page = visit(moved, served)
        expect(page.locator(".own canvas")).to_be_visible()
        assert str(home) not in (moved / "report.html").read_text("utf-8")
        expect(page.locator("#command-folder")).to_have_text("this report's folder")
        monkeypatch.chdir(moved)
        assert main([*shlex.split(page.inner_text("#command"))[1:], "-o", f"{home}/again{served}/"]) == 0
        frames = np.stack([iio.imread(path) for path in sorted(home.glob(f"again{served}/*.png"))])
        results = load_results(moved)
        reference = np.load((moved / results["video"][0]).with_suffix(".npz"))["frames"]
        assert psnr(frames, reference) == results["psnr"][1]
    finally:
        moved.rename(kv)
