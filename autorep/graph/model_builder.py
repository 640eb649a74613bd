"""Construction of a ``pm.Model`` in which some free variables are computed from new ones."""

from collections.abc import Collection, Mapping

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from autorep.graph.model_graph import FreeVariable, ModelGraph, as_tensor, convert_to_type_of
from autorep.graph.traversal import Tensor, apply_to_groups, substitute_variables


def find_unused_name(model: pm.Model, name: str) -> str:
    """Append underscores to ``name`` until no variable or coord of ``model`` has that name."""
    while name in model.named_vars or name in model.coords:
        name += "_"
    return name


def rebuild_model(
    graph: ModelGraph,
    replaced: Collection[FreeVariable],
    definitions: Mapping[Tensor, Tensor],
    new_variables: Mapping[Tensor, np.ndarray | None],
    log_prior: Tensor,
    deterministics: Mapping[str, Tensor],
) -> pm.Model:
    """Return a copy of the model in which the ``replaced`` variables are Deterministics.

    ``definitions`` expresses them in terms of ``new_variables``, which maps named `pm.Flat`
    variables to their initial values. ``log_prior`` replaces their priors, and ``deterministics``
    are added. The result shares its ``pm.Data`` with the original model.
    """
    original = graph.model
    substitutions: dict[Variable, Variable] = dict(definitions)
    for variable, rv in zip(graph.free_variables, original.free_RVs, strict=True):
        if variable in replaced:
            substitutions[rv] = convert_to_type_of(rv, variable.symbol)
        else:
            substitutions |= {variable.symbol: as_tensor(rv), variable.value: variable.unconstrain}
    # A partially observed multivariate variable has one node for its free and observed parts. If
    # the free part is replaced, the likelihood of the observed part becomes a Potential.
    replaced_nodes = {rv.owner for rv in original.free_RVs if rv in substitutions}
    new_potentials = {
        rv: graph.likelihoods[rv.name] for rv in original.observed_RVs if rv.owner in replaced_nodes
    }
    variables = original.basic_RVs + original.deterministics + original.potentials
    copies, dim_lengths, (log_prior,), expressions = apply_to_groups(
        lambda roots: substitute_variables(roots, substitutions),
        [
            [new_potentials.get(variable, variable) for variable in variables],
            list(original.dim_lengths.values()),
            [log_prior],
            list(deterministics.values()),
        ],
    )

    model = pm.Model(check_bounds=original.check_bounds, model=None)
    for dim, length in zip(original.dim_lengths, dim_lengths, strict=True):
        model.add_coord(dim, original.coords[dim], length=length)
    for data in original.data_vars:
        model.register_data_var(data, original.named_vars_to_dims.get(data.name))
    for rv, initial_value in new_variables.items():
        model.register_rv(rv, rv.name, initval=initial_value)
    for source, copy in zip(variables, copies, strict=True):
        if source in new_potentials or source in original.potentials:
            copy = copy.copy(source.name)
            model.potentials.append(copy)
        elif source in original.basic_RVs and source not in substitutions:
            _register_rv_copy(model, copy, original, source)
        else:
            copy = copy.copy(source.name)
            model.deterministics.append(copy)
        model.add_named_variable(copy, original.named_vars_to_dims.get(source.name))
    if replaced:
        pm.Potential(find_unused_name(original, "autorep_prior"), log_prior, model=model)
    for name, expression in zip(deterministics, expressions, strict=True):
        pm.Deterministic(name, expression, model=model)
    return model


def _register_rv_copy(model: pm.Model, copy: Variable, original: pm.Model, rv: Variable) -> None:
    """Add ``copy`` to ``model``, with the settings that ``rv`` has in ``original``."""
    copy.name = rv.name
    is_observed = rv in original.observed_RVs
    (model.observed_RVs if is_observed else model.free_RVs).append(copy)
    model.create_value_var(
        copy,
        default_transform=None,
        transform=original.rvs_to_transforms[rv],
        value_var=original.rvs_to_values[rv] if is_observed else None,
    )
    if not is_observed:
        model.set_initval(copy, original.rvs_to_initial_values[rv])
