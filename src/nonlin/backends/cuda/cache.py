"""Compiled images on disk, so that a process or a rank need not wait for NVRTC.

Any process may write or delete an entry at any time. Whatever goes wrong only costs a compile.
"""

import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

MOST_BYTES = 128 << 20
_SEAL = hashlib.sha256().digest_size


def folder() -> Path:
    given = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME", "")
    return (Path(given) if os.path.isabs(given) else Path.home() / ".cache") / "nonlin" / "cuda"


def fetch(description: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, which must follow from the description alone."""
    key = hashlib.sha256(description.encode()).hexdigest()
    with suppress(OSError, RuntimeError):  # the latter if there is no home
        path = folder() / key
        entry = path.read_bytes()
        if entry == _sealed(key, entry[_SEAL:]):
            with suppress(OSError):
                os.utime(path)
            return entry[_SEAL:]
    image = make()
    with suppress(OSError, RuntimeError):
        _store(folder() / key, _sealed(key, image))
    return image


def _sealed(key: str, image: bytes) -> bytes:
    return hashlib.sha256(key.encode() + image).digest() + image


def _store(path: Path, entry: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(entry)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    _trim(path.parent)


def _trim(where: Path) -> None:
    """Delete the least recently used, and with them any draft that a killed process left."""
    entries = []
    for path in where.iterdir():
        with suppress(OSError):
            facts = path.stat()
            entries.append((facts.st_mtime, facts.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MOST_BYTES:
            with suppress(OSError):
                path.unlink()
