"""The conditional transform and its adjoint, compiled once for all models.

From the sampler's position ``v`` it computes the hyperparameters ``phi`` and the latent field
``x``::

    t = v + U (gain * U'v)                   a constant low-rank correction
    phi = marginal_transform(t[:len(phi)])
    w = tail_transform(t[len(phi):])
    P = Q(phi) + sum_k s_k(phi) H_k = L L'
    x = L^-T (L^-1 (b - H offset(phi)) + w)

``P`` is factored as ``L D L'`` in one flat array: the diagonal ``d`` of the ``n`` sparse columns,
their entries ``m`` below it, the dense rows of the ``g`` global coordinates, and the dense corner
by columns. ``b`` is stored as one more dense row, so that the factorization also solves for it.
``q`` holds the outputs of the compiled prior function. The suffix ``_bar`` marks an adjoint.

The functions take addresses, hold no lock and allocate nothing. ``table`` is the address of one
pair of integers for each `SLOT`, and ``work`` that of a buffer with the segments `WorkLengths`.
Everything that they inline is in this file, because Numba's disk cache watches no other.
"""

import math
from collections import namedtuple
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import carray, float64, int64, types, uint32
from numba.extending import intrinsic

from autorep.numba_cache import verify_cache_entries

# Replaces a gradient of exactly zero, as between two Laplace terms: nutpie panics if it gets one
# in the first update of its mass matrix.
ZERO_GRADIENT_SUBSTITUTE = 1e-100

# Statuses. An imprecise point is written, but has too few correct digits to be sampled.
SUCCESS = 0
FAILED = 1
IMPRECISE = 2

# The indices in `WorkLengths.counters`. A failure count for each kind follows the last.
EVALUATION_COUNTER = 0
DRAW_COUNTER = 1
FIRST_FAILURE_COUNTER = 2
# The transform and the density, which can fail by itself, have a ring buffer of failures each.
FAILURE_KIND_COUNT = 2
FAILURE_RING_LENGTH = 4

KNOTS = np.linspace(-3.5, 3.5, 29)  # of a marginal transform
KNOT_SPACING = KNOTS[1] - KNOTS[0]
_FIRST_KNOT = KNOTS[0]
_LAST_KNOT_INDEX = len(KNOTS) - 1

_MIN_RELATIVE_PIVOT = 1e-12
MIN_RELATIVE_SCALE = 1e-13  # below this ratio of scale to value, rounding erases a deviation
_MIN_PIVOT_PRODUCT = 1e-100
_MAX_PIVOT_PRODUCT = 1e100

_NO_INDICES = np.zeros(0, np.uint32)
_NO_FLOATS = np.zeros(0)


class KernelArrays(NamedTuple):
    """The kernel's read-only data: flat arrays, each with the dtype of its default."""

    order: np.ndarray = _NO_INDICES  # the field coordinate at each position in the factorization
    row: np.ndarray = _NO_INDICES  # of each sparse entry, sorted by column
    column: np.ndarray = _NO_INDICES
    # Each pair of entries in one column updates a target.
    update_later: np.ndarray = _NO_INDICES
    update_earlier: np.ndarray = _NO_INDICES
    update_target: np.ndarray = _NO_INDICES
    # P[prior_target] += prior_weight * q[prior_source]
    prior_target: np.ndarray = _NO_INDICES
    prior_source: np.ndarray = _NO_INDICES
    prior_weight: np.ndarray = _NO_FLOATS
    # b[offset_target] += s_k * offset_weight * q[offset_source]
    offset_target: np.ndarray = _NO_INDICES
    offset_source: np.ndarray = _NO_INDICES
    offset_weight: np.ndarray = _NO_FLOATS
    offset_ends: np.ndarray = _NO_INDICES  # of the entries for each k
    hessians: np.ndarray = _NO_FLOATS  # a row for each H_k with b_k, in the layout of P
    # s_0 = 1, and log s_k = noise_slopes[k - 1] @ (phi - reference_phi)
    noise_slopes: np.ndarray = _NO_FLOATS
    reference_phi: np.ndarray = _NO_FLOATS
    # phi = center + scale * t, for a hyperparameter without a marginal transform
    center: np.ndarray = _NO_FLOATS
    scale: np.ndarray = _NO_FLOATS
    marginal_indices: np.ndarray = _NO_INDICES  # the hyperparameters with a marginal transform
    knot_values: np.ndarray = _NO_FLOATS
    knot_log_slopes: np.ndarray = _NO_FLOATS
    tail_indices: np.ndarray = _NO_INDICES  # the positions with a tail transform
    tail_weights: np.ndarray = _NO_FLOATS
    directions: np.ndarray = _NO_FLOATS  # U'
    direction_gains: np.ndarray = _NO_FLOATS
    linear_log_jacobian: np.ndarray = _NO_FLOATS  # of `scale` and the low-rank correction


class WorkLengths(NamedTuple):
    """The number of floats in each segment of one thread's work buffer."""

    counters: int
    point: int  # phi and x, then a weight for each term of the density
    result: int  # the terms of the density, then its gradient
    prior_inputs: int
    prior_outputs: int
    t: int
    t_bar: int
    marginal_slopes: int
    marginal_rates: int  # the derivatives of the log slopes
    term_scales: int  # s_k for k > 0
    p: int
    p_bar: int
    w: int
    x: int
    x_bar: int
    inverse_pivots: int
    conditional_scales: int  # the square roots of the inverse pivots
    scaled_row: int
    multipliers: int  # the sparse entries of L
    diagonal: int  # of P, before the factorization
    last_draw: int
    warmup_limits: int  # a number of draws and a radius
    failures: int


class FunctionAddresses(NamedTuple):
    """The C functions that the kernel calls."""

    density: tuple[int, int]  # a compiled function and its own table
    prior: tuple[int, int]
    transform: tuple[int, int]  # apply_forward and apply_adjoint


# The table holds an address and a length for each array, a byte offset and a length for each work
# segment, and then the function addresses. The indices are NumPy integers, since Numba would
# compile a function once more for each literal that it is given.
_SLOT_NAMES = KernelArrays._fields + WorkLengths._fields + FunctionAddresses._fields
_Slots = namedtuple("_Slots", _SLOT_NAMES)  # type: ignore[misc]
SLOT: Any = _Slots(*np.arange(len(_SLOT_NAMES)))

_OPTIONS = {"fastmath": {"reassoc", "contract", "arcp", "nsz"}, "error_model": "numpy"}
_jit_inline = numba.njit(
    no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS
)


@intrinsic
def as_pointer(context: Any, address: Any) -> Any:
    """Convert an integer address to a void pointer."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(int64), generate_code


@intrinsic
def call_address(context: Any, address: Any, a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
    """Call the C function of five integers at ``address``."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 5)
        function = builder.inttoptr(arguments[0], function_type.as_pointer())
        return builder.call(function, arguments[1:])

    return int64(*[int64] * 6), generate_code


@_jit_inline
def _get_pair(table: int, slot: int) -> tuple[int, int]:
    pair = carray(as_pointer(table + 16 * slot), 2, int64)
    return pair[0], pair[1]


@_jit_inline
def _get_segment(table: int, work: int, slot: int) -> np.ndarray:
    offset, length = _get_pair(table, slot)
    return carray(as_pointer(work + offset), length, float64)


@_jit_inline
def _get_floats(table: int, slot: int) -> np.ndarray:
    address, length = _get_pair(table, slot)
    return carray(as_pointer(address), length, float64)


@_jit_inline
def _get_indices(table: int, slot: int) -> np.ndarray:
    address, length = _get_pair(table, slot)
    return carray(as_pointer(address), length, uint32)


@_jit_inline
def _call_compiled(table: int, work: int, function: int, inputs: int, outputs: int) -> int:
    """Call a `CompiledFunction` on two work segments. The last three arguments are slots."""
    address, function_table = _get_pair(table, function)
    input_address = work + _get_pair(table, inputs)[0]
    output_address = work + _get_pair(table, outputs)[0]
    return call_address(address, input_address, output_address, 0, 1, function_table)


@_jit_inline
def _split_matrix(table: int, work: int, slot: int) -> tuple:
    """Return the diagonal, the sparse entries, the dense rows and the dense corner of ``P``."""
    n = _get_pair(table, SLOT.scaled_row)[1]
    entry_count = _get_pair(table, SLOT.row)[1]
    g = _get_pair(table, SLOT.order)[1] - n
    address = work + _get_pair(table, slot)[0]
    return (
        carray(as_pointer(address), n, float64),
        carray(as_pointer(address + 8 * n), entry_count, float64),
        carray(as_pointer(address + 8 * (n + entry_count)), (g + 1, n), float64),
        carray(as_pointer(address + 8 * (n + entry_count + (g + 1) * n)), (g, g + 1), float64),
    )


@_jit_inline
def _get_pattern(table: int) -> tuple:
    return _get_indices(table, SLOT.row), _get_indices(table, SLOT.column)


@_jit_inline
def _get_updates(table: int) -> tuple:
    return (
        _get_indices(table, SLOT.update_later),
        _get_indices(table, SLOT.update_earlier),
        _get_indices(table, SLOT.update_target),
    )


@_jit_inline
def _dot_product(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@_jit_inline
def _add_scaled(destination: np.ndarray, factor: float, values: np.ndarray) -> None:
    for i in range(len(destination)):
        destination[i] += factor * values[i]


@_jit_inline
def _copy_values(destination: np.ndarray, values: np.ndarray) -> None:
    for i in range(min(len(destination), len(values))):
        destination[i] = values[i]


@_jit_inline
def _apply_low_rank_correction(table: int, v: np.ndarray, t: np.ndarray) -> None:
    """Compute ``t`` from ``v``. The correction is symmetric, and so is its own adjoint."""
    directions = _get_floats(table, SLOT.directions)
    gains = _get_floats(table, SLOT.direction_gains)
    _copy_values(t, v)
    for k in range(len(gains)):
        direction = directions[k * len(v) : (k + 1) * len(v)]
        _add_scaled(t, gains[k] * _dot_product(direction, v), direction)


@_jit_inline
def _transform_hyperparameters(table: int, work: int) -> float:
    """Compute ``phi`` from ``t``, and return the log Jacobian of the marginal transforms.

    Their log slope is linear between the knots, and constant outside them.
    """
    t = _get_segment(table, work, SLOT.t)
    phi = _get_segment(table, work, SLOT.point)
    center = _get_floats(table, SLOT.center)
    scale = _get_floats(table, SLOT.scale)
    for i in range(len(center)):
        phi[i] = center[i] + scale[i] * t[i]
    values = _get_floats(table, SLOT.knot_values)
    log_slopes = _get_floats(table, SLOT.knot_log_slopes)
    slopes = _get_segment(table, work, SLOT.marginal_slopes)
    rates = _get_segment(table, work, SLOT.marginal_rates)
    marginal_indices = _get_indices(table, SLOT.marginal_indices)
    log_jacobian = 0.0
    for k in range(len(marginal_indices)):
        i = marginal_indices[k]
        position = (t[i] - _FIRST_KNOT) / KNOT_SPACING
        is_inside = 0 <= position < _LAST_KNOT_INDEX
        knot = int(position) if is_inside else (_LAST_KNOT_INDEX if position > 0 else 0)
        index = k * (_LAST_KNOT_INDEX + 1) + knot
        distance = (position - knot) * KNOT_SPACING
        rates[k] = (log_slopes[index + 1] - log_slopes[index]) / KNOT_SPACING if is_inside else 0.0
        exponent = rates[k] * distance
        knot_slope = math.exp(log_slopes[index])
        growth = math.expm1(exponent)
        phi[i] = values[index] + knot_slope * distance * (
            growth / exponent if exponent != 0 else 1.0
        )
        slopes[k] = knot_slope * (1 + growth)
        log_jacobian += log_slopes[index] + exponent
    return log_jacobian


@_jit_inline
def _assemble_precision(table: int, work: int) -> bool:
    """Compute ``P`` and ``b`` from ``phi``. Returns False if the prior function fails."""
    phi = _get_segment(table, work, SLOT.point)
    reference = _get_floats(table, SLOT.reference_phi)
    p = _get_segment(table, work, SLOT.p)
    hessians = _get_floats(table, SLOT.hessians)
    slopes = _get_floats(table, SLOT.noise_slopes)
    scales = _get_segment(table, work, SLOT.term_scales)
    _copy_values(p, hessians)
    for k in range(len(scales)):
        log_scale = 0.0
        for i in range(len(reference)):
            log_scale += slopes[k * len(reference) + i] * (phi[i] - reference[i])
        scales[k] = math.exp(log_scale)
        _add_scaled(p, scales[k], hessians[(k + 1) * len(p) :])

    target = _get_indices(table, SLOT.prior_target)
    source = _get_indices(table, SLOT.prior_source)
    if len(target) == 0:
        return True
    _copy_values(_get_segment(table, work, SLOT.prior_inputs), phi[: len(reference)])
    if _call_compiled(table, work, SLOT.prior, SLOT.prior_inputs, SLOT.prior_outputs) != SUCCESS:
        return False
    weight = _get_floats(table, SLOT.prior_weight)
    q = _get_segment(table, work, SLOT.prior_outputs)
    for e in range(len(target)):
        p[target[e]] += weight[e] * q[source[e]]

    target = _get_indices(table, SLOT.offset_target)
    source = _get_indices(table, SLOT.offset_source)
    weight = _get_floats(table, SLOT.offset_weight)
    ends = _get_indices(table, SLOT.offset_ends)
    start = 0
    for k in range(len(ends)):
        scale = scales[k - 1] if k else 1.0
        for e in range(start, ends[k]):
            p[target[e]] += scale * weight[e] * q[source[e]]
        start = int64(ends[k])
    return True


@_jit_inline
def _factor_precision(table: int, work: int) -> float:
    """Factor ``P`` in place. Returns its log determinant, or NaN if it is not positive definite."""
    p = _get_segment(table, work, SLOT.p)
    d, m, rows, corner = _split_matrix(table, work, SLOT.p)
    row, column = _get_pattern(table)
    later, earlier, target = _get_updates(table)
    inverse = _get_segment(table, work, SLOT.inverse_pivots)
    scales = _get_segment(table, work, SLOT.conditional_scales)
    scaled_row = _get_segment(table, work, SLOT.scaled_row)
    multipliers = _get_segment(table, work, SLOT.multipliers)
    n = len(d)
    g = len(corner)
    diagonal = _get_segment(table, work, SLOT.diagonal)
    _copy_values(diagonal, d)
    for a in range(g):
        diagonal[n + a] = corner[a, a]
    # Flat loops over precomputed indices: the columns are too short to amortize a loop each.
    for k in range(len(target)):
        p[target[k]] -= m[later[k]] * m[earlier[k]] / d[column[later[k]]]
    for j in range(n):
        inverse[j] = 1 / d[j]
    for e in range(len(m)):
        multipliers[e] = m[e] * inverse[column[e]]
    # The entries are the outer loop: consecutive ones update the same element, and each would
    # otherwise stall on the previous store.
    for e in range(len(m)):
        i = row[e]
        j = column[e]
        multiplier = multipliers[e]
        for a in range(g + 1):
            rows[a, i] -= multiplier * rows[a, j]
    for a in range(g):
        for j in range(n):
            scaled_row[j] = rows[a, j] * inverse[j]
        for b in range(a, g + 1):
            corner[a, b] -= _dot_product(scaled_row, rows[b])
    for a in range(g):
        inverse[n + a] = 1 / corner[a, a]
        for b in range(a + 1, g):
            _add_scaled(corner[b, b:], -corner[a, b] * inverse[n + a], corner[a, b:])
    for j in range(n + g):
        scales[j] = math.sqrt(inverse[j])
    # One logarithm for many pivots: take it only before their product would overflow.
    total = 0.0
    product = 1.0
    for j in range(n + g):
        product *= scales[j]
        if not _MIN_PIVOT_PRODUCT < product < _MAX_PIVOT_PRODUCT:
            total = total + math.log(product)
            product = 1.0
    return -2 * (total + math.log(product))


@_jit_inline
def _solve_field(table: int, work: int) -> None:
    """Compute ``x`` from ``w`` by back substitution."""
    d, m, rows, corner = _split_matrix(table, work, SLOT.p)
    row, column = _get_pattern(table)
    multipliers = _get_segment(table, work, SLOT.multipliers)
    inverse = _get_segment(table, work, SLOT.inverse_pivots)
    scales = _get_segment(table, work, SLOT.conditional_scales)
    w = _get_segment(table, work, SLOT.w)
    x = _get_segment(table, work, SLOT.x)
    n = len(d)
    g = len(corner)
    for a in range(g - 1, -1, -1):
        partial_sum = _dot_product(corner[a, a + 1 : g], x[n + a + 1 :])
        x[n + a] = (corner[a, g] - partial_sum) * inverse[n + a] + w[n + a] * scales[n + a]
    _copy_values(x, rows[g])
    for a in range(g):
        _add_scaled(x[:n], -x[n + a], rows[a])
    for j in range(n):
        x[j] = x[j] * inverse[j] + w[j] * scales[j]
    for k in range(len(m)):
        e = uint32(len(m) - 1 - k)  # unsigned, which removes the check for a negative index
        x[column[e]] -= multipliers[e] * x[row[e]]


@_jit_inline
def _is_precise(table: int, work: int) -> bool:
    """Whether no pivot was lost to cancellation, and rounding ``x`` does not erase ``w``."""
    diagonal = _get_segment(table, work, SLOT.diagonal)
    inverse = _get_segment(table, work, SLOT.inverse_pivots)
    x = _get_segment(table, work, SLOT.x)
    scales = _get_segment(table, work, SLOT.conditional_scales)
    imprecise_count = 0
    for j in range(len(x)):
        imprecise_count += (_MIN_RELATIVE_PIVOT * diagonal[j] * inverse[j] > 1) | (
            MIN_RELATIVE_SCALE * abs(x[j]) > scales[j]
        )
    return imprecise_count == 0


@_jit_inline
def _solve_field_adjoint(table: int, work: int, jacobian_bar: float, w_bar: np.ndarray) -> None:
    """Compute the adjoints of ``w`` and the factor from those of ``x`` and the log Jacobian."""
    d, m, rows, corner = _split_matrix(table, work, SLOT.p)
    d_bar, m_bar, rows_bar, corner_bar = _split_matrix(table, work, SLOT.p_bar)
    row, column = _get_pattern(table)
    multipliers = _get_segment(table, work, SLOT.multipliers)
    inverse = _get_segment(table, work, SLOT.inverse_pivots)
    scales = _get_segment(table, work, SLOT.conditional_scales)
    w = _get_segment(table, work, SLOT.w)
    x = _get_segment(table, work, SLOT.x)
    x_bar = _get_segment(table, work, SLOT.x_bar)
    n = len(d)
    g = len(corner)
    for e in range(len(m)):
        x_bar[row[e]] -= multipliers[e] * x_bar[column[e]]
    b_bar = rows_bar[g]  # the row of b multiplies -1 where the other rows multiply x
    for j in range(n):
        w_bar[j] = x_bar[j] * scales[j]
    for j in range(n):
        b_bar[j] = x_bar[j] * inverse[j]
    for e in range(len(m)):
        m_bar[e] = -b_bar[column[e]] * x[row[e]]
    for j in range(n):
        d_bar[j] = -b_bar[j] * (x[j] - w[j] * scales[j] / 2) - jacobian_bar * inverse[j] / 2
    for a in range(g):
        x_bar[n + a] -= _dot_product(rows[a], b_bar)
        factor = -x[n + a]
        for j in range(n):
            rows_bar[a, j] = factor * b_bar[j]
    for a in range(g):
        j = n + a
        bj_bar = x_bar[j] * inverse[j]
        w_bar[j] = x_bar[j] * scales[j]
        corner_bar[a, a] = -bj_bar * (x[j] - w[j] * scales[j] / 2) - jacobian_bar * inverse[j] / 2
        corner_bar[a, g] = bj_bar
        for b in range(a + 1, g):
            x_bar[n + b] -= corner[a, b] * bj_bar
            corner_bar[a, b] = -bj_bar * x[n + b]


@_jit_inline
def _factor_precision_adjoint(table: int, work: int) -> None:
    """Compute the adjoints of ``P`` and ``b`` from that of the factor, in place."""
    d, m, rows, corner = _split_matrix(table, work, SLOT.p)
    d_bar, m_bar, rows_bar, corner_bar = _split_matrix(table, work, SLOT.p_bar)
    row, column = _get_pattern(table)
    later, earlier, target = _get_updates(table)
    p_bar = _get_segment(table, work, SLOT.p_bar)
    inverse = _get_segment(table, work, SLOT.inverse_pivots)
    scaled_row = _get_segment(table, work, SLOT.scaled_row)
    scaled_row_bar = _get_segment(table, work, SLOT.x_bar)  # x_bar is no longer needed
    n = len(d)
    g = len(corner)
    for a in range(g - 1, -1, -1):
        for b in range(a + 1, g):
            ratio = corner[a, b] * inverse[n + a]
            ratio_bar = -_dot_product(corner_bar[b, b:], corner[a, b:]) * inverse[n + a]
            _add_scaled(corner_bar[a, b:], -ratio, corner_bar[b, b:])
            corner_bar[a, b] += ratio_bar
            corner_bar[a, a] -= ratio_bar * ratio
    for a in range(g):
        for j in range(n):
            scaled_row[j] = rows[a, j] * inverse[j]
            scaled_row_bar[j] = 0.0
        for b in range(a, g + 1):
            _add_scaled(rows_bar[b], -corner_bar[a, b], scaled_row)
            _add_scaled(scaled_row_bar[:n], -corner_bar[a, b], rows[b])
        for j in range(n):
            rows_bar[a, j] += scaled_row_bar[j] * inverse[j]
        for j in range(n):
            d_bar[j] -= scaled_row_bar[j] * inverse[j] * scaled_row[j]
    multipliers = _get_segment(table, work, SLOT.multipliers)
    for k in range(len(m)):
        e = uint32(len(m) - 1 - k)
        i = row[e]
        j = column[e]
        multiplier = multipliers[e]
        entry_bar = 0.0
        for a in range(g + 1):
            target_bar = rows_bar[a, i]
            rows_bar[a, j] -= multiplier * target_bar
            entry_bar -= rows[a, j] * target_bar
        entry_bar *= inverse[j]
        m_bar[e] += entry_bar
        d_bar[j] -= entry_bar * multiplier
    for k in range(len(target)):
        update = uint32(len(target) - 1 - k)
        e = later[update]
        f = earlier[update]
        target_bar = p_bar[target[update]]
        m_bar[e] -= target_bar * multipliers[f]
        m_bar[f] -= target_bar * multipliers[e]
        d_bar[column[e]] += target_bar * multipliers[e] * multipliers[f]


@_jit_inline
def _assemble_precision_adjoint(table: int, work: int, phi_bar: np.ndarray) -> bool:
    """Add the adjoint that ``P`` and ``b`` contribute to ``phi_bar``. Returns False on failure."""
    p_bar = _get_segment(table, work, SLOT.p_bar)
    hessians = _get_floats(table, SLOT.hessians)
    slopes = _get_floats(table, SLOT.noise_slopes)
    scales = _get_segment(table, work, SLOT.term_scales)
    for k in range(len(scales)):
        log_scale_bar = scales[k] * _dot_product(p_bar, hessians[(k + 1) * len(p_bar) :])
        _add_scaled(phi_bar, log_scale_bar, slopes[k * len(phi_bar) :])

    target = _get_indices(table, SLOT.prior_target)
    source = _get_indices(table, SLOT.prior_source)
    if len(target) == 0 or len(phi_bar) == 0:
        return True
    weight = _get_floats(table, SLOT.prior_weight)
    q_bar = _get_segment(table, work, SLOT.prior_inputs)[len(phi_bar) :]
    for i in range(len(q_bar)):
        q_bar[i] = 0.0
    # Runs of entries share a source: summing them in a register avoids a chain of stores.
    current_source = source[0]
    total = 0.0
    for e in range(len(target)):
        if source[e] != current_source:
            q_bar[current_source] += total
            current_source = source[e]
            total = 0.0
        total += weight[e] * p_bar[target[e]]
    q_bar[current_source] += total

    target = _get_indices(table, SLOT.offset_target)
    source = _get_indices(table, SLOT.offset_source)
    weight = _get_floats(table, SLOT.offset_weight)
    ends = _get_indices(table, SLOT.offset_ends)
    start = 0
    q = _get_segment(table, work, SLOT.prior_outputs)
    for k in range(len(ends)):
        scale = scales[k - 1] if k else 1.0
        total = 0.0
        for e in range(start, ends[k]):
            source_bar = scale * weight[e] * p_bar[target[e]]
            q_bar[source[e]] += source_bar
            total += source_bar * q[source[e]]
        if k:
            _add_scaled(phi_bar, total, slopes[(k - 1) * len(phi_bar) :])
        start = int64(ends[k])
    if _call_compiled(table, work, SLOT.prior, SLOT.prior_inputs, SLOT.prior_outputs) != SUCCESS:
        return False
    _add_scaled(phi_bar, 1.0, _get_segment(table, work, SLOT.prior_outputs)[len(q_bar) :])
    return True


def _apply_forward(table: int, work: int, v: int, log_jacobian: int, _: int) -> int:
    """Write the point for ``v`` to the work buffer, and its log Jacobian. Returns a status."""
    t = _get_segment(table, work, SLOT.t)
    point = _get_segment(table, work, SLOT.point)
    _apply_low_rank_correction(table, carray(as_pointer(v), len(t), float64), t)
    total = _get_floats(table, SLOT.linear_log_jacobian)[0]
    total += _transform_hyperparameters(table, work)
    order = _get_indices(table, SLOT.order)
    w = _get_segment(table, work, SLOT.w)
    x = _get_segment(table, work, SLOT.x)
    if len(order):
        if not _assemble_precision(table, work):
            return FAILED
        total -= _factor_precision(table, work) / 2
        field = point[len(t) - len(w) :]
        _copy_values(w, t[len(t) - len(w) :])
        tail_indices = _get_indices(table, SLOT.tail_indices)
        tail_weights = _get_floats(table, SLOT.tail_weights)
        for k in range(len(tail_indices)):
            z = w[tail_indices[k]]
            w[tail_indices[k]] += tail_weights[k] * z * (z**2 + 1) / 4
            total += math.log1p(tail_weights[k] * (3 * z**2 + 1) / 4)
        _solve_field(table, work)
        for j in range(len(order)):
            field[order[j]] = x[j]
    carray(as_pointer(log_jacobian), 1, float64)[0] = total
    if not math.isfinite(total):
        return FAILED
    return SUCCESS if _is_precise(table, work) else IMPRECISE


def _apply_adjoint(table: int, work: int, point_bar: int, jacobian_bar: int, v_bar: int) -> int:
    """Write the adjoint of ``v``, from those of the point and the log Jacobian.

    It must follow `_apply_forward` on the same work buffer. Returns a status.
    """
    t = _get_segment(table, work, SLOT.t)
    t_bar = _get_segment(table, work, SLOT.t_bar)
    output_bar = carray(as_pointer(point_bar), len(t), float64)
    weight = carray(as_pointer(jacobian_bar), 1, float64)[0]
    order = _get_indices(table, SLOT.order)
    scale = _get_floats(table, SLOT.scale)
    phi_bar = t_bar[: len(scale)]
    w_bar = t_bar[len(scale) :]
    _copy_values(phi_bar, output_bar)
    if len(order):
        x_bar = _get_segment(table, work, SLOT.x_bar)
        field_bar = output_bar[len(scale) :]
        for j in range(len(order)):
            x_bar[j] = field_bar[order[j]]
        _solve_field_adjoint(table, work, weight, w_bar)
        if len(scale):
            _factor_precision_adjoint(table, work)
        if not _assemble_precision_adjoint(table, work, phi_bar):
            return FAILED
        tail_indices = _get_indices(table, SLOT.tail_indices)
        tail_weights = _get_floats(table, SLOT.tail_weights)
        for k in range(len(tail_indices)):
            z = t[len(scale) + tail_indices[k]]
            slope = 1 + tail_weights[k] * (3 * z**2 + 1) / 4
            w_bar[tail_indices[k]] = (
                w_bar[tail_indices[k]] * slope + weight * 1.5 * tail_weights[k] * z / slope
            )
    for i in range(len(scale)):
        phi_bar[i] *= scale[i]
    marginal_indices = _get_indices(table, SLOT.marginal_indices)
    slopes = _get_segment(table, work, SLOT.marginal_slopes)
    rates = _get_segment(table, work, SLOT.marginal_rates)
    for k in range(len(marginal_indices)):
        phi_bar[marginal_indices[k]] = phi_bar[marginal_indices[k]] * slopes[k] + weight * rates[k]
    _apply_low_rank_correction(table, t_bar, carray(as_pointer(v_bar), len(t), float64))
    return SUCCESS


@_jit_inline
def _record_failure(table: int, work: int, kind: int, position: np.ndarray) -> int:
    """Store the number of draws so far and the position, in the ring buffer for ``kind``."""
    counters = _get_segment(table, work, SLOT.counters)
    failure_count = int(counters[FIRST_FAILURE_COUNTER + kind])
    row = kind * FAILURE_RING_LENGTH + failure_count % FAILURE_RING_LENGTH
    record = _get_segment(table, work, SLOT.failures)[row * (len(position) + 1) :]
    record[0] = counters[DRAW_COUNTER]
    _copy_values(record[1:], position)
    counters[FIRST_FAILURE_COUNTER + kind] += 1
    return FAILED


@_jit_inline
def _exceeds_warmup_radius(table: int, work: int, position: np.ndarray) -> bool:
    limits = _get_segment(table, work, SLOT.warmup_limits)
    last_draw = _get_segment(table, work, SLOT.last_draw)
    if _get_segment(table, work, SLOT.counters)[DRAW_COUNTER] < limits[0]:
        for i in range(len(position)):
            if abs(position[i] - last_draw[i]) > limits[1]:
                return True
    return False


def _compute_log_density(size: int, v: int, v_bar: int, value: int, user_data: int) -> int:
    """Write the log density at ``v`` and its gradient, with the signature that nutpie calls.

    ``user_data`` points to the addresses of a table and a work buffer. Returns a status.
    """
    table, work = _get_pair(user_data, 0)
    apply_forward, apply_adjoint = _get_pair(table, SLOT.transform)
    position = carray(as_pointer(v), size, float64)
    _get_segment(table, work, SLOT.counters)[EVALUATION_COUNTER] += 1
    if _exceeds_warmup_radius(table, work, position):
        return FAILED
    failure_kind = np.int64(0)
    if call_address(apply_forward, table, work, v, value, 0) == SUCCESS:
        failure_kind += 1
        result = _get_segment(table, work, SLOT.result)
        total = carray(as_pointer(value), 1, float64)
        term_count = len(result) - size
        status = _call_compiled(table, work, SLOT.density, SLOT.point, SLOT.result)
        for k in range(term_count):
            total[0] += result[k]
        # The weight of the first term is 1, and so serves as the adjoint of the log Jacobian.
        jacobian_bar = work + _get_pair(table, SLOT.point)[0] + 8 * size
        point_bar = work + _get_pair(table, SLOT.result)[0] + 8 * term_count
        if status == SUCCESS and math.isfinite(total[0]):
            status = call_address(apply_adjoint, table, work, point_bar, jacobian_bar, v_bar)
            gradient = carray(as_pointer(v_bar), size, float64)
            for i in range(size):
                gradient[i] = ZERO_GRADIENT_SUBSTITUTE if gradient[i] == 0 else gradient[i]
            if status == SUCCESS and math.isfinite(_dot_product(gradient, gradient)):
                return SUCCESS
    return _record_failure(table, work, failure_kind, position)


def _store_draw(size: int, _: int, v: int, output: int, user_data: int) -> int:
    """nutpie's expand function: count the draw, and store the sampler's position unchanged."""
    table, work = _get_pair(user_data, 0)
    position = carray(as_pointer(v), size, float64)
    _get_segment(table, work, SLOT.counters)[DRAW_COUNTER] += 1
    _copy_values(_get_segment(table, work, SLOT.last_draw), position)
    _copy_values(carray(as_pointer(output), size, float64), position)
    return SUCCESS


class Kernel(NamedTuple):
    """The entry points, as Numba's ``cfunc`` objects of five integers."""

    apply_forward: Any
    apply_adjoint: Any
    compute_log_density: Any
    store_draw: Any


@cache
def compile_kernel() -> Kernel:
    """Compile the entry points, or load them from the disk cache, once in each process."""
    compile_function = numba.cfunc(int64(*[int64] * 5), cache=True, **_OPTIONS)
    functions = (_apply_forward, _apply_adjoint, _compute_log_density, _store_draw)
    with verify_cache_entries():
        return Kernel(*map(compile_function, functions))
