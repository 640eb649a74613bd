"""Detection of variables to which ``pm.sample`` assigns a step method other than NUTS."""

from pymc.step_methods import NUTS, STEP_METHODS

from autorep.graph.model_graph import ModelGraph


def find_custom_steps(graph: ModelGraph) -> dict[str, str]:
    """Return the step method's name for each continuous variable that NUTS must not sample.

    The density of such a variable (BART, for example) can be a placeholder. This applies the rule
    of PyMC's ``assign_step_methods`` without differentiating the model.
    """
    step_names = {}
    for variable, rv in zip(graph.free_variables, graph.model.free_RVs, strict=True):
        step_method = max(STEP_METHODS, key=lambda method: method._competence(rv, True))
        if not (variable.is_discrete or issubclass(step_method, NUTS)):
            step_names[variable.name] = step_method.__name__
    return step_names
