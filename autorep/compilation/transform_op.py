"""The kernel's transform as a PyTensor Op, for models that other samplers and optimizers run."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from autorep.compilation.workspace import KernelAddressTable
from autorep.graph.traversal import Tensor
from autorep.numba_cache import jit_with_cache
from autorep.transforms.kernel import call_address, compile_kernel


class TransformOp(Op):
    """From the sampler's position to the point, followed by the log Jacobian.

    With an adjoint of that output as a second input, it returns the adjoint of the position.
    """

    def __init__(self, table: KernelAddressTable) -> None:
        self.table = table

    def make_node(self, *inputs: Tensor) -> Apply:
        output = pt.tensor(dtype="float64", shape=(self.table.size + (len(inputs) == 1),))
        return Apply(self, [pt.cast(each, "float64") for each in inputs], [output])

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list]) -> None:
        outputs[0][0] = _run_kernel(self.get_constants(), inputs[0], inputs[-1], len(inputs) > 1)

    def pullback(
        self, inputs: list[Tensor], _: list[Tensor], adjoints: list[Tensor]
    ) -> list[Tensor]:
        if len(inputs) > 1:
            raise NotImplementedError(
                "The transform of method='conditional' has no second derivative; "
                "use method='partial'."
            )
        return [self(inputs[0], adjoints[0])]

    def get_constants(self) -> tuple[int, ...]:
        """Return the addresses and sizes that `_run_kernel` unpacks."""
        functions = compile_kernel()
        return (
            self.table.address,
            functions.apply_forward.address,
            functions.apply_adjoint.address,
            self.table.work_size,
            self.table.segments["point"].start,
            self.table.size,
        )


@jit_with_cache
def _run_kernel(
    constants: tuple[int, ...], position: np.ndarray, adjoint: np.ndarray, is_adjoint: bool
) -> np.ndarray:
    table, apply_forward, apply_adjoint, work_size, point_start, size = constants
    # One buffer, read last of all, so that nothing is freed while the kernel has its address.
    buffer = np.zeros(work_size + 3 * (size + 1))
    position_start = work_size
    adjoint_start = position_start + size + 1
    result_start = adjoint_start + size + 1
    for i in range(size):
        buffer[position_start + i] = position[i]
    for i in range(size + 1 if is_adjoint else 0):
        buffer[adjoint_start + i] = adjoint[i]
    work = np.int64(buffer.ctypes.data)
    result = work + 8 * result_start
    status = call_address(
        apply_forward, table, work, work + 8 * position_start, result + 8 * size, 0
    )
    for i in range(size):
        buffer[result_start + i] = buffer[point_start + i]
    if is_adjoint and not status:
        point_bar = work + 8 * adjoint_start
        status = call_address(apply_adjoint, table, work, point_bar, point_bar + 8 * size, result)
    result_stop = result_start + size + (not is_adjoint)
    return buffer[result_start:result_stop] * (np.nan if status else 1.0)


@register_funcify_and_cache_key(TransformOp)
def _convert_to_numba(op: TransformOp, node: Apply, **_: Any) -> tuple[Callable, None]:
    constants = op.get_constants()  # valid in this process only, so there is no cache key

    @numba_njit
    def apply_forward(position: np.ndarray) -> np.ndarray:
        return _run_kernel(constants, position, position, False)

    @numba_njit
    def apply_adjoint(position: np.ndarray, adjoint: np.ndarray) -> np.ndarray:
        return _run_kernel(constants, position, adjoint, True)

    return (apply_forward if len(node.inputs) == 1 else apply_adjoint), None
