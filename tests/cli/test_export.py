import errno
import json

import pytest

from inference.cli.main import main

pytest.importorskip("onnx", reason="needs the onnx extra")


def test_it_writes_a_versioned_folder(tmp_path, capsys):
    folder = tmp_path / "é a" / "graph"
    assert main(["export", "-o", str(folder), "model=nano_base", "progress=false"]) == 0
    names = ["denoiser.onnx", "denoiser.onnx.data", "export.json", "sampler.safetensors"]
    assert sorted(file.name for file in folder.iterdir()) == names
    manifest = json.loads((folder / "export.json").read_text())
    assert (manifest["format"], manifest["version"], manifest["model"]) == ("magiflow.onnx", 1, "nano_base")
    assert "denoiser=onnx" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model=magi_4.5b_distill_quant", "FP8 linears of magi_4.5b_distill_quant"),
        ("model=magi_4.5b_distill", "Add model.dtype=float32"),
        ("quant=int4", "quant=int4 have no ONNX form"),
    ],
)
def test_what_cannot_be_exported_is_refused(tmp_path, capsys, override, message):
    assert main(["export", "-o", str(tmp_path / "graph"), override]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_folder_in_use_is_left_alone(tmp_path, capsys):
    (tmp_path / "denoiser.onnx").write_text("mine")
    assert main(["export", "-o", str(tmp_path)]) == 2
    assert "is not empty" in capsys.readouterr().err
    assert (tmp_path / "denoiser.onnx").read_text() == "mine"


def test_a_full_disk_leaves_nothing_behind(tmp_path, capsys, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("inference.export.writing.write_manifest", full)
    assert main(["export", "-o", str(tmp_path), "progress=false"]) == 2
    assert "No space left" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
