"""The one way in which a GPU back end fails."""


class KernelError(RuntimeError):
    """A GPU kernel could not be compiled, loaded or launched."""
