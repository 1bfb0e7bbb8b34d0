"""Snake, as audio codecs write it in PyTorch, timed with and without one decorator."""

import statistics
import time

import torch

import nonlin


def snake(x, alpha):
    return x + (alpha + 1e-9).reciprocal() * torch.sin(alpha * x).pow(2)


def saved_bytes(function, *tensors):
    """What autograd keeps for backward."""
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(*tensors)
    return sum(sizes.values())


def main():
    torch.manual_seed(0)
    x = torch.randn(8, 256, 1024, requires_grad=True)
    alpha = (torch.rand(1, 256, 1) + 0.5).requires_grad_()
    incoming = torch.randn_like(x)
    functions = {"as written": snake, "decorated": nonlin.activation(snake)}

    def step(function):
        y = function(x, alpha)
        return y, *torch.autograd.grad(y, (x, alpha), incoming)

    torch.testing.assert_close(*map(step, functions.values()), rtol=1e-3, atol=1e-3)
    seconds = {name: [] for name in functions}
    for _ in range(41):  # they take turns, so that a busy moment slows both
        for name, function in functions.items():
            start = time.perf_counter()
            step(function)
            seconds[name].append(time.perf_counter() - start)

    print(f"Snake on {tuple(x.shape)} float32, with a learned alpha. Results and gradients agree.")
    print(f"{'':12}{'forward plus backward':>22}{'speed':>8}{'kept for backward':>20}")
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    for name, function in functions.items():
        speed, kept = medians["as written"] / medians[name], saved_bytes(function, x, alpha)
        print(f"{name:12}{1000 * medians[name]:19.1f} ms{speed:7.1f}x{kept / 2**20:16.0f} MiB")


if __name__ == "__main__":
    main()
