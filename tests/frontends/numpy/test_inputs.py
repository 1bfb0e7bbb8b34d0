"""What a NumPy user may pass."""

import pickle
import sys
import threading

import numpy as np
import pytest
from support.arrays import assert_same_bits, sample

import nonlin


def test_lists_and_scalars():
    assert_same_bits(nonlin.relu([[-1, 2.5]]), np.array([[0, 2.5]]))
    for value, kind in [(0.0, np.float64), (0, np.float64), (np.float32(0), np.float32)]:
        assert type(nonlin.sigmoid(value)) is kind
        assert (nonlin.sigmoid(value), nonlin.sigmoid.backward(2, value)) == (0.5, 0.5)
    assert type(nonlin.sigmoid(np.zeros(()))) is np.ndarray
    assert nonlin.swiglu(sample(3, "float16"), 2.0).dtype == np.float16


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "int32", "uint64"])
def test_integers_are_promoted_as_for_exp(dtype):
    x = np.arange(5).astype(dtype)
    assert_same_bits(nonlin.tanh(x), nonlin.tanh(x.astype(np.exp(x).dtype)))


def test_the_other_byte_order():
    x = sample(100)
    swapped = x.astype(x.dtype.newbyteorder())
    assert_same_bits(nonlin.gelu(swapped), nonlin.gelu(x))
    assert nonlin.gelu(swapped, inplace=True) is swapped
    assert_same_bits(swapped.astype(x.dtype), nonlin.gelu(x))


def test_memory_maps_and_read_only_arrays(tmp_path):
    x, path = sample((30, 40)), tmp_path / "x.npy"
    np.save(path, x)
    assert_same_bits(nonlin.silu(np.load(path, "r")), nonlin.silu(x))
    nonlin.silu(np.load(path, "r+"), inplace=True).flush()
    assert_same_bits(np.load(path), nonlin.silu(x))


def test_a_field_of_packed_records():
    records = np.zeros(300, [("tag", "u1"), ("x", "f4")])
    records["x"] = x = sample(300)
    nonlin.mish(records["x"], inplace=True)
    assert_same_bits(records["x"], nonlin.mish(x))
    assert not records["tag"].any()


@pytest.mark.parametrize("name", nonlin.activations)
def test_builtins_pickle_by_their_public_name(name):
    assert pickle.loads(pickle.dumps(getattr(nonlin, name))) is nonlin.activations[name]
    assert pickle.dumps(getattr(nonlin, name), 0).startswith(f"cnonlin\n{name}\n".encode())


def test_the_gil_is_released():
    x = np.zeros(1 << 24, np.float64)
    nonlin.gelu(x, inplace=True)
    seen, stop = [], threading.Event()

    def watch():
        # Holding the GIL throughout, a kernel would never be seen half done.
        while not stop.wait(0.0001):
            if x[0] != x[-1]:
                seen.append(True)

    mode, interval = threading.Thread(target=watch), sys.getswitchinterval()
    sys.setswitchinterval(10)
    mode.start()
    try:
        for _ in range(200):
            nonlin.softplus(x, threshold=1e9, beta=0.01, inplace=True)
            if seen:
                break
    finally:
        stop.set()
        mode.join()
        sys.setswitchinterval(interval)
    assert seen
