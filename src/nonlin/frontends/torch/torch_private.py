"""Every name of PyTorch's that it may change without notice, and what we do if it has."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch

from nonlin.frontends.leanings import Leanings

LEANINGS = Leanings("PyTorch", "torch")
_find, _symbol = LEANINGS.find, partial(LEANINGS.symbol, Path(torch.__file__).parent / "lib")
_SLOWER = "calls take some microseconds longer"
_REPLAYED = "transforms and compilers get standard operators"
_KEPT = "patched models run their own code"


def _yes(*_: Any) -> bool:
    return True


# Who is watching. Where we cannot tell, we take it that someone is.
dispatch_modes = _find("_C._len_torch_dispatch_stack", _SLOWER) or _yes
in_function_mode = _find("_C._is_torch_function_mode_enabled", _SLOWER) or _yes
is_jit_tracing = _find("_C._is_tracing", _SLOWER) or torch.jit.is_tracing  # type: ignore[attr-defined]
in_functorch = _find("_C._are_functorch_transforms_active", _SLOWER) or _yes
without_function_modes = (
    _find("_C.DisableTorchFunction", "function modes see allocations") or nullcontext
)
_has_key = _find("_C._dispatch_tls_is_dispatch_key_included", _SLOWER)
_key = _find("_C.DispatchKey.PreDispatch", _SLOWER)
is_pre_dispatch = partial(_has_key, _key) if _has_key and _key else _yes
DUAL_LEVEL = vars(torch.autograd.forward_ad), "_current_level"  # -1 outside forward mode
_find("autograd.forward_ad._current_level", _SLOWER)

_levels = _find("_C._functorch.get_interpreter_stack", _REPLAYED)
_functionalize = _find("_C._functorch.TransformType.Functionalize", _REPLAYED)
is_legacy_batch = _find("_C._functorch.is_legacy_batchedtensor", _REPLAYED)
forward_mode = _find("autograd.forward_ad._set_fwd_grad_enabled", _REPLAYED)
outside_functorch = _find("_functorch.pyfunctorch.temporarily_clear_interpreter_stack", _REPLAYED)
_fake = _find("_subclasses.FakeTensor", _REPLAYED)
TRACED = _fake, _find("_subclasses.functional_tensor.FunctionalTensor", _REPLAYED)
CAN_TRANSFORM = all((_levels, _functionalize, is_legacy_batch, forward_mode, *TRACED))

_find("_C._FunctionBase.apply", _SLOWER)
exchange_table = _find("Tensor.__dlpack_c_exchange_api__", _SLOWER)
empty_quantized = _find("_empty_affine_quantized", "quantized tensors take an extra pass")
_base = _find("Tensor._base", "training in place makes a copy")
# PyTorch's own threads: a second pool would spin against them.
PARALLEL_FOR = _symbol("torch_cpu", "large calls are slower", "torch_parallel_for")
c_function = partial(_symbol, "torch_cpu", _SLOWER)
_WRAP = "_Z16THPVariable_WrapRKN2at10TensorBaseE"  # and as Windows spells it:
_WRAP_ON_WINDOWS = "?THPVariable_Wrap@@YAPEAU_object@@AEBVTensorBase@at@@@Z"
WRAP_HANDLE = _symbol("torch_python", _SLOWER, _WRAP, _WRAP_ON_WINDOWS)

_find("Tensor._version", _KEPT)
without_autocast = _find("_C._DisableAutocast", _KEPT)
without_dispatch_modes = _find("utils._python_dispatch._disable_current_modes", _KEPT)
next_node_number = _find("_C._autograd._get_sequence_nr", _KEPT)
_default_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", _KEPT)
_frame_callback = _find("_C._dynamo.eval_frame.get_eval_frame_callback", _KEPT)
_find("_C._FunctionBase._sequence_nr", _KEPT)
_find("_C._FunctionBase._raw_saved_tensors", _KEPT)
_find("_C._autograd.SavedTensor.data", _KEPT)
_find("Tensor._use_count", _KEPT)
_swap = _find("_C._swap_tensor_impl", _KEPT)
REPLICATE = "_replicate_for_data_parallel"  # the method by which DataParallel copies a module
CAN_REWIRE = bool(_base) and _KEPT not in LEANINGS.missing.values()


def in_forward_mode() -> bool:
    return bool(DUAL_LEVEL[0].get(DUAL_LEVEL[1]) != -1)


def is_functionalizing() -> bool:
    return in_functorch() and any(level.key() == _functionalize for level in _levels() or ())


def bare_apply(function: Any) -> Any:
    """`function.apply`, without its search for torch.func's transforms."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def base_of(tensor: torch.Tensor) -> Any:
    """What it is a view of, or else itself. None if we cannot tell."""
    return _base and (tensor if tensor._base is None else tensor._base)


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def has_saved_tensor_hooks() -> bool:
    return _default_hooks(True) is not None


def is_dynamo_active() -> bool:
    """True also between the graphs of a compiled function."""
    return bool(_frame_callback())


def saved_slots(node: Any) -> list[Any]:
    """Where an autograd node keeps its tensors."""
    found = [getattr(node, name) for name in _slot_names(node.__class__)]
    return [slot for each in found for slot in (each if type(each) is tuple else (each,)) if slot]


@lru_cache(maxsize=1024)
def _slot_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_statistics(node: Any) -> list[Any]:
    """What a fused norm worked out beside its result: the mean if any, then 1 / deviation."""
    return [
        getattr(node, f"_saved_result{n}") for n in (1, 2) if hasattr(node, f"_saved_result{n}")
    ]


def is_held_natively(tensor: torch.Tensor) -> bool:
    with without_function_modes():
        return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]


def become(stand_in: torch.Tensor, real: torch.Tensor) -> None:
    """The first object turns into the second tensor, graph and all. The second is spent."""
    _swap(stand_in, real)


def children_of(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Unlike `named_children`, it lists a shared child under each of its names."""
    held = getattr(module, "_modules", None) or dict(module.named_children())
    return [(name, child) for name, child in held.items() if child is not None]


def cuda_stream(index: int) -> Callable[[], int]:
    """The public way builds an object, which costs as much as a launch."""
    raw = _find("_C._cuda_getCurrentRawStream", _SLOWER)
    return partial(raw, index) if raw else lambda: torch.cuda.current_stream(index).cuda_stream


def mark_cacheable(function: Any, version: str) -> None:
    """Let AOTAutograd cache graphs that call it. The setting belongs to the calling thread."""
    marked = _find("_inductor.config.unsafe_marked_cacheable_functions", "compiles are not cached")
    if marked is not None:
        marked[f"{function.__module__}.{function.__name__}"] = version
