"""The memory that the kernel reads and writes: a shared address table, and per-thread buffers."""

import numpy as np

from autorep.compilation.compiler import CompiledFunction
from autorep.transforms import kernel
from autorep.transforms.cholesky_layout import CholeskyLayout
from autorep.transforms.kernel import FunctionAddresses, KernelArrays, WorkLengths


class KernelAddressTable:
    """The kernel's ``table`` for one transform. It is immutable, so threads can share it."""

    def __init__(
        self,
        arrays: KernelArrays,
        layout: CholeskyLayout,
        prior_function: CompiledFunction | None = None,
        density_function: CompiledFunction | None = None,
    ) -> None:
        # The table holds raw addresses, so their owners must stay referenced.
        self._arguments = (arrays, layout, prior_function, density_function)
        self.size = len(arrays.center) + layout.field_size
        pairs = {name: (array.ctypes.data, len(array)) for name, array in arrays._asdict().items()}
        self.segments: dict[str, slice] = {}
        self.work_size = 0
        for name, length in _compute_work_lengths(*self._arguments)._asdict().items():
            self.segments[name] = slice(self.work_size, self.work_size + length)
            pairs[name] = (8 * self.work_size, length)
            self.work_size += length
        functions = kernel.compile_kernel()
        pairs |= FunctionAddresses(
            density=_get_addresses(density_function),
            prior=_get_addresses(prior_function),
            transform=(functions.apply_forward.address, functions.apply_adjoint.address),
        )._asdict()
        self._pairs = np.array([pairs[name] for name in kernel.SLOT._fields], np.int64)
        self.address = self._pairs.ctypes.data

    def __reduce__(self) -> tuple:
        return KernelAddressTable, self._arguments


class Workspace:
    """One thread's work buffer for a table."""

    def __init__(self, table: KernelAddressTable) -> None:
        self.table = table
        self._work = np.zeros(table.work_size)
        self.get_segment("point")[table.size :] = 1  # the weights of the density's terms
        self.point = self.get_segment("point")[: table.size]
        self.user_data = np.array([table.address, self._work.ctypes.data], np.int64)
        self._position = np.zeros(table.size)
        self._value = np.zeros(1)
        # Stored, because `ctypes.data` takes longer than the transform of a small model.
        self.point_address = self.point.ctypes.data
        self._work_address = self._work.ctypes.data
        self._position_address = self._position.ctypes.data
        self._value_address = self._value.ctypes.data

    @property
    def evaluation_count(self) -> int:
        return int(self.get_segment("counters")[kernel.EVALUATION_COUNTER])

    def get_segment(self, name: str) -> np.ndarray:
        """Return a view of the segment for the field ``name`` of `WorkLengths`."""
        return self._work[self.table.segments[name]]

    def apply_forward(self, position: np.ndarray) -> float:
        """Set `point` to the image of ``position``. Returns the log Jacobian, or NaN on failure."""
        self._position[:] = position
        status = kernel.compile_kernel().apply_forward.ctypes(
            self.table.address, self._work_address, self._position_address, self._value_address, 0
        )
        return np.nan if status == kernel.FAILED else self._value[0]

    def compute_log_density(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log density, or -inf on failure, and its gradient."""
        self._position[:] = position
        gradient = np.zeros(len(position))
        status = kernel.compile_kernel().compute_log_density.ctypes(
            len(position),
            self._position_address,
            gradient.ctypes.data,
            self._value_address,
            self.user_data.ctypes.data,
        )
        return self._value[0] if status == kernel.SUCCESS else -np.inf, gradient

    def limit_warmup(self, initial_position: np.ndarray, draw_count: int, radius: float) -> None:
        """For ``draw_count`` draws, reject a position beyond ``radius`` from the last draw."""
        self.get_segment("last_draw")[:] = initial_position
        self.get_segment("warmup_limits")[:] = draw_count, radius

    def get_failures(self) -> list[tuple[int, np.ndarray]]:
        """Return the latest failed positions, each with the number of draws before it."""
        rings = self.get_segment("failures").reshape(
            kernel.FAILURE_KIND_COUNT, kernel.FAILURE_RING_LENGTH, -1
        )
        failure_counts = self.get_segment("counters")[kernel.FIRST_FAILURE_COUNTER :]
        return [
            (int(record[0]), record[1:].copy())
            for ring, failure_count in zip(rings, failure_counts, strict=True)
            for record in ring[: int(failure_count)]
        ]


def _get_addresses(compiled: CompiledFunction | None) -> tuple:
    return (compiled.function.address, compiled.table_address) if compiled else (0, 0)


def _compute_work_lengths(
    arrays: KernelArrays,
    layout: CholeskyLayout,
    prior_function: CompiledFunction | None,
    density_function: CompiledFunction | None,
) -> WorkLengths:
    size = len(arrays.center) + layout.field_size
    record_count = kernel.FAILURE_KIND_COUNT * kernel.FAILURE_RING_LENGTH if density_function else 0
    return WorkLengths(
        counters=kernel.FIRST_FAILURE_COUNTER + kernel.FAILURE_KIND_COUNT,
        point=density_function.input_size if density_function else size,
        result=density_function.output_size if density_function else 0,
        prior_inputs=prior_function.input_size if prior_function else 0,
        prior_outputs=prior_function.output_size if prior_function else 0,
        t=size,
        t_bar=size,
        marginal_slopes=len(arrays.marginal_indices),
        marginal_rates=len(arrays.marginal_indices),
        term_scales=len(arrays.hessians) // layout.storage_size - 1 if layout.storage_size else 0,
        p=layout.storage_size,
        p_bar=layout.storage_size,
        w=layout.field_size,
        x=layout.field_size,
        x_bar=layout.field_size,
        inverse_pivots=layout.field_size,
        conditional_scales=layout.field_size,
        scaled_row=layout.sparse_count,
        multipliers=len(layout.row),
        diagonal=layout.field_size,
        last_draw=size,
        warmup_limits=2,
        failures=record_count * (size + 1),
    )
