"""NumPy calls behave as a ufunc's do. The reference is SciPy's real one, or NumPy's own."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from support.arrays import assert_same_bits, sample
from support.tools import need_module, run_python

import nonlin

pd, xr, da = map(need_module, ("pandas", "xarray", "dask.array"))


def silu(x):
    return x * expit(x)


def test_a_series_keeps_its_labels():
    df = pd.DataFrame({"z": [-2.0, 0.0, 2.0]})
    df["p"] = nonlin.sigmoid(df.z.sort_values(ascending=False))
    assert df.p.round(3).tolist() == [0.119, 0.5, 0.881]
    pd.testing.assert_frame_equal(nonlin.sigmoid(df), expit(df))
    nullable = pd.Series([1, None], dtype="Float64")
    pd.testing.assert_series_equal(nonlin.sigmoid(nullable), expit(nullable))


def test_labels_are_aligned_in_inputs_parameters_and_gradients():
    gate = pd.Series([-1.0, 2.0, 3.0], list("abc"))
    up = pd.Series([5.0, 7.0, 11.0], list("cbd"))
    same = pd.testing.assert_series_equal
    same(nonlin.swiglu(gate, up), silu(gate) * up)
    same(nonlin.leaky_relu(-abs(gate), up), -abs(gate) * up)
    same(nonlin.sigmoid.backward(up, gate), up * expit(gate) * expit(-gate))
    same(nonlin.swiglu.backward(1.0, gate, gate[::-1])[1], silu(gate))
    codes = pd.Series(np.array([0, 255], np.uint8), ["x", "y"])
    same(nonlin.sigmoid.quantized(codes, 0.1, 128), codes)


def test_a_name_that_pandas_has_an_operator_for():
    @nonlin.activation
    def add(x, y):
        return x - y

    assert add(pd.Series([3.0]), pd.Series([1.0])).tolist() == [2]


def test_pandas_destinations():
    series, out = pd.Series([-1.0, 2.0], [5, 3]), np.zeros(2)
    assert nonlin.relu(series, out=out) is out and out.tolist() == [0, 2]
    assert nonlin.relu(series, inplace=True) is series and series.to_dict() == {5: 0, 3: 2}


def test_xarray_broadcasts_by_name():
    x = xr.DataArray(sample((3, 3), "float64"), {"row": [7, 8, 9]}, ["row", "column"])
    slope = xr.DataArray([1.0, 2.0, 3.0], {"row": [9, 8, 7]})
    xr.testing.assert_allclose(nonlin.swiglu(x, x.T), silu(x) * x)
    xr.testing.assert_allclose(nonlin.prelu(x, slope), x.where(x > 0, x * slope))
    xr.testing.assert_allclose(
        nonlin.leaky_relu.backward(1.0, x, slope)[1], x.clip(max=0).sum("column")
    )
    xr.testing.assert_allclose(
        nonlin.sigmoid(x.to_dataset(name="a")), expit(x.to_dataset(name="a"))
    )


def test_packed_arrays_keep_the_labels_of_their_other_axes():
    values = sample((3, 4), "float64")
    frame = pd.DataFrame(values, [9, 8, 7], list("abcd"))
    named = xr.DataArray(frame, dims=["row", "column"])
    for packed in (frame, named, da.from_array(values, 2), np.ma.masked_greater(values, 99)):
        y, dx = nonlin.glu(packed), nonlin.glu.backward(1.0, packed)
        assert type(y) is type(dx) is type(packed)
        assert_same_bits(y, nonlin.glu(values))
        assert_same_bits(dx, nonlin.glu.backward(1.0, values))
    assert nonlin.glu(frame).index.tolist() == nonlin.glu(named).row.values.tolist() == [9, 8, 7]


def test_dask_stays_lazy():
    def explode(block):
        raise AssertionError("it was computed")

    lazy = da.ones((4, 6), chunks=2, dtype="f4").map_blocks(explode, meta=np.empty((0, 0), "f4"))
    results = [
        nonlin.elu(lazy, 0.5),
        nonlin.swiglu(lazy),
        *nonlin.prelu.backward(1.0, lazy, lazy[0]),
    ]
    assert [(type(each), each.dtype) for each in results] == [(da.Array, np.float32)] * 4
    assert isinstance(nonlin.gelu(xr.DataArray(lazy)).data, da.Array)


def test_dask_tells_parameters_apart_and_sums_across_blocks():
    x, weight = sample((4, 6), "float64"), sample(6, "float64", 1)
    lazy = da.from_array(x, 2)
    assert_same_bits(
        (nonlin.elu(lazy, 1.0) - nonlin.elu(lazy, 2.0)).compute(), nonlin.elu(x) - nonlin.elu(x, 2)
    )
    found = nonlin.prelu.backward(1.0, lazy, weight)[1]
    np.testing.assert_allclose(found.compute(), np.minimum(x, 0).sum(0))


def test_dasks_distributed_scheduler():
    need_module("distributed")
    run_python("""
        import dask.array as da, distributed, numpy as np, nonlin

        @nonlin.activation
        def own(x, gain=1.0):
            return gain * nonlin.gelu(x)

        x = np.linspace(-3, 3, 40)
        with distributed.Client(n_workers=1, dashboard_address=None, host="127.0.0.1"):
            for f in (nonlin.gelu, lambda x: own(x, 2.0), lambda x: nonlin.swiglu(x, x)):
                assert (f(da.from_array(x, 10)).compute() == f(x)).all()
    """)


def test_masks_survive():
    x = np.ma.masked_less(sample((3, 4), "float64"), 0)
    up = np.ma.array([1.0, 2, 3, 4], mask=[0, 0, 1, 0])
    out = np.ma.zeros((3, 4))
    for ours, theirs in [
        (nonlin.sigmoid(x), expit(x)),
        (nonlin.sigmoid(x, out=out), expit(x)),
        (nonlin.sigmoid(x.copy(), inplace=True), expit(x)),
        (nonlin.swiglu(x, up), silu(x) * up),
        (nonlin.sigmoid.backward(up, x), up * expit(x) * expit(-x)),
        (nonlin.leaky_relu.backward(1.0, -x, up)[1], (-x * (up > 0)).sum(0)),
    ]:
        assert (np.ma.getmaskarray(ours) == np.ma.getmaskarray(theirs)).all()
        np.testing.assert_allclose(ours.compressed(), theirs.compressed())
    assert nonlin.sigmoid(np.ma.masked) is np.ma.masked


def test_subclasses():
    class Tagged(np.ndarray):
        pass

    class Choosy(np.ndarray):
        def __array_ufunc__(self, *args, **kwargs):
            return NotImplemented

    x = sample(4)
    assert type(nonlin.tanh(x.view(Tagged))) is type(np.tanh(x.view(Tagged))) is Tagged
    assert type(nonlin.tanh(x.view(Choosy))) is np.ndarray
    assert_same_bits(nonlin.tanh(x.view(Choosy), inplace=True), nonlin.tanh(sample(4)))


@pytest.mark.parametrize("where", [False, True, [True, False, True], [[True], [False]]], ids=str)
def test_where(where):
    x = sample((2, 3))
    for call in (nonlin.sigmoid, lambda x, **options: nonlin.swiglu(x, x, **options)):
        out, expected = np.full_like(x, 7), np.where(where, call(x), np.float32(7))
        assert call(x, out=out, where=where) is out
        assert_same_bits(out, expected)
        assert_same_bits(call(x.copy(), inplace=True, where=where), np.where(where, call(x), x))
        assert_same_bits(np.where(where, call(x, where=where), np.float32(7)), expected)
    assert nonlin.sigmoid(x, out=(out,), where=where) is out


def test_a_bad_where_writes_nothing():
    x, out = sample(3), np.zeros(3, "f4")
    for where, error in [([1.0, 0, 1], TypeError), ([True, False], ValueError)]:
        with pytest.raises(error, match="where"):
            nonlin.sigmoid(x, out=out, where=where)
    assert not out.any()
    with pytest.raises(TypeError, match="where= is for NumPy"):
        nonlin.sigmoid(torch.ones(3), where=torch.ones(3, dtype=torch.bool))


def test_a_broadcast_mask_has_the_results_shape():
    y = nonlin.hardtanh(np.full((2, 2), 5.0), np.zeros(2), np.ma.array([1.0, 2], mask=[0, 1]))
    assert y.tolist() == [[1, None], [1, None]]


def test_labels_with_nothing_in_common_pair_up_by_position():
    df = pd.DataFrame(sample((3, 4), "float64"))
    expected = silu(df.iloc[:, :2]) * df.iloc[:, 2:].to_numpy()
    pd.testing.assert_frame_equal(nonlin.swiglu(df.iloc[:, :2], df.iloc[:, 2:]), expected)
    series = pd.Series([0.0, 0], list("ab"))
    assert nonlin.sigmoid.backward(pd.Series([4.0, 8]), series).to_dict() == {"a": 1, "b": 2}


def test_a_series_goes_with_a_frames_columns():
    df = pd.DataFrame({"a": [-1.0, -2], "b": np.array([-3, -4], "i1")})
    slopes = pd.Series({"b": 10.0, "a": 0.1})
    pd.testing.assert_frame_equal(nonlin.leaky_relu(df, slopes), df * slopes)
    assert nonlin.leaky_relu.backward(1.0, df, slopes)[1].to_dict() == {"a": -3, "b": -7}
    pd.testing.assert_frame_equal(nonlin.sigmoid(df), expit(df.astype(float)))


def test_where_and_out_go_by_label_too():
    series = pd.Series([-2.0, 0, 2], list("abc"))
    assert nonlin.relu(series, out=np.ones(3), where=(series > 0)[::-1]).tolist() == [1, 1, 2]
    assert nonlin.relu(series[::-1], out=series * 0).tolist() == [0, 0, 2]
    lazy = da.ones(4, chunks=2).map_blocks(lambda block: 1 / 0, meta=np.empty(0))
    assert isinstance(nonlin.relu(lazy, where=lazy > 0), da.Array)


def test_what_labels_cannot_describe_is_a_plain_array_or_an_error():
    y = nonlin.swiglu(xr.DataArray(np.ones((2, 1))), np.ones((2, 2)))
    assert type(y) is np.ndarray and y.shape == (2, 2)
    with pytest.raises(ValueError, match="grad_output has shape"):
        nonlin.sigmoid.backward(np.ones((2, 3)), pd.Series([0.0, 0, 0]))
