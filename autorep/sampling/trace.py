"""Draws under the model's names, dims and coords, in the DataTree that ``pm.sample`` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import xarray as xr
from arviz_base import make_attrs
from numpy.typing import ArrayLike
from pymc.backends.arviz import find_constants, find_observations

from autorep.graph.model_graph import ModelGraph
from autorep.graph.traversal import Tensor

SAMPLE_DIMS = ("chain", "draw")
_DATA_GROUPS = {"constant_data": find_constants, "observed_data": find_observations}
_DRAW_GROUPS = ("posterior", "warmup_posterior")


@dataclass(frozen=True, eq=False)
class Draws:
    """Arrays by chain and draw, whose first ``stored_warmup_count`` draws are warm-up."""

    variables: Mapping[str, np.ndarray]
    unconstrained_values: Sequence[np.ndarray]  # of every free variable, or of none
    statistics: Mapping[str, np.ndarray]
    statistic_dims: Mapping[str, tuple[str, ...]]  # after chain and draw
    warmup_count: int
    stored_warmup_count: int
    settings_json: str  # nutpie's own settings


def resolve_var_names(graph: ModelGraph, var_names: Sequence[str] | None) -> dict[str, Tensor]:
    """Return the free variables and Deterministics in ``var_names``; all of them for None."""
    variables = {each.name: each.symbol for each in graph.free_variables} | graph.deterministics
    if var_names is None:
        return variables
    unknown_names = [name for name in var_names if name not in variables]
    if unknown_names or len(var_names) == 0:
        raise ValueError(
            f"`var_names` has {unknown_names or 'no name'}, but the model's free variables and "
            f"Deterministics are {list(variables)}."
        )
    return {name: variable for name, variable in variables.items() if name in var_names}


def create_datatree(
    draws: Draws, graph: ModelGraph, sampling_seconds: float, *, keep_warmup: bool
) -> xr.DataTree:
    model = graph.model
    attrs = make_attrs(
        {"sampling_time": sampling_seconds, "tuning_steps": draws.warmup_count},
        inference_library=nutpie,
    )
    arrays_by_group = {"posterior": draws.variables}
    if draws.unconstrained_values:
        arrays_by_group["unconstrained_posterior"] = _name_transformed_values(draws, graph)
        draws = _add_unconstrained_statistic(draws)
    arrays_by_group["sample_stats"] = draws.statistics

    def create_group(group: str, draw_slice: slice) -> xr.Dataset:
        arrays = {name: values[:, draw_slice] for name, values in arrays_by_group[group].items()}
        if group == "sample_stats":
            statistic_attrs = attrs | {"inference_library_settings": draws.settings_json}
            return _create_dataset(arrays, draws.statistic_dims, {}, statistic_attrs)
        return _create_dataset(arrays, model.named_vars_to_dims, model.coords, attrs)

    groups = {
        group: create_group(group, slice(draws.stored_warmup_count, None))
        for group in arrays_by_group
    }
    for group in arrays_by_group:
        if keep_warmup or group == "unconstrained_posterior":  # as in pm.sample
            groups[f"warmup_{group}"] = create_group(group, slice(draws.stored_warmup_count))
    return xr.DataTree.from_dict(groups | _create_data_groups(model))


def find_changed_data(idata: xr.DataTree, model: pm.Model) -> list[str]:
    """Return the names of the data that differ from the trace's copy, as after `pm.set_data`."""
    return [
        name
        for group, find_data in _DATA_GROUPS.items()
        if group in idata.children
        for name, values in find_data(model).items()
        if name in idata[group]
        and not np.array_equal(np.ravel(idata[group][name]), np.ravel(values), equal_nan=True)
    ]


def select_variables(idata: xr.DataTree, names: Sequence[str]) -> xr.DataTree:
    """Return a shallow copy whose draws hold only the variables ``names``."""
    idata = idata.copy()
    for group in _DRAW_GROUPS:
        if group in idata.children:
            draws = idata[group].to_dataset()
            idata[group] = xr.DataTree(draws[[name for name in names if name in draws]])
    return idata


def _name_transformed_values(draws: Draws, graph: ModelGraph) -> dict[str, np.ndarray]:
    """Return the variables that have a transform, under the names of PyMC's value variables."""
    return {
        value_variable.name: values
        for variable, value_variable, values in zip(
            graph.free_variables, graph.model.value_vars, draws.unconstrained_values, strict=True
        )
        if variable.transform
    }


def _add_unconstrained_statistic(draws: Draws) -> Draws:
    flattened = [values.reshape(*values.shape[:2], -1) for values in draws.unconstrained_values]
    return replace(
        draws,
        statistics={**draws.statistics, "unconstrained_draw": np.concatenate(flattened, axis=-1)},
        statistic_dims={**draws.statistic_dims, "unconstrained_draw": ("unconstrained_parameter",)},
    )


def _create_data_groups(model: pm.Model) -> dict[str, xr.Dataset]:
    attrs = make_attrs(inference_library=pm)
    return {
        group: _create_dataset(find_data(model), model.named_vars_to_dims, model.coords, attrs, ())
        for group, find_data in _DATA_GROUPS.items()
    }


def _create_dataset(
    arrays: Mapping[str, ArrayLike],
    dims_by_name: Mapping[str, Sequence[str | None]],
    labels_by_dim: Mapping[str, tuple | None],
    attrs: dict[str, Any],
    sample_dims: tuple[str, ...] = SAMPLE_DIMS,
) -> xr.Dataset:
    variables = {}
    coords = {}
    for name, array in arrays.items():
        values = np.asarray(array)
        event_dims = dims_by_name.get(name) or (None,) * (values.ndim - len(sample_dims))
        dims = [*sample_dims, *(dim or f"{name}_dim_{i}" for i, dim in enumerate(event_dims))]
        variables[name] = (dims, values)
        for dim, size in zip(dims, values.shape, strict=True):
            if dim not in coords:
                coords[dim] = _create_coordinate(labels_by_dim.get(dim), size)
    return xr.Dataset(variables, coords, attrs | {"sample_dims": list(sample_dims)})


def _create_coordinate(labels: tuple | None, size: int) -> np.ndarray | pd.Index:
    if labels is None:
        return np.arange(size)
    index = pd.Index(labels, tupleize_cols=False)
    return np.array(labels) if index.inferred_type == "string" else index
