"""Train micro_wan, the built-in causal Wan, on clips that this script draws.

python -m scripts.train_micro_wan FOLDER --device cuda
python -m scripts.train_micro_wan FOLDER --device cuda --carry-on --vae-minutes 0 --seed 1

The stages are the autoencoder, the flow model, and the LoRA that distils it. A stage with 0 minutes is left as it is.
"""

import argparse
import random

import torch

from inference.families.wan.micro_vae import Autoencoder
from scripts.training.micro_wan.autoencoder import new_autoencoder, train_autoencoder
from scripts.training.micro_wan.clips import Latents, Painter, encoded, random_tracks
from scripts.training.micro_wan.distillation import Distillation, new_lora
from scripts.training.micro_wan.flow import train_flow
from scripts.training.micro_wan.folder import CAPTION_ROWS, read_part, start_folder, write_part
from scripts.training.micro_wan.transformer import Transformer, Weights, new_weights
from scripts.training.options import parse, training_parser

SAVES = 4
"""How many times the LoRA is written while it trains."""


def arguments() -> argparse.Namespace:
    parser = training_parser("micro_wan", vae_minutes=1, dit_minutes=6)
    parser.add_argument("--lora-minutes", type=float, default=3)
    parser.add_argument("--lora-rate", type=float, default=3e-4)
    parser.add_argument("--device", type=torch.device, default="cpu", help="the default minutes suit an H100")
    parser.add_argument("--batch", type=int, default=32, help="clips in a step")
    parser.add_argument("--clips", type=int, default=32_000, help="clips in all, which take 0.2 MB each")
    return parse(parser)


def trainable(weights: Weights, device: torch.device) -> Weights:
    return {name: weight.to(device).requires_grad_() for name, weight in weights.items()}


def encoded_clips(args: argparse.Namespace) -> dict[str, Latents]:
    """Draw the clips, train the autoencoder on them, and return them encoded."""
    painter, tracks = Painter(args.device), random_tracks(args.clips, args.seed, args.device)
    network: Autoencoder = new_autoencoder().to(args.device)
    if stored := read_part(args.folder, "codec"):
        network.load_state_dict(stored)
    if args.vae_minutes:
        print("Training the autoencoder.", flush=True)
        train_autoencoder(network, tracks, painter, args.batch, args.vae_minutes)
        write_part(args.folder, "codec", network.state_dict())
    return {kind: encoded(clips, painter, network.encoder) for kind, clips in tracks.items()}


def main() -> None:
    args = arguments()
    root, device = args.folder, args.device
    if not args.carry_on:
        start_folder(root)
    random.seed(args.seed)
    torch.manual_seed(args.seed)
    torch.set_flush_denormal(True)  # sharp attention makes many, and they are slow
    torch.set_float32_matmul_precision("high")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it makes a plan for each length of history

    clips = encoded_clips(args)
    transformer = Transformer(torch.load(root / CAPTION_ROWS).to(device), compiled=device.type == "cuda")
    weights = trainable(read_part(root, "flow") or new_weights(), device)
    if args.dit_minutes:
        print("Training the flow model.", flush=True)
        train_flow(transformer, weights, clips, args.batch, args.dit_minutes, args.rate)
        write_part(root, "flow", weights)
    if args.lora_minutes:
        print("Training the LoRA.", flush=True)
        lora, saves = trainable(read_part(root, "lora") or new_lora(weights), device), 0
        for progress in Distillation(transformer, weights, lora).train(
            clips, args.batch, args.lora_minutes, args.lora_rate
        ):
            if int(progress * SAVES) > saves:
                saves = int(progress * SAVES)
                write_part(root, "lora", lora)
        write_part(root, "lora", lora)


if __name__ == "__main__":
    main()
