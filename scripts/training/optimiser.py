"""Muon for hidden matrices and AdamW for the rest, on a schedule measured in minutes."""

import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

LEARNING_RATE = 3e-3
WARMUP_STEPS = 100
DECAY_SHARE = 0.6
MOMENTUM = 0.95
WEIGHT_DECAY = 0.03


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular values brought near 1, by four Newton-Schulz steps."""
    x = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
    x = x / x.norm().clamp_min(1e-12)
    for step in range(4):
        gram = x @ x.T
        if step == 0:  # a tighter bound on the largest singular value, which saves a step
            bound = gram.norm().clamp_min(1e-12)
            x, gram = x / bound.sqrt(), gram / bound
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if matrix.shape[0] > matrix.shape[1] else x


class Muon(torch.optim.Optimizer):
    """Muon with updates as large as AdamW's. torch's own works in bf16, which many CPUs only emulate."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters, {"lr": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 1 - MOMENTUM)
            update = orthogonalised(weight.grad.lerp(momentum, MOMENTUM))
            weight.mul_(1 - group["lr"] * WEIGHT_DECAY).sub_(update, alpha=group["lr"] * 0.2 * max(weight.shape) ** 0.5)


class Optimiser:
    def __init__(
        self, model: nn.Module, is_hidden: Callable[[str], bool], minutes: float, rate: float = LEARNING_RATE
    ) -> None:
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        hidden = {name for name, p in trained.items() if p.ndim == 2 and is_hidden(name)}
        self.parameters = list(trained.values())
        self.optimisers = [
            Muon([p for name, p in trained.items() if name in hidden]),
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
