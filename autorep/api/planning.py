"""The steps from a user's model to a `PlanResult` that the public functions share."""

from typing import Any

import pymc as pm

from autorep.cost import CostTracker
from autorep.effects.detection import Hierarchy, find_effects
from autorep.graph.indexing import check_indices
from autorep.graph.model_graph import read_model
from autorep.graph.traversal import GRAPH_LOCK
from autorep.options import PilotConfig, RunOptions, create_generator, resolve_model, validate_type
from autorep.pilot.plan_result import PlanResult
from autorep.pilot.planner import reuse_plan
from autorep.pilot.state import PilotContext
from autorep.plan import Plan


def detect_hierarchy(model: pm.Model) -> Hierarchy:
    with GRAPH_LOCK:
        graph = read_model(model)
        check_indices(graph)
        return find_effects(graph)


def validate_plan_type(plan: object) -> None:
    validate_type("plan", plan, Plan, hint=" Plan.load reads a file.")


def reuse_plan_deterministically(model: Any, plan: Plan) -> PlanResult:
    """Apply ``plan`` with a fixed seed, so that the same model and data give the same result."""
    validate_plan_type(plan)
    hierarchy = detect_hierarchy(resolve_model(model))
    context = PilotContext(
        RunOptions(quiet=True), PilotConfig(), create_generator(0), CostTracker()
    )
    return reuse_plan(hierarchy, plan, context)
