"""PyTorch's and NumPy's own spellings, and PyTorch's rules for gradients, on traced values."""

from nonlin.tracing.binding import translate
from nonlin.tracing.traced_value import TracedValue

__all__ = ["TracedValue", "translate"]
