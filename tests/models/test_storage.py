"""Copying, pickling and saving a patched model."""

import copy
import io
import pickle

import pytest
import torch
from support.models import (
    GatedMLP,
    assert_identical,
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

# As release 0.1 wrote it. Never edit this: pickles that users have stored look like it.
STORED_SWAP = {
    "activation": "silu",
    "parameters": {},
    "live": (),
    "inplace": False,
    "copies_input": False,
    "attributes": {},
}
REVIVE = b"cnonlin.models\nrevive\n"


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


def test_a_pickle_names_two_things_of_ours_and_none_once_unpatched():
    def names(model):
        found = set()

        class Lister(pickle.Unpickler):
            def find_class(self, module, name):
                found.add(f"{module}.{name}")
                return super().find_class(module, name)

        Lister(io.BytesIO(pickle.dumps(model))).load()
        return {name for name in found if name.startswith("nonlin")}

    model = patched_copy(nn.Sequential(GatedMLP(F.silu), nn.GELU()), recompute=True)
    assert names(model) == {"nonlin.models.revive", "nonlin.models.SwappedFunction"}
    nonlin.unpatch(model)
    assert b"nonlin" not in pickle.dumps(model)


def test_what_the_first_release_stored_still_opens():
    act = pickle.loads(REVIVE + b"(ctorch.nn\nSiLU\nI01\n(tI00\ntR.")
    act.__setstate__({**vars(nn.SiLU()), "_nonlin_swap": STORED_SWAP})
    function = pickle.loads(b"\x80\x02cnonlin.models\nSwappedFunction\n)\x81.")
    vars(function).update(original=F.silu, _nonlin_swap=STORED_SWAP)
    for held_act in (act, function):
        stock, x = GatedMLP(held_act), batch()
        model = pickle.loads(REVIVE + b"(csupport.models\nGatedMLP\nI00\n(Vact\ntI01\ntR.")
        model.__setstate__(vars(stock))
        assert kernel_inputs(model(x)) == [2]
        assert held(model, x) < held(patched_copy(GatedMLP()), x)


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
