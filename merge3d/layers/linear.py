"""Matrix products through oneDNN on a CPU, where PyTorch's default can be half as fast."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def _on_onednn(x: Tensor) -> bool:
    if not (x.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    if x.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return x.dtype == torch.float32


def dot_rows(a: Tensor, b: Tensor) -> Tensor:
    """Every row of `a` [A, D] with every row of `b` [B, D], as [A, B]."""
    if _on_onednn(a):
        return torch.ops.mkldnn._linear_pointwise(a, b.contiguous(), None, "none", [], "")
    return F.linear(a, b)


class PackedLinear(nn.Module):
    """A linear layer with weights laid out for this CPU, and optionally its GELU in one pass."""

    def __init__(self, linear: nn.Linear, gelu: bool = False) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 1024)
        self._bias = None if linear.bias is None else linear.bias.detach()
        self._after: tuple[str, list[float], str] = (
            ("gelu", [], "none") if gelu else ("none", [], "")
        )

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            return _Frozen.apply(x, self)
        return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, *self._after)

    @cached_property
    def transposed(self) -> "PackedLinear":
        linear = nn.Linear(1, 1, bias=False)
        linear.weight = nn.Parameter(self._weight.to_dense().T.contiguous())
        return PackedLinear(linear)


class _Frozen(torch.autograd.Function):
    """Passes a gradient back through a packed layer that has no GELU."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: PackedLinear) -> Tensor:
        context.layer = layer
        return layer(x.detach())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.layer.transposed(gradients[0].detach()), None


def pack_linears(model: nn.Module, gelu: bool = False) -> None:
    """Repack `model`'s linear layers. With `gelu`, each fc1 takes over the GELU after it."""
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if not (isinstance(child, nn.Linear) and _on_onednn(child.weight)):
                continue
            fuse = gelu and name == "fc1"
            setattr(parent, name, PackedLinear(child, fuse))
            if fuse:
                slot = "activation_fn" if hasattr(parent, "activation_fn") else "activation"
                setattr(parent, slot, nn.Identity())


def widen_stream(model: nn.Module, dtype: torch.dtype) -> None:
    """Matrix products stay in `dtype`. Norms and the residual stream become float32."""
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d | PackedLinear):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
        else:
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.float()
