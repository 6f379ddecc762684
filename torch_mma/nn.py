"""Modules whose products are this package's."""

from typing import Any

import torch
from torch import Tensor

from .functional import checked_controls, linear

__all__ = ["Linear"]

torch.fx.wrap("linear")  # symbolic_trace cannot follow its checks


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with the same parameters and state dict. `controls` go to each call of `torch_mma.linear`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **controls: Any,
    ) -> None:
        checked_controls(controls)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.controls = controls

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, **self.controls)

    def extra_repr(self) -> str:
        return ", ".join([super().extra_repr(), *(f"{name}={value}" for name, value in self.controls.items())])
