"""Time one whole layer of the 4.5B on the CPU, in bf16 and with each scheme's linears, and count their bytes.

python -m scripts.quant_speed [--cpu-time] [OVERRIDE ...]
"""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from inference.core.run import Caption, Positions, Route, Run
from inference.core.settings import Settings
from inference.engine.observing import Observer
from inference.families.magi.dit import MagiDiT
from inference.families.magi.layout import MagiLayout
from inference.families.magi.shape import LATENT_CHANNELS, SPACE_FACTOR
from inference.kv.cache import KVCache
from inference.kv.compressor import Native
from inference.quant.fp8 import Fp8Format
from inference.quant.int4 import Int4Format
from inference.quant.int8 import Int8Format
from scripts.timing import add_timer, arguments, print_table, random_pipeline, random_prompt, seconds

SETTINGS = ("model=magi_4.5b_distill", "model.shape.num_layers=1", "height=192", "width=192", "device=cpu")
ROUNDS = 7


def one_run(dit: MagiDiT, settings: Settings) -> Callable[[nn.Module], torch.Tensor]:
    """A function that takes one chunk through a layer: norms, rotary, both attentions, gating and linears."""
    sides = settings.height // SPACE_FACTOR, settings.width // SPACE_FACTOR
    latent = torch.randn(LATENT_CHANNELS, settings.geometry.chunk_frames, *sides)
    caption = Caption(random_prompt(dit.shape.caption_channels)[0])
    (batch,) = dit.batches([Run(Route(0, "text"), latent, 0.5, None, caption, True, Positions(0))])

    def through(layer: nn.Module) -> torch.Tensor:
        fresh = copy.copy(batch)
        layer([fresh], KVCache(Native(), settings), dit.attention)
        return fresh.x

    return through


@torch.inference_mode()
def main() -> None:
    parser = arguments(__doc__)
    add_timer(parser)
    args = parser.parse_intermixed_args()
    torch.manual_seed(0)
    with random_pipeline([*SETTINGS, *args.overrides]) as pipe:
        dit = pipe.denoiser
        assert isinstance(dit, MagiDiT)
        through, exact = one_run(dit, pipe.settings), copy.deepcopy(dit.layers[0])
    large = {f[0].module.removeprefix("layers.0."): f for f in MagiLayout(dit.shape).fused() if f[0].layer == 0}
    observers = {name: Observer(fused[0].inputs, pipe.device) for name, fused in large.items()}
    for name, observer in observers.items():
        dit.layers[0].get_submodule(name).register_forward_pre_hook(observer)
    through(dit.layers[0])
    statistics = {name: observer.statistics() for name, observer in observers.items()}

    layers = {"bf16": exact}
    for scheme in (Fp8Format(), Int8Format(), Int4Format()):
        layers[scheme.name] = layer = copy.deepcopy(exact)
        for name, fused in large.items():
            weight = exact.get_parameter(f"{name}.weight")
            layer.set_submodule(name, scheme.build(scheme.quantise(fused, weight, statistics[name])))

    rounds = [{n: seconds(partial(through, layer), args.timer) for n, layer in layers.items()} for _ in range(ROUNDS)]
    best = {name: min(times[name] for times in rounds) for name in layers}
    size = {
        name: sum(t.nbytes for linear in large for t in layer.get_submodule(linear).state_dict().values())
        for name, layer in layers.items()
    }
    print(f"{pipe.settings.chunk_tokens} tokens, {torch.get_num_threads()} threads, best of {ROUNDS}\n")
    print_table(
        ["Linears", "Layer, ms", "Time against bf16", "Speed-up", "Bytes against bf16"],
        [
            [n, f"{t * 1e3:.0f}", f"{t / best['bf16']:.2f}", f"{best['bf16'] / t:.2f}", f"{size[n] / size['bf16']:.3f}"]
            for n, t in best.items()
        ],
    )


if __name__ == "__main__":
    main()
