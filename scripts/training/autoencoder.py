"""The parts that the training of nano's VAE and of micro's share."""

from torch import Tensor

from inference.families.magi.vae import Trunk


def without_attention(trunk: Trunk, x: Tensor) -> Tensor:
    """The trunk's result while its attention and positions are zero, so that each patch goes through by itself."""
    for block in trunk.blocks:
        x = x + block.get_submodule("mlp")(block.get_submodule("norm2")(x))
    return trunk.norm(x)
