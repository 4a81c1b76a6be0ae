"""Time each feature over the default, beside its FLOPs over the default's, at each family's real width.

    python -m scripts.benchmarks.features --sizes small --rows "kv*" quant=int8
    python -m scripts.benchmarks.features --models skyreels_1.3b --through command server --rows "cue=*"
    python -m scripts.benchmarks.features device=cuda --layers 30    # overrides come first

Python times steady chunks with a full window, and the command and the server whole videos. Each row takes turns with
the default, and gets the median of the pairs' ratios. The default's own row shows the noise. A feature that the model
or the device refuses is listed with the reason. docs/results/benchmarks.md has results.
"""

import argparse
import statistics
import tempfile
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice, product
from pathlib import Path

import inference
from inference.config.compose import compose
from inference.errors import InputError, MagiflowWarning
from inference.parallel.devices import choose_device
from scripts.benchmarks.features.models import SCALES, Model
from scripts.benchmarks.features.rows import DEFAULT, OWN_DECODER, PROMPT, STRENGTH, Row, chosen_rows
from scripts.benchmarks.features.steady import Measured, in_python
from scripts.benchmarks.features.whole import by_command, by_server, footage
from scripts.timing import add_timer, arguments, print_row, print_table

INTERFACES = ("python", "command", "server")
NAMED_SIZES = ("small", "large")
HEADER = ("Row", "The default's seconds", "Time over the default's", "Range", "FLOPs over the default's", "Tokens read")
Measurements = Generator[Measured, None, None]


def measurements(model: Model, size: str, interface: str, row: Row, args: argparse.Namespace) -> Measurements:
    """Measure the row once more at each turn."""
    pipe = inference.load(*model.overrides(row, size))
    if interface == "python":
        yield from in_python(pipe, row, model.scale.filling_chunks, args.timer)
        return
    geometry = pipe.settings.geometry
    pipe = pipe.variant(f"num_frames={geometry.pixel_frames(args.chunks * geometry.chunk_frames)}")
    job = pipe.check(PROMPT)
    if row.restyles:
        job = pipe.check(PROMPT, video=footage(job), strength=STRENGTH)
    while True:
        yield by_command(job, row, model.folder, args.timer) if interface == "command" else by_server(job, row)


def compared(measure: Callable[[Row], Measurements], row: Row, repeats: int) -> Sequence[object]:
    """Return a row's cells. It takes turns with the default, so that a drift in the machine's speed cancels."""
    with closing(measure(OWN_DECODER if row.decodes else DEFAULT)) as defaults:
        first = next(defaults)
        budget = [f"kv.budget={first.tokens_read}tokens"] if row.has_budget else []
        with closing(measure(replace(row, overrides=[*row.overrides, *budget]))) as own:
            pairs = list(islice(zip(chain([first], defaults), own, strict=False), repeats))
    ratios = [found.seconds / default.seconds for default, found in pairs]
    flops = sum(found.flops for _, found in pairs) / sum(default.flops for default, _ in pairs)
    base = f"{statistics.median(default.seconds for default, _ in pairs):.3f}"
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return base, f"{statistics.median(ratios):.2f}", spread, f"{flops:.2f}", pairs[-1][1].tokens_read or ""


def print_rows(measure: Callable[[Row], Measurements], rows: Sequence[Row], repeats: int) -> None:
    print_table(HEADER, [])
    for row in rows:
        try:
            cells = compared(measure, row, repeats)
        except InputError as error:
            cells = "", f"Refused: {str(error).split('. ')[0].strip()}", "", "", ""
        print_row([f"`{row.name}`", *cells])


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = arguments(__doc__)
    parser.add_argument("--models", nargs="+", choices=SCALES, default=list(SCALES))
    parser.add_argument("--sizes", nargs="+", default=NAMED_SIZES, help="small, large, or such as 640x352")
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--rows", nargs="+", default=["*"], metavar="PATTERN", help='such as "kv=*" or restyle')
    parser.add_argument("--without", nargs="+", default=[], metavar="PATTERN", help="rows to leave out")
    parser.add_argument("--layers", type=int, default=2, help="fewer than two would leave most of a clean pass out")
    parser.add_argument("--repeats", type=int, default=3, help="the turns that each row takes with the default")
    parser.add_argument("--chunks", type=int, default=6, help="the length of a whole video")
    add_timer(parser)
    args = parser.parse_intermixed_args(words)
    if args.layers < 2 or min(args.repeats, args.chunks) < 1:
        parser.error("Give at least 2 for --layers, and at least 1 for --repeats and --chunks.")
    try:
        args.rows = chosen_rows(args.rows, args.without)
        args.device = choose_device(compose([word for word in args.overrides if word.startswith("device=")]).device)
    except InputError as error:
        parser.error(str(error))
    return args


def main(words: Sequence[str] | None = None) -> None:
    args = parse(words)
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore", MagiflowWarning)  # they are about the picture
            model = Model(name, args.layers, args.overrides, Path(folder))
            sizes = model.scale.on_cpu if args.device.type == "cpu" else model.scale.on_card
            named = dict(zip(NAMED_SIZES, sizes, strict=True))
            for size, interface in product((named.get(size, size) for size in args.sizes), args.through):
                print(f"\n{name}, {args.layers} layers, {size}, on {args.device}, through {interface}\n")
                measure = partial(measurements, model, size, interface, args=args)
                if interface == "command":
                    next(measure(DEFAULT))  # imports all that the command needs
                print_rows(measure, args.rows, args.repeats)


if __name__ == "__main__":
    main()
