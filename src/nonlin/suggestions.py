"""What to say about a name that is not known."""

import difflib
from collections.abc import Collection


def suggest(word: str, names: Collection[str]) -> str:
    """The nearest name, or all of them if none is near."""
    near = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.7)
    return f"did you mean {near[0]}?" if near else f"choose from {', '.join(names)}"
