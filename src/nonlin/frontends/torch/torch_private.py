"""Every name of PyTorch's that it may change without notice, and what we do if it has."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from nonlin.backends.native.cpython import address_of
from nonlin.dtypes import FLOATS
from nonlin.frontends.leanings import Leanings

LEANINGS = Leanings("PyTorch")
_SLOWER = "calls take some microseconds longer"
_NO_RECOMPUTE = "patched models keep what they would recompute"


def _find(name: str, otherwise: Any, cost: str = _SLOWER) -> Any:
    return LEANINGS.find(f"torch.{name}", otherwise, cost)


def _yes(*_: Any) -> bool:
    return True


# Who is watching. Where we cannot tell, we take it that someone is.
dispatch_modes = _find("_C._len_torch_dispatch_stack", _yes)
in_function_mode = _find("_C._is_torch_function_mode_enabled", _yes)
is_jit_tracing = _find("_C._is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
in_functorch = _find("_C._are_functorch_transforms_active", _yes, f"{_SLOWER} and keep no masks")
_includes_key = _find("_C._dispatch_tls_is_dispatch_key_included", None)
_pre_dispatch = _find("_C.DispatchKey.PreDispatch", None)
_levels = _find("_C._functorch.get_interpreter_stack", None, "torch.func gets standard operators")
_functionalize = _find(
    "_C._functorch.TransformType.Functionalize", None, "torch.func gets them too"
)
is_legacy_batch = _find(
    "_C._functorch.is_legacy_batchedtensor", None, "unusual tensors get standard operators"
)
# (a dict, the key of an entry in it that is -1 unless forward-mode differentiation is on)
DUAL_LEVEL = vars(torch.autograd.forward_ad), "_current_level"
_find("autograd.forward_ad._current_level", None)

outside_functorch = _find(
    "_functorch.pyfunctorch.temporarily_clear_interpreter_stack", None, "torch.func keeps no masks"
)
forward_mode = _find(
    "autograd.forward_ad._set_fwd_grad_enabled", None, "forward mode gets standard operators"
)
exchange_table = _find("Tensor.__dlpack_c_exchange_api__", None)
empty_quantized = _find("_empty_affine_quantized", None, "quantized tensors take an extra pass")
TRACED = (
    _find("_subclasses.FakeTensor", None, "compilers get standard operators"),
    _find("_subclasses.functional_tensor.FunctionalTensor", None, "compilers get them too"),
)


def _symbol(library: str, names: tuple[str, ...], cost: str = _SLOWER) -> Any:
    """A function of one of PyTorch's libraries, under the first of the names that it has."""
    for file, name in product((f"lib{library}.so", f"lib{library}.dylib", f"{library}.dll"), names):
        with suppress(OSError, AttributeError):
            return getattr(ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / file)), name)
    LEANINGS.lacks(names[0], cost)
    return None


def _c_allocator() -> Any:
    """The addresses of (make a handle, wrap it as a tensor, drop it), and the codes they take."""
    # As the C++ compilers of Linux and macOS, and then of Windows, spell THPVariable_Wrap.
    wrap = (
        "_Z16THPVariable_WrapRKN2at10TensorBaseE",
        "?THPVariable_Wrap@@YAPEAU_object@@AEBVTensorBase@at@@@Z",
    )
    dtypes = [*FLOATS, "uint8"]
    names = [
        "empty_strided",
        "delete_tensor_object",
        "device_type_cpu",
        *(f"dtype_{each}" for each in dtypes),
    ]
    found = [
        _symbol("torch_python", wrap),
        *(_symbol("torch_cpu", (f"aoti_torch_{n}",)) for n in names),
    ]
    if not all(found):
        return None
    codes = dict(zip(["cpu", *dtypes], [each() for each in found[3:]], strict=True))
    return address_of(found[1]), address_of(found[0]), address_of(found[2]), codes


C_ALLOCATOR = _c_allocator()
# PyTorch's own threads: a second pool would spin against them.
PARALLEL_FOR = address_of(_symbol("torch_cpu", ("torch_parallel_for",), "large calls are slower"))

# For `nonlin.models`.
_base = _find("Tensor._base", None, "calls that train in place make a copy")
_version = _find("Tensor._version", None, _NO_RECOMPUTE)
is_alias_of = _find("_C._is_alias_of", _yes, "patched models fuse less")
has_global_hooks = _find("nn.modules.module._has_any_global_hook", _yes, "nothing is fused")
without_autocast = _find("_C._DisableAutocast", None, _NO_RECOMPUTE)
next_node_number = _find("_C._autograd._get_sequence_nr", None, _NO_RECOMPUTE)
_default_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", None, _NO_RECOMPUTE)
_backward_id = _find("_C._current_graph_task_id", None, _NO_RECOMPUTE)
_frame_callback = _find("_C._dynamo.eval_frame.get_eval_frame_callback", None, _NO_RECOMPUTE)
_saved = _find("_C._FunctionBase._raw_saved_tensors", None, _NO_RECOMPUTE)
_number = _find("_C._FunctionBase._sequence_nr", None, _NO_RECOMPUTE)
CAN_RECOMPUTE = all(
    (
        _base,
        _version,
        without_autocast,
        next_node_number,
        _default_hooks,
        _backward_id,
        _frame_callback,
        _saved,
        _number,
    )
)
SAVED_PREFIX = "_raw_saved_"  # of the attributes of an autograd node that hold its saved tensors


def is_pre_dispatch() -> bool:
    return _includes_key is None or _pre_dispatch is None or _includes_key(_pre_dispatch)


def in_forward_mode() -> bool:
    return bool(DUAL_LEVEL[0].get(DUAL_LEVEL[1]) != -1)


def is_functionalizing() -> bool:
    if not in_functorch():
        return False
    if _levels is None or _functionalize is None:
        return True
    return any(level.key() == _functionalize for level in _levels() or ())


def may_be_view(tensor: torch.Tensor) -> bool:
    return _base is None or tensor._base is not None


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: torch.Tensor) -> int | None:
    return None if _version is None else tensor._version


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def others_have_the_graph() -> bool:
    """Whether there are default saved-tensor hooks, a backward pass, or Dynamo between breaks."""
    return _default_hooks(True) is not None or _backward_id() != -1 or bool(_frame_callback())


def has_hooks(module: torch.nn.Module) -> bool:
    names = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(getattr(module, name, True) for name in names) or has_global_hooks()


def cuda_stream(index: int) -> Callable[[], int]:
    """The public way builds an object, which costs as much as a launch."""
    raw = _find("_C._cuda_getCurrentRawStream", None)
    return partial(raw, index) if raw else lambda: torch.cuda.current_stream(index).cuda_stream


def constant_to_dynamo(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True
    return function


def mark_cacheable(function: Any, version: str) -> None:
    """Let AOTAutograd cache graphs that call it. The setting belongs to the calling thread."""
    marked = _find("_inductor.config.unsafe_marked_cacheable_functions", {}, "compiles are slower")
    marked[f"{function.__module__}.{function.__name__}"] = version
