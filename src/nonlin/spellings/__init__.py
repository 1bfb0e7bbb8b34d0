"""PyTorch's and NumPy's own spellings, and PyTorch's rules for gradients, on traced values."""

from nonlin.spellings.binding import translate
from nonlin.spellings.traced_value import TracedValue

__all__ = ["TracedValue", "translate"]
