"""A user's program, written against release 0.1 (commit d75ea33). Never adapt it to a later one.

That release ran `store` to make the files in 0.1/, which must never be made again either.
"""

import contextlib
import inspect
import io
import json
import pickle
import tempfile
from pathlib import Path
from typing import Literal

import cloudpickle
import numpy as np
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import nonlin
from nonlin import Scalar, Threshold, ops
from nonlin.ops import clamp, erf, sigmoid, where

QUICK = "--size 2^12 --rounds 1"
COMMANDS = {
    "bench": f"bench swish --activation hardshrink --dtype f32 --peer torch numpy {QUICK}",
    "layouts": f"bench relu --dtype bf16 --direction both --layout rows --threads 2 {QUICK}",
    "cases": "bench --case quantized --rounds 1",
    "audit": "audit tanh --dtype half float32 --samples 1e3 --library nonlin --device cpu",
    "model": "bench --model {folder} --batch 2 --length 8 --steps 1",
}


@nonlin.activation
def star_relu(x, scale=0.8944, bias=-0.4472):
    r = ops.where(x <= 0, 0.0, x)
    return scale * r * r + bias


@nonlin.activation
def binarise(x, window: Threshold = 1.0):
    return ops.sign(x)


@binarise.derivative
def _(x, window):
    return ops.where(abs(x) <= window, 1.0, 0.0)


def notebook_activation():
    """One that cannot be imported, so cloudpickle stores it whole."""

    @nonlin.activation
    def gated(x, up, gain: Scalar = 2.0, cut: Threshold = 3.0, how: Literal["s", "e"] = "s"):
        gate = sigmoid(gain * x) if how == "s" else erf(x)
        return where(x > cut, x, gate) * clamp(up, -2, 2) + nonlin.softplus(x) + ops.exp(-x * x)

    return gated


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)
        self.act = nn.SiLU()

    def forward(self, x):
        return x + self.down(self.act(self.gate(x)) * self.up(x))


class HoldsAFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.act = nn.Linear(8, 8), F.gelu

    def forward(self, x):
        return self.act(self.linear(x))


def values(*shape):
    count = int(np.prod(shape))
    return ((np.arange(count) * 37 % 101 - 50.25) / 16).astype(np.float32).reshape(shape)


def with_fixed_weights(model):
    for each in model.parameters():
        each.data = torch.from_numpy(values(*each.shape)) / 8
    return model


def patched(**options):
    layers = Block(), HoldsAFunction(), nn.Linear(8, 8), nn.Hardswish(), Block(), nn.ELU(0.3)
    model = with_fixed_weights(nn.Sequential(*layers))
    nonlin.patch(model, **options)
    return model


class EveryModule(nn.Module):
    def __init__(self):
        super().__init__()
        plain = "ReLU6 Hardswish SquaredReLU Sigmoid Tanh SiLU QuickGELU Mish LogSigmoid SELU"
        plain += " Softsign Tanhshrink SwiGLU ReGLU GLU"
        made = nonlin.nn
        self.parts = nn.ModuleList(getattr(made, name)() for name in plain.split())
        self.parts += [made.ReLU(inplace=True), made.Hardtanh(-2, 1), made.LeakyReLU(0.2)]
        self.parts += [made.PReLU(8), made.Threshold(0.5, -1), made.Hardshrink(0.3)]
        self.parts += [made.Softshrink(0.7), made.Hardsigmoid(), made.Hardsigmoid(alpha=0.2)]
        self.parts += [made.GELU("tanh"), made.Softplus(2, 5), made.ELU(0.5), made.CELU(2.0)]
        self.parts += [made.GeGLU(approximate="tanh")]

    def forward(self, x):
        return torch.cat([each(x.clone()) for each in self.parts], 1)


def models():
    learned = star_relu.module(scale=nn.Parameter(torch.ones(8)), bias=0.1)
    return {
        "fused": patched(),
        "recomputed": patched(recompute=True),
        "excluding": patched(recompute=True, fuse=False, exclude=["4"]),
        "modules": EveryModule(),
        "own": nn.Sequential(learned, binarise.module(window=2.0), nonlin.mish.module()),
        "traced": torch.fx.symbolic_trace(nn.Sequential(nonlin.nn.Mish(), star_relu.module())),
    }


def step(model):
    """The output and every gradient, as one array."""
    x = torch.from_numpy(values(4, 8)).requires_grad_()
    y = model(x)
    gradients = torch.autograd.grad(y.square().sum(), [x, *model.parameters()])
    return torch.cat([each.detach().flatten() for each in (y, *gradients)]).numpy()


def calls():
    x, up, codes = values(4, 8), values(8), np.arange(256, dtype=np.uint8)
    nonlin.set_num_threads(nonlin.get_num_threads())
    assert "__global__" in nonlin.gelu.source("cuda", "bfloat16", True, approximate="tanh")
    assert isinstance(star_relu, nonlin.Activation) and nonlin.activations["relu"] is nonlin.relu
    return {
        "by keyword": nonlin.hardshrink(input=x, lambd=0.3),
        "by position": nonlin.leaky_relu(x.copy(), 0.2, True),
        "out": nonlin.softplus(x.T, beta=2, threshold=5, out=np.empty_like(x.T)),
        "a list": nonlin.tanh([1, 2]),
        "prelu": nonlin.prelu(x, weight=up),
        "gated": nonlin.geglu(gate=x, up=up, approximate="tanh"),
        "packed": nonlin.swiglu(x, dim=0),
        "backward": nonlin.elu.backward(np.ones_like(x), x, alpha=0.5),
        "summed": nonlin.reglu.backward(1.0, x, up)[1],
        "quantized": nonlin.elu.quantized(codes, 0.05, 128, out_scale=0.03, alpha=0.5),
        "supplied": binarise.backward(1.0, x),
        "notebook": notebook_activation()(x, up, how="e"),
    }


def run_command(main, name):
    config = transformers.LlamaConfig(
        vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as text:
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        assert (
            main([word.format(folder=folder) for word in f"{COMMANDS[name]} --json".split()]) == 0
        )
    return json.loads(text.getvalue())


def signatures():
    """For each public callable, its parameters as [name, kind, default]."""
    owners = {"": nonlin, "ops.": ops, "nn.": nonlin.nn}
    found = {at + name: getattr(it, name) for at, it in owners.items() for name in it.__all__}
    found |= {"patch": nonlin.patch, "unpatch": nonlin.unpatch}
    for method in ("backward", "derivative", "module", "quantized", "source"):
        found[f"relu.{method}"] = getattr(nonlin.relu, method)
    return {
        name: [
            [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
            for each in inspect.signature(function).parameters.values()
        ]
        for name, function in found.items()
        if callable(function) and name not in ("Activation", "Scalar", "Threshold")
    }


def store(folder, main):
    folder, made = Path(folder), models()
    torch.save(made, folder / "models.pt")
    steps = {name: step(model) for name, model in made.items()}
    np.savez_compressed(folder / "results.npz", **calls(), **steps)
    functions = [nonlin.gelu, nonlin.glu, star_relu, binarise]
    (folder / "functions.pickle").write_bytes(pickle.dumps(functions))
    (folder / "notebook.pickle").write_bytes(cloudpickle.dumps(notebook_activation()))
    (folder / "report.pickle").write_bytes(pickle.dumps(nonlin.patch(patched(), exclude=["4"])))
    example = (torch.from_numpy(values(4, 8)),)
    exported = torch.export.export(made["own"], example)
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)  # the paths of whoever ran this
    torch.export.save(exported, folder / "own.pt2")
    reports = {name: run_command(main, name) for name in COMMANDS}
    reports["model"]["model"] = "a folder"
    (folder / "reports.json").write_text(json.dumps(reports, indent=1))
    lines = [f" {json.dumps(name)}: {json.dumps(each)}" for name, each in signatures().items()]
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
