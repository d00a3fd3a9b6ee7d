"""What CUDA graphs are to a GPU: a decode step's kernels, noted once and then called in a row.

A small model's step is short, and each layer's weights push Python's code out of the CPU's caches,
so a third of an eager step goes on the way to the kernels. This needs no compiler.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from merge3d_server.adapters.engine import (
    Attention,
    RMSNorm,
    SiluAndMul,
    get_forward_context,
    ir,
    override_forward_context,
)

MAX_STREAMS = 16  # each count has its own recording, which holds all the step's activations
_CHANGING = "query_start_loc", "seq_lens", "block_table", "slot_mapping", "scheduler_metadata"


def use_fused_kernels(model: Any) -> None:
    """vLLM ships these for a CPU, but leaves their work to its compiler."""
    for module in model.modules():
        if type(module) is RMSNorm:
            module.forward = partial(_norm, module.weight.data, module.variance_epsilon)
        elif type(module) is SiluAndMul:
            module.op, module.forward = torch.ops._C.silu_and_mul, module.forward_cuda
        elif type(module) is Attention:
            module.use_direct_call = True


def _norm(weight: Tensor, epsilon: float, x: Tensor, residual: Tensor | None = None) -> Any:
    if residual is None:  # Qwen3's queries and keys are slices, whose strides the kernel ignores
        return ir.ops.rms_norm.impls["vllm_c"].impl_fn(x.contiguous(), weight, epsilon)
    return ir.ops.fused_add_rms_norm.impls["vllm_c"].impl_fn(x, residual, weight, epsilon)


class Replay:
    """Stands in for the `forward` of a language model's body that one worker holds whole."""

    def __init__(self, forward: Callable[..., Tensor]) -> None:
        self._forward = forward
        self._steps: dict[int, _Step] = {}

    def __call__(
        self, ids: None, positions: Tensor, earlier: None, rows: Tensor, **fixed: Any
    ) -> Tensor:
        """Tensors in `fixed` must keep their address from step to step."""
        forward = partial(self._forward, **fixed)
        layers = get_forward_context().attn_metadata or {}
        metadata, *others = {id(each): each for each in layers.values()}.values() or [None]
        if others or not metadata or metadata.max_query_len > 1 or len(rows) > MAX_STREAMS:
            return forward(ids, positions, earlier, rows)
        if step := self._steps.get(len(rows)):
            return step(positions, rows, metadata)
        self._steps[len(rows)] = step = _Step(forward, positions, rows, metadata)
        return step.output.clone()


class _Step:
    """Runs a step on tensors of its own, which later steps fill or point elsewhere."""

    def __init__(
        self, forward: Callable[..., Tensor], positions: Tensor, rows: Tensor, metadata: Any
    ) -> None:
        for name, value in vars(metadata).items():
            if isinstance(value, Tensor) and name not in _CHANGING:  # replays would keep this one
                raise RuntimeError(f"a step whose attention reads {name} cannot be replayed")
        self._positions, self._rows = positions.clone(), rows.clone()
        self._changing = {name: getattr(metadata, name).detach() for name in _CHANGING}
        context, ours = get_forward_context(), replace(metadata, **self._changing)
        context = replace(
            context,
            attn_metadata=dict.fromkeys(context.attn_metadata, ours),
            slot_mapping=dict.fromkeys(context.slot_mapping, ours.slot_mapping),
        )
        with override_forward_context(context), _Recorder() as recorder:
            self.output = forward(None, self._positions, None, self._rows)
        self._calls = recorder.calls

    def __call__(self, positions: Tensor, rows: Tensor, metadata: Any) -> Tensor:
        self._positions.copy_(positions)
        self._rows.copy_(rows)
        for name, tensor in self._changing.items():
            tensor.set_(getattr(metadata, name))
        for call in self._calls:
            call()
        return self.output.clone()


class _Recorder(TorchDispatchMode):
    """Notes the operators that compute. Views and allocations live on in their arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(op._op, *args, **kwargs or {})
        result = call()
        assert not isinstance(result, int | float), f"a step that reads {op} cannot be replayed"
        if result is None or op._schema.is_mutable:
            self.calls.append(call)
        elif "empty" not in op.__name__ and not _memory(result) <= _memory(args):
            self.calls.append(lambda: result.copy_(call()))
        return result


def _memory(values: Any) -> set[int]:
    return {x.untyped_storage().data_ptr() for x in tree_leaves(values) if isinstance(x, Tensor)}
