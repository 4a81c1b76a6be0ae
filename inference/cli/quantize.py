"""Write a checkpoint with FP8, INT8 or INT4 linears."""

import argparse
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from inference.checkpoint.destination import prepare_folder
from inference.errors import require


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="quant=fp8, int8 or int4, model=, and others")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--prompts", type=Path, help="calibration prompts, one a line; default: the built-in ones")


def _loading_overrides(given: list[str], keys: dict[str, Any], output: Path) -> list[str]:
    from inference.config.overrides import group_of, key_of, quoted

    dropped = ["model.weights", "quant.prompts", "quant.size", "quant.steps"]
    added = [f"model.weights={quoted(output.resolve())}"]
    if keys:
        dropped += ["quant", "quant.scheme", *(f"model.{key}" for key in keys)]
        added += [f"model.{key}={str(value).lower()}" for key, value in keys.items()]
    return [one for one in given if group_of(one) in ("model", "quant") and key_of(one) not in dropped] + added


def _for_shell(override: str) -> str:
    """Double quotes where they will do, since they leave Hydra's single ones readable."""
    plain = "'" in override and not set(override) & set('"$`\\!')
    return f'"{override}"' if plain else shlex.quote(override)


def run(args: argparse.Namespace) -> None:
    from inference.config.compose import compose
    from inference.quant.options import calibration_prompts, quant_options

    settings = compose(args.overrides)
    scheme = quant_options(settings).scheme
    require(scheme != "none", "The scheme is missing. Add quant=fp8, quant=int8 or quant=int4.")
    require(
        not settings.model.stored_scheme,
        f"{settings.model.name}'s weights are quantised already. Choose the model without _quant.",
    )
    if args.prompts is not None:
        settings = replace(settings, quant=settings.quant | {"prompts": str(args.prompts)})
    _, keys = settings.model.quantised(scheme)
    settings = replace(settings, model=replace(settings.model, dtype=keys.get("dtype", settings.model.dtype)))
    calibration_prompts(settings)
    output = args.output.expanduser()

    from inference.engine.loading import save_quantised
    from inference.parallel.single import OneProcess
    from inference.planning.weights import dit_bytes

    prepare_folder(output, dit_bytes(settings).total)
    size = save_quantised(settings, OneProcess().start(settings), output)
    print(f"{output}: {scheme}, {size / 1e6:,.1f} MB. Use it with:")
    print(*map(_for_shell, _loading_overrides(args.overrides, keys, output)))
