import pytest
import torch

from inference.checkpoint.cache import cached
from inference.errors import MagiflowWarning

ROWS = torch.arange(1.0, 1001).bfloat16()


@pytest.mark.parametrize("damage", [lambda data: data[:-900], lambda data: data[:-900] + bytes(900), lambda _: b"text"])
def test_a_damaged_file_is_computed_again_and_then_kept(tmp_path, damage):
    path = tmp_path / "new" / "a.safetensors"
    cached(path, lambda: {"rows": ROWS})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(MagiflowWarning, match="damaged"):
        assert cached(path, lambda: {"rows": ROWS})["rows"].equal(ROWS)
    assert cached(path, pytest.fail)["rows"].equal(ROWS)


def test_a_folder_that_cannot_be_written_is_only_a_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(MagiflowWarning, match="Set another cache_dir"):
        assert cached(tmp_path / "file" / "cache" / "a", lambda: {"rows": ROWS})["rows"].equal(ROWS)
