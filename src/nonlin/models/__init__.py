"""Our kernels in a PyTorch model that was written without them."""

from nonlin.utils.extras import require

require("torch", extra="torch")

from nonlin.models.forwards import SwappedFunction, attach, blank  # noqa: E402
from nonlin.models.migration import revive  # noqa: E402
from nonlin.models.patching import patch, unpatch  # noqa: E402

__all__ = ["patch", "unpatch"]

# The only names of ours that a pickled model holds. Every later release must keep them.
attach.__module__ = blank.__module__ = revive.__module__ = SwappedFunction.__module__ = __name__
