import io
import math

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from inference.errors import InputError
from inference.sweep import load_results, summarise
from inference.sweep.folder import Folder
from inference.sweep.tokens import GAP, TILE_PIXELS, kept_picture


@pytest.fixture
def results():
    rows = [
        ("ours", "method", "plain", "a", 31.0),
        ("ours", "method", "plain", "b", 22.0),
        ("ours", "method", "plain", "c", 43.0),
        ("ours", "method", "plain", "d", 44.0),
        ("plain", "fewer steps", None, "d", math.nan),
        ("plain", "fewer steps", None, "c", 40.0),
        ("plain", "fewer steps", None, "b", 20.0),
        ("plain", "fewer steps", None, "a", 30.0),
    ]
    table = pd.DataFrame(rows, columns=["setting", "role", "baseline", "prompt", "psnr"])
    status = np.where(table["psnr"].isna(), "failed", "ok")
    return table.assign(starved_chunks=[0, 3, *[0] * 6], reference="exact", seed=0, clip=pd.NA, status=status)


def test_gains_pair_by_prompt_and_leave_out_what_failed(results):
    ours, plain = summarise(results).to_dict("records")
    half_width = 4.302653 / math.sqrt(3)  # gains of 1, 2 and 3
    assert [ours["gain"], ours["gain_low"], ours["gain_high"]] == pytest.approx([2, 2 - half_width, 2 + half_width])
    assert (ours["psnr"], ours["pairs"], ours["starved"], ours["worst"], ours["worst_prompt"]) == (35, 4, 1, 22, "b")
    assert (plain["psnr"], plain["pairs"], plain["failed"]) == (30, 3, 1)
    assert math.isnan(plain["gain"])


def test_any_setting_can_be_paired_with(results):
    assert list(summarise(results, against="ours")["gain"]) == [0, -2]
    with pytest.raises(InputError, match="against='theirs' is not a setting"):
        summarise(results, against="theirs")


def test_the_picture_shows_kept_tokens_and_fades_the_rest():
    kept = np.zeros((2, 2, 4, 4), np.float32)
    kept[1, 0, 2, 3] = 1
    frames = np.zeros((16, 64, 64, 3), np.uint8)
    frames[8:12, ..., 0] = 200
    picture = np.asarray(Image.open(io.BytesIO(kept_picture(kept, lambda latent: frames[4 * latent]))))
    rows, columns = np.nonzero((picture == (200, 0, 0)).all(-1))
    left = TILE_PIXELS + GAP
    assert (rows.min(), rows.max(), columns.min() - left, columns.max() - left) == (32, 47, 48, 63)
    assert (picture[:, :left] > 220).all()


def test_folders_that_are_not_this_sweeps_are_refused(tmp_path):
    with pytest.raises(InputError, match="holds no sweep"):
        load_results(tmp_path)
    folder = Folder(tmp_path)
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(InputError, match="which no sweep wrote"):
        folder.check()
    folder.claim({"weights": "one"})
    with pytest.raises(InputError, match="have changed"):
        folder.claim({"weights": "two"})
    (tmp_path / "sweep.json").write_text('{"format": "magiflow.sweep", "version": 2}')
    with pytest.raises(InputError, match="not version 1"):
        load_results(tmp_path)
