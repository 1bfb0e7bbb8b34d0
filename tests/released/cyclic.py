"""A model whose child refers back to it. Release 0.1 pickled `made()` as 0.1/cyclic.pickle."""

from torch import nn

import nonlin


class Listening(nn.Sequential):
    def hear(self, module, inputs, output):
        self.heard = output.shape


def made():
    """The child comes first, so pickle fills the model before it."""
    model = Listening(nn.Sequential(nn.Linear(8, 8), nn.SiLU()), nn.GELU(), nn.Linear(8, 8))
    model[0].register_forward_hook(model.hear)
    nonlin.patch(model, recompute=True, exclude=["0"])
    return model[0], model
