"""Plots of a plan, a funnel and a table of runs."""
