"""From a checkpoint to an exported folder, with one layer in memory at a time."""

import math
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save
from tqdm.auto import tqdm

from inference.checkpoint.reader import DitReader
from inference.core.settings import Settings
from inference.engine.loading import open_dit
from inference.errors import InputError, require
from inference.export.builder import Builder
from inference.export.folder import GRAPH, TENSORS, WEIGHTS, write_manifest
from inference.export.graph import ChunkRun, embedding
from inference.families.magi.block import Block
from inference.families.magi.layout import expected_tensors

HOST = torch.device("cpu")


def _write(reader: DitReader, settings: Settings, folder: Path) -> None:
    dit = reader.empty()
    reader.fill_ends(dit, HOST)
    with (folder / WEIGHTS).open("wb") as data:
        builder = Builder(data)
        graph = ChunkRun(builder, dit.ends, settings.model.distill)
        for block in tqdm(dit.layers, unit="layer", disable=not settings.progress):
            assert isinstance(block, Block)
            reader.fill_layer(dit, block.layer, HOST)
            graph.add_layer(block)
            block.to("meta")
        graph.finish()
    (folder / GRAPH).write_bytes(builder.serialised())
    (folder / TENSORS).write_bytes(save({"null_caption": dit.null_caption(), "embedding": embedding(dit.ends)}))
    write_manifest(folder, settings)


@torch.no_grad()
def write_export(settings: Settings, output: Path) -> None:
    """Into the empty folder `output`, which stays empty after a failure."""
    needed = 4 * sum(math.prod(spec.shape) for spec in expected_tensors(settings.model.shape, torch.float32))
    free = shutil.disk_usage(output).free
    require(
        needed <= free,
        f"The export takes {needed / 1e6:,.0f} MB, and {output} has {free / 1e6:,.0f} MB free. "
        "Free some space, or name another folder with -o.",
    )
    reader = open_dit(settings)
    require(not reader.stored, f"{reader.files.folder} is quantised, and has no ONNX form. Use unquantised weights.")
    try:
        with tempfile.TemporaryDirectory(prefix="partial-", dir=output) as scratch:
            _write(reader, settings, Path(scratch))
            for file in list(Path(scratch).iterdir()):
                file.rename(output / file.name)
    except OSError as error:
        raise InputError(f"Cannot write to {output}: {error}. Free some space, or choose another folder.") from error
