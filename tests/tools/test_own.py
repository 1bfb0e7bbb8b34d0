"""The audit, the benchmark and `source`, on a user's own definitions."""

import re

import pytest
import torch

import nonlin
from nonlin import ops
from nonlin.tools import cli, own

QUICK = {"dtype": "float32", "samples": 512}
MODULE = """
import nonlin, torch
plain = torch.tanh
print("loading")

@nonlin.activation
def bent(x, gain=2.0):
    return gain * torch.tanh(x)
"""


def test_a_careless_formula_is_shown_where_it_fails(tmp_path):
    naive = nonlin.activation(lambda x: torch.log(1 + torch.exp(x)))
    result = nonlin.audit(naive, **QUICK, plot=tmp_path / "naive.png")
    assert not result.passed and (tmp_path / "naive.png").stat().st_size > 1000
    assert repr(result) == str(result) and "max ULP" in str(result)
    for direction, trouble in (("forward", "overflows"), ("backward", "gives NaN")):
        start = re.search(rf"{direction}: {trouble} from x = (\S+)", str(result))
        assert 88.7 < float(start[1]) < 100
    assert re.search(r"forward: loses digits from x = -\S+ to -[3-7]\.", str(result))


def test_a_careful_one_passes_in_every_dtype():
    careful = nonlin.activation(lambda x: ops.softplus(x))
    assert nonlin.audit(careful, samples=64).passed


def test_a_root_an_infinity_and_an_estimate_are_no_failures():
    assert nonlin.audit(nonlin.activation(lambda x: x * torch.tanh(x) - 0.5), **QUICK).passed
    stepped = nonlin.activation(lambda x: torch.round(x))
    stepped.derivative(lambda x: 1)
    result = nonlin.audit(stepped, **QUICK)
    assert result.passed and "is an estimate" in str(result)


def test_a_peer_never_runs_our_kernels():
    mixed = nonlin.activation(lambda x: nonlin.silu(x) * x)
    peer, x = own.in_torch(own.variant_of(mixed)), torch.randn(9, requires_grad=True)
    with torch.profiler.profile() as profile:
        y = peer(x)
    assert not [each for each in profile.events() if "Activation" in each.name]
    torch.testing.assert_close(y, mixed(x))


@pytest.mark.parametrize(("factor", "matches"), [(1, True), (1.001, False)])
def test_a_supplied_derivative_is_compared_with_the_formulas(factor, matches):
    scaled = nonlin.activation(lambda x, gain=2.0: gain * ops.atan(x))
    scaled.derivative(lambda x, gain: {"gain": ops.atan(x) * factor})
    (row,) = nonlin.audit(scaled, **QUICK, direction="backward").rows
    assert row["passed"] == matches
    assert [note[:31] for note in row["notes"]] == ["the supplied derivative in gain"] * (
        not matches
    )


@pytest.mark.parametrize("library", [torch, ops], ids=["torch", "ops"])
def test_the_benchmarks_peers_run_the_same_formula(library):
    mine = nonlin.activation(lambda x, up: library.sin(x) * up)
    before = torch.get_num_threads(), nonlin.get_num_threads()
    options = {"dtype": torch.float32, "size": 4096, "rounds": 1, "threads": 1}
    result = nonlin.bench(mine, **options, peer="torch")
    assert result.passed and [list(row["speedup"]) for row in result.rows] == [["torch"]] * 2
    assert (torch.get_num_threads(), nonlin.get_num_threads()) == before


def test_an_eager_peer_has_the_supplied_derivative():
    stepped = nonlin.activation(lambda x: torch.round(x))
    stepped.derivative(lambda x: 1)
    assert nonlin.bench(stepped, dtype="float32", size=4096, rounds=1, peer=["torch"]).passed


def test_wrong_options_are_named():
    with pytest.raises(TypeError, match=r"'sizes'; did you mean size"):
        nonlin.bench(nonlin.relu, sizes=3)
    with pytest.raises(ValueError, match="unknown dtype"):
        nonlin.audit("relu", dtype="int8")
    with pytest.raises(TypeError, match=r"@nonlin\.activation"):
        nonlin.audit(torch.relu)


@pytest.mark.parametrize("place", ["of_my_own", "of_my_own.py"])
def test_the_commands_find_a_module_or_a_file(place, tmp_path, monkeypatch, capsys):
    (tmp_path / "of_my_own.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    assert cli.main(["source", f"{place}:bent"]) == 0
    printed = capsys.readouterr().out
    assert "__global__" in printed and "loading" not in printed
    assert cli.main(["audit", f"{place}:bent", "--dtype", "float32", "--samples", "64"]) == 0
    for name, cause in (("bnet", r"no 'bnet'.*bent"), ("plain", "no activation")):
        with pytest.raises(SystemExit):
            cli.main(["source", f"{place}:{name}"])
        assert re.search(cause, capsys.readouterr().err)
