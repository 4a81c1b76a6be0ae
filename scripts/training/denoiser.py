"""The parts that nano's and micro's DiT training share: the shape, the first weights, the conditions and the loop."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from inference.families.magi.dit import FREQUENCIES, MagiDiT, StemAndHead, sinusoid
from inference.families.magi.shape import NULL_CAPTION_ROWS, DitShape
from scripts.training.optimiser import Optimiser
from scripts.training.text import WIDTH

SHAPE = DitShape(
    num_layers=5,
    hidden_size=192,
    ffn_hidden_size=512,
    num_attention_heads=6,
    num_query_groups=2,
    kv_channels=32,
    caption_channels=WIDTH,
    cond_hidden_ratio=0.5,
)
CHECKPOINT_STEPS = 200
FAST_WAVES = 32
"""The sinusoid's fastest waves are left unused, so that the velocity is smooth in time."""


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Attend with heads grouped into rows. On a CPU, this trains several times faster than fused attention."""
    return ((q @ k.mT).float() * q.shape[-1] ** -0.5 + bias).softmax(-1).to(v.dtype) @ v


def bias_of(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -1e4)


def conditions(outer: StemAndHead, time: Tensor, flag: Tensor) -> tuple[Tensor, Tensor]:
    """Each chunk's condition, and a loss that drives the step size's embedding to 0: one set of weights for any δ."""
    deltas = outer.embed_time(sinusoid(torch.arange(2.0, 34.0, 2)))
    told = torch.rand(len(time), 1) < 0.6
    condition = outer.embed_time(sinusoid(time)) + outer.flag(outer.null_rows[-1 - flag.long()])
    return condition + told * deltas[torch.randint(len(deltas), (len(time),))], deltas.square().mean()


def new_dit() -> MagiDiT:
    dit = MagiDiT(SHAPE)
    for name, parameter in dit.named_parameters():
        if name.endswith("post_norm.weight"):
            nn.init.constant_(parameter, -0.8)
        elif name.endswith(("q_norm.weight", "k_norm.weight", "x_norm.weight", "final_norm.weight")):
            nn.init.zeros_(parameter)
        elif name.endswith("gates.bias"):
            nn.init.constant_(parameter, 0.6)
    outer = dit.outer
    outer.bands.requires_grad_(False).copy_(torch.tensor([0.6, 0.23, 0.08, 0.012]))
    outer.null_rows.requires_grad_(False)
    outer.null_rows[:NULL_CAPTION_ROWS] = torch.randn(WIDTH)  # equal rows, so training needs only one
    outer.null_rows[-2:] = torch.randn(2, WIDTH) / 2
    waves = outer.get_parameter("time.0.weight")
    used = (torch.arange(2 * FREQUENCIES) % FREQUENCIES >= FAST_WAVES).float()
    waves.data *= used
    waves.register_hook(lambda gradient: gradient * used)
    return dit


def train_dit(
    dit: MagiDiT, loss: Callable[[], Tensor], minutes: float, rate: float, checkpoint: Callable[[], None]
) -> None:
    loss().backward()  # compile before the clock starts
    dit.zero_grad()
    optimiser = Optimiser(dit, lambda name: name.startswith("layers.") and ".gates." not in name, minutes, rate)
    while not optimiser.done:
        optimiser.step(loss())
        if optimiser.steps % CHECKPOINT_STEPS == 0:
            checkpoint()
    checkpoint()
