"""Copying, pickling and saving a patched model."""

import copy
import functools
import io
import pickle
from pathlib import Path

import pytest
import torch
from support.models import (
    GatedMLP,
    assert_identical,
    assert_matches,
    batch,
    held,
    kernel_inputs,
    language_model,
    loss_of,
    mlp,
    patched_copy,
    step,
    tokens,
)
from torch import nn
from torch.nn import functional as F

import nonlin

# Written by release 0.1. Never replace it: pickles that users have stored look like it.
STORED = Path(__file__).parents[1] / "released/0.1/patched.pt"


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, through_torch_save])
@pytest.mark.parametrize(
    "build",
    [
        lambda: (nn.Sequential(GatedMLP(F.silu), mlp(nn.PReLU()), mlp(nn.ELU(0.3))), batch()),
        lambda: (language_model("gemma"), tokens()),
    ],
    ids=["torch", "transformers"],
)
def test_a_copy_is_patched_and_independent(clone, build):
    stock, inputs = build()
    model = patched_copy(stock, recompute=True)
    expected, size, twin = step(model, inputs), held(model, inputs), clone(model)
    nonlin.unpatch(model)
    assert_identical(step(twin, inputs), expected)
    assert held(twin, inputs) == size
    nonlin.unpatch(twin)
    assert list(map(type, twin.modules())) == list(map(type, stock.modules()))


def test_a_pickle_names_one_thing_of_ours_and_none_once_unpatched():
    def names(model):
        found = set()

        class Lister(pickle.Unpickler):
            def find_class(self, module, name):
                found.add(f"{module}.{name}")
                return super().find_class(module, name)

        Lister(io.BytesIO(pickle.dumps(model))).load()
        return {name for name in found if name.startswith("nonlin")}

    model = patched_copy(nn.Sequential(GatedMLP(F.silu), nn.GELU()), recompute=True)
    assert names(model) == {"nonlin.models.blank"}
    nonlin.unpatch(model)
    assert b"nonlin" not in pickle.dumps(model)


@pytest.mark.parametrize("again", [lambda model: model, copy.deepcopy, through_torch_save])
def test_what_the_first_release_stored_still_opens(again):
    model, x = again(torch.load(STORED, weights_only=False)), batch()
    stock = nn.Sequential(GatedMLP(), GatedMLP(F.gelu), mlp(nn.ReLU6(True)), mlp(nn.PReLU()))
    stock.load_state_dict(model.state_dict())
    assert_matches(step(model, x), step(stock, x))
    assert len(kernel_inputs(model(x))) == 4
    assert held(model, x) == held(patched_copy(stock, recompute=True), x)
    nonlin.unpatch(model)
    assert b"nonlin" not in pickle.dumps(model)


def test_a_report_that_the_first_release_stored_still_opens():
    report = pickle.loads(b"\x80\x02cnonlin.models.report\nReport\n)\x81.")
    report.__setstate__({"swapped": {"0": "a"}, "skipped": {"1": "b"}, "recomputed_in": [""]})
    assert (report.swapped, report.skipped) == ({"0": "a"}, {"1": "b"}) and "1 left" in str(report)


def test_a_wrapped_forward_survives_a_pickle():
    model, x = GatedMLP(), batch()
    nonlin.patch(model, recompute=True)
    model.forward = functools.partial(model.forward)
    assert held(through_torch_save(model), x) == held(model, x) < held(GatedMLP(), x)


def test_save_pretrained_writes_the_stock_model(tmp_path):
    stock, inputs = language_model("llama"), tokens()
    model = patched_copy(stock, recompute=True)
    for name, each in (("stock", stock), ("patched", model)):
        each.save_pretrained(tmp_path / name)
    for path in (tmp_path / "stock").iterdir():
        assert path.read_bytes() == (tmp_path / "patched" / path.name).read_bytes()
    loaded = type(stock).from_pretrained(tmp_path / "patched")
    assert torch.equal(loss_of(loaded, inputs), loss_of(stock, inputs))


def test_generation_and_hidden_states_are_the_stock_models():
    stock, ids = language_model("llama").eval(), tokens()["input_ids"]
    model = patched_copy(stock, recompute=True)
    assert torch.equal(*(each.generate(ids, max_new_tokens=3) for each in (model, stock)))
    found, expected = (each(ids, output_hidden_states=True) for each in (model, stock))
    torch.testing.assert_close(found.hidden_states, expected.hidden_states, rtol=1e-4, atol=1e-4)
