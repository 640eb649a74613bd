"""The parameterization that autorep selected for a model, with its formatting and storage."""

from autorep.plan.plan import Plan

__all__ = ["Plan"]
