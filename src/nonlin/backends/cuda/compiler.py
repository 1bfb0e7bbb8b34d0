"""CUDA C++ to a loadable image. This needs NVRTC, but neither a driver nor a GPU."""

from collections.abc import Sequence
from typing import NamedTuple

from nonlin.backends.cuda import cache
from nonlin.backends.cuda.calls import api
from nonlin.utils.errors import KernelError, MissingExtraError

OLDEST_ARCHITECTURE = 75


class Compiled(NamedTuple):
    """What NVRTC made of a source."""

    image: bytes  # a cubin, or else PTX
    ptx: str
    log: str


def architectures() -> list[int]:
    """Those that the installed NVRTC can compile for, such as 90 for sm_90."""
    return list(api("nvrtc").nvrtcGetSupportedArchs())


def version() -> tuple[int, ...]:
    """NVRTC's. This is the first call into it, and so says what to install."""
    nvrtc = api("nvrtc").raw
    try:
        return tuple(nvrtc.nvrtcVersion()[1:])
    except (RuntimeError, OSError) as error:
        raise MissingExtraError(
            "this needs NVRTC, which could not be loaded: run pip install nvidia-cuda-nvrtc, or "
            "nvidia-cuda-nvrtc-cu12 beside cuda-bindings 12"
        ) from error


def image_for(source: str, architecture: int, options: Sequence[str] = ()) -> bytes:
    description = repr((source, list(options), version(), architecture))
    return cache.fetch(description, lambda: compile_for(source, architecture, options).image)


def compile_for(source: str, architecture: int, options: Sequence[str] = ()) -> Compiled:
    """A cubin, as an older driver refuses a newer NVRTC's PTX; PTX for a GPU new to NVRTC."""
    nvrtc = api("nvrtc")
    known = max(
        (supported for supported in architectures() if supported <= architecture),
        default=architecture,
    )
    target = f"sm_{known}" if known == architecture else f"compute_{known}"
    flags = [option.encode() for option in (f"--gpu-architecture={target}", *options)]
    program = nvrtc.nvrtcCreateProgram(source.encode(), b"nonlin.cu", 0, [], [])
    try:
        try:
            nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        except KernelError as error:
            raise KernelError(f"{error}\n{_text(_fetch(program, 'ProgramLog'))}") from None
        ptx = _fetch(program, "PTX")
        image = _fetch(program, "CUBIN") if known == architecture else ptx
        return Compiled(image, _text(ptx), _text(_fetch(program, "ProgramLog")))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: object, part: str) -> bytes:
    nvrtc = api("nvrtc")
    buffer = bytearray(getattr(nvrtc, f"nvrtcGet{part}Size")(program))
    getattr(nvrtc, f"nvrtcGet{part}")(program, buffer)
    return bytes(buffer)


def _text(raw: bytes) -> str:
    return raw.rstrip(b"\0").decode(errors="replace")
