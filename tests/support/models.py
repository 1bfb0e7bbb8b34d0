"""Tiny models, and the comparisons that tests of `patch` share."""

import copy

import torch
from torch import nn

import nonlin
from nonlin.tools.bench.allocator import held_after
from support.arrays import assert_same_bits
from support.tools import need_module

WIDTH, HIDDEN = 16, 64
_DECODER = {
    "vocab_size": 50,
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.3,  # so that activations leave their linear part
    "use_cache": False,
}
_T5 = {"vocab_size": 50, "d_model": WIDTH, "d_ff": HIDDEN, "d_kv": 8, "num_layers": 1}


class GatedMLP(nn.Module):
    def __init__(self, act=None):
        super().__init__()
        self.gate = nn.Linear(WIDTH, HIDDEN)
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)
        self.act = act or nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


def mlp(act):
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN), act, nn.Linear(HIDDEN, WIDTH))


def batch(rows=32):
    return 3 * torch.randn(rows, WIDTH)


def tokens():
    ids = torch.randint(3, 50, (2, 12))
    return {"input_ids": ids, "labels": ids}


def language_model(kind, **options):
    transformers = need_module("transformers")
    if kind == "t5":
        config = transformers.T5Config(
            **_T5, feed_forward_proj="gated-gelu", decoder_start_token_id=0, **options
        )
        return transformers.T5ForConditionalGeneration(config)
    config = transformers.AutoConfig.for_model(kind, **_DECODER)
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def patched_copy(model, **options):
    twin = copy.deepcopy(model)
    nonlin.patch(twin, **options)
    return twin


def loss_of(model, inputs):
    torch.manual_seed(1)  # for dropout
    if isinstance(inputs, dict):
        return model(**inputs).loss
    return model(inputs.clone()).float().sin().square().sum()


def step(model, inputs):
    """The loss, then every gradient."""
    model.zero_grad()
    loss = loss_of(model, inputs)
    loss.backward()
    return [loss.detach(), *(each.grad for each in model.parameters() if each.grad is not None)]


def held(model, inputs):
    return held_after(lambda: loss_of(model, inputs))[1]


def assert_matches(found, expected, tolerance=1e-5):
    """Each tensor agrees to a fraction of the largest element of its reference."""
    assert len(found) == len(expected) > 1
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * theirs.abs().max().item())


def assert_identical(found, expected):
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected, strict=True):
        assert_same_bits(ours, theirs)


def kernel_inputs(result):
    """For each nonlin call behind a result, how many of its inputs need a gradient."""
    found, seen, pending = [], set(), [result.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            before = [each for each, _ in node.next_functions if each is not None]
            if getattr(node, "_forward_cls", object).__module__.startswith("nonlin"):
                found.append(len(before))
            pending += before
    return found
