"""Muon for hidden matrices and AdamW for the rest, on a schedule measured in minutes."""

import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

LEARNING_RATE = 3e-3
WARMUP_STEPS = 100
DECAY_SHARE = 0.6


class Optimiser:
    def __init__(
        self, model: nn.Module, is_hidden: Callable[[str], bool], minutes: float, rate: float = LEARNING_RATE
    ) -> None:
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        hidden = {name for name, p in trained.items() if p.ndim == 2 and is_hidden(name)}
        self.parameters = list(trained.values())
        self.optimisers = [
            torch.optim.Muon(
                [p for name, p in trained.items() if name in hidden],
                weight_decay=0.03,
                adjust_lr_fn="match_rms_adamw",
            ),
            torch.optim.AdamW(
                [p for name, p in trained.items() if name not in hidden],
                betas=(0.9, 0.98),
                weight_decay=0,
                fused=True,
            ),
        ]
        self.seconds, self.rate = 60 * minutes, rate
        self.started = time.monotonic()
        self.steps = 0
        self.recent_loss = 0.0

    @property
    def progress(self) -> float:
        return (time.monotonic() - self.started) / self.seconds

    @property
    def done(self) -> bool:
        return self.progress >= 1

    def step(self, loss: Tensor) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.steps += 1
        decay = max(0.0, 1 - self.progress) / DECAY_SHARE
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = self.rate * min(self.steps / WARMUP_STEPS, 1, decay)
            optimiser.step()
            optimiser.zero_grad()
        self.recent_loss += loss.item() / 200
        if self.steps % 200 == 0:
            print(f"step {self.steps}, {self.progress:.0%} done, loss {self.recent_loss:.5f}", flush=True)
            self.recent_loss = 0.0
