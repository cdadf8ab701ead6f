"""A tensor on an accelerator travels through the host, and arrives on the receiver's own device."""

import torch


def on_own_device(tensor: torch.Tensor) -> torch.Tensor:
    """The sender's index means nothing here: this worker may have another card, or none."""
    from oarlock.comm import device  # a job that sends only CPU tensors does not load it

    # The copy blocks, since the function that gets the tensor may use it on any stream.
    return tensor.to(device())
