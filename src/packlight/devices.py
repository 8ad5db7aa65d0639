"""Moving tensors to a device without making the host wait for it."""

import torch
from torch import Tensor


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. A plain copy to a GPU would first wait for all the work that is queued there."""
    if tensor.is_cpu and device.type == "cuda":
        # Always a copy: the caller may write to its own at once, and an expanded one cannot be pinned.
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device)
