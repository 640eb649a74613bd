"""Measure samplers: `run` computes one row of metrics, and `study` a table of many."""

from autorep.experiments.runner import study
from autorep.experiments.single_run import METHODS, Run, run
from autorep.experiments.table import load_results

__all__ = ["METHODS", "Run", "load_results", "run", "study"]
