"""Typical values of the discrete variables, which the pilot holds constant."""

import numpy as np
import pymc as pm

from autorep.errors import CompilationError
from autorep.graph.model_graph import FreeVariable, ModelGraph
from autorep.pilot.state import PilotContext


def sample_discrete_values(
    graph: ModelGraph, context: PilotContext
) -> dict[FreeVariable, np.ndarray]:
    """Return the last draw of one short chain of PyMC's compound step.

    NUTS samples the continuous variables given the discrete ones, so the pilot measures that
    conditional density.
    """
    discrete = [variable for variable in graph.free_variables if variable.is_discrete]
    if not discrete:
        return {}
    if len(discrete) == len(graph.free_variables):
        raise CompilationError("the model has no continuous variable")
    initvals = context.options.initvals
    idata = pm.sample(
        draws=1,
        tune=context.config.discrete_sweep_count,
        chains=1,
        model=graph.model,
        initvals=initvals[0] if isinstance(initvals, list | tuple) else initvals,
        random_seed=int(context.rng.integers(2**31)),
        quiet=True,
        compute_convergence_checks=False,
        discard_tuned_samples=False,
        var_names=[variable.name for variable in graph.free_variables],
    )
    context.cost.add_leapfrog_steps(idata)
    draw = idata["posterior"].isel(chain=0, draw=-1)
    return {each: np.asarray(draw[each.name], each.value.dtype) for each in discrete}
