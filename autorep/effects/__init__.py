"""Detection of hierarchical effects, and of the observations that depend on each group."""

from autorep.effects.detection import find_scale_parents

__all__ = ["find_scale_parents"]
