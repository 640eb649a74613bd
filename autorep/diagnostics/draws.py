"""Access to the draws of a posterior as NumPy arrays."""

import math
from collections.abc import Iterator

import numpy as np
import xarray as xr

type ElementIndex = tuple[int, ...]

_MAX_BLOCK_SIZE = 1 << 20  # values
_ROUNDING_TOLERANCE_ULPS = 8


def get_posterior(idata: xr.DataTree) -> xr.Dataset:
    """Validate the user's ``idata`` and return its posterior group."""
    if not isinstance(idata, xr.DataTree):
        raise TypeError(f"`idata` must be a DataTree, not {type(idata).__name__}.")
    if "posterior" not in idata.children:
        groups = ", ".join(idata.children) or "none"
        raise ValueError(f"`idata` has no posterior group. Its groups are: {groups}.")
    posterior = idata["posterior"].to_dataset()
    if not (posterior.sizes.get("chain") and posterior.sizes.get("draw")):
        raise ValueError(
            "The posterior of `idata` has no draws along the dimensions 'chain' and 'draw'. "
            f"Its sizes are {dict(posterior.sizes)}."
        )
    return posterior


def get_draws_array(variable: xr.DataArray) -> np.ndarray:
    """Return the values of ``variable`` with shape (chain, draw, ...)."""
    # `DataArray.transpose` rejects a matrix that has the same dim twice.
    axes = [variable.dims.index(dim) for dim in ("chain", "draw")]
    return np.moveaxis(variable.values, axes, (0, 1))


def get_element_draws(draws: np.ndarray, index: ElementIndex) -> np.ndarray:
    """Return the (chain, draw) values of one element of a (chain, draw, ...) array."""
    return np.moveaxis(draws, (0, 1), (-2, -1))[index]


def iterate_numeric_draws(posterior: xr.Dataset) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the (chain, draw, ...) array of each numeric or boolean variable."""
    for name, variable in posterior.data_vars.items():
        if {"chain", "draw"} <= set(variable.dims) and variable.dtype.kind in "biuf":
            yield str(name), get_draws_array(variable)


def iterate_element_blocks(draws: np.ndarray) -> Iterator[np.ndarray]:
    """Yield (chain, draw, element) blocks in C order, to bound the size of temporary arrays."""
    chain_count, draw_count, *shape = draws.shape
    element_count = math.prod(shape)
    block_length = max(1, _MAX_BLOCK_SIZE // max(1, chain_count * draw_count))
    can_reshape_without_copy = len(shape) < 2 or draws.flags.c_contiguous
    for start in range(0, element_count, block_length):
        stop = min(start + block_length, element_count)
        if can_reshape_without_copy:
            yield draws.reshape(chain_count, draw_count, element_count)[:, :, start:stop]
        else:
            index: tuple = np.unravel_index(np.arange(start, stop), shape)
            yield draws[(slice(None), slice(None)) + index]


def unravel_element_index(draws: np.ndarray, flat_index: int | np.integer) -> ElementIndex:
    """Convert a flat element index to an index into the axes of ``draws`` after chain and draw."""
    return tuple(int(index) for index in np.unravel_index(flat_index, draws.shape[2:]))


def select_spaced_indices(draws: np.ndarray, max_count: float) -> set[ElementIndex]:
    """Return every element index, or ``max_count`` evenly spaced ones if there are more."""
    size = math.prod(draws.shape[2:])
    flat_indices = np.linspace(0, size - 1, int(min(size, max_count))).round().astype(int)
    return {unravel_element_index(draws, flat_index) for flat_index in flat_indices}


def is_varying(draws: np.ndarray) -> np.ndarray:
    """Return, for each element, whether its draws are finite and vary by more than rounding error.

    The diagonal of a correlation matrix is an example of variation by rounding error alone.
    """
    minimum = draws.min(axis=(0, 1)).astype(float)
    maximum = draws.max(axis=(0, 1)).astype(float)
    epsilon = np.finfo(draws.dtype).eps if draws.dtype.kind == "f" else 0.0
    with np.errstate(invalid="ignore"):
        tolerance = _ROUNDING_TOLERANCE_ULPS * epsilon * np.abs(maximum)
        return np.isfinite(maximum - minimum) & (maximum - minimum > tolerance)


def format_element_label(variable: xr.DataArray, index: ElementIndex) -> str:
    """Return the variable's name with the coordinates of one element, as in ``theta[Choate]``."""
    dims = [dim for dim in variable.dims if dim not in ("chain", "draw")]
    labels = [
        str(variable.indexes[dim][dim_index] if dim in variable.indexes else dim_index)
        for dim, dim_index in zip(dims, index, strict=True)
    ]
    return f"{variable.name}[{', '.join(labels)}]" if labels else str(variable.name)
