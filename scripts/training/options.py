"""The command line that the training scripts share."""

import argparse
from pathlib import Path

from scripts.training.optimiser import LEARNING_RATE


def training_parser(model: str, vae_minutes: float, dit_minutes: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=f"Train {model}. Use the result with model={model} model.root=FOLDER.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--vae-minutes", type=float, default=vae_minutes)
    parser.add_argument("--dit-minutes", type=float, default=dit_minutes)
    parser.add_argument("--rate", type=float, default=LEARNING_RATE, help="the DiT's highest learning rate")
    parser.add_argument("--carry-on", action="store_true", help="start from the model in the folder")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    args = parser.parse_args()
    if args.folder.exists() != args.carry_on:
        parser.error(f"{args.folder} must be a new folder, or with --carry-on one that holds a model")
    return args
