"""Train one small network twice from the same seed: on PyTorch's activations, then on nonlin's."""

import statistics
import time

import torch
from sklearn.datasets import load_digits
from torch import nn

import nonlin

EPOCHS = 12
BATCH = 128


class SqueezeExcite(nn.Module):
    """Weighs each channel by a gate that is computed from all channels' means."""

    def __init__(self, channels: int, kernels) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, channels // 4, 1),
            kernels.Sigmoid(),
            nn.Conv2d(channels // 4, channels, 1),
            kernels.Hardsigmoid(),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.gate(x)


def network(kernels) -> nn.Module:
    """`kernels` is torch.nn or nonlin.nn: nothing else differs."""
    layers = []
    for inputs, outputs in ((1, 32), (32, 32)):
        layers += [
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.BatchNorm2d(outputs),
            kernels.Hardshrink(0.5),
            SqueezeExcite(outputs, kernels),
        ]
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 16, 10))


def saved_bytes(model: nn.Module, images: torch.Tensor) -> int:
    sizes = {}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(images)
    return sum(sizes.values())


def main() -> None:
    digits = load_digits()
    torch.manual_seed(0)
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[order, None]
    labels = torch.tensor(digits.target)[order]
    split = 11 * BATCH

    runs = {}
    for name, kernels in (("PyTorch", nn), ("nonlin", nonlin.nn)):
        torch.manual_seed(0)
        model = network(kernels)
        runs[name] = model, torch.optim.Adam(model.parameters(), 3e-3), [], []

    # The two take turns at every step, so that a busy moment slows both.
    for batch in list(torch.arange(split).split(BATCH)) * EPOCHS:
        for model, optimiser, losses, seconds in runs.values():
            start = time.perf_counter()
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            optimiser.step()
            seconds.append(time.perf_counter() - start)
            losses.append(loss.item())

    print(
        f"{'':8}{'first loss':>12}{'last loss':>12}{'accuracy':>10}{'step':>10}{'saved bytes':>14}"
    )
    for name, (model, _, losses, seconds) in runs.items():
        right = model.eval()(images[split:]).argmax(1) == labels[split:]
        print(
            f"{name:8}{losses[0]:12.4f}{losses[-1]:12.4f}{right.float().mean():10.1%}"
            f"{1000 * statistics.median(seconds):7.2f} ms"
            f"{saved_bytes(model.train(), images[:BATCH]):14,}"
        )


if __name__ == "__main__":
    main()
