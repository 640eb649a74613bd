"""The pilot: a short run that measures the posterior and selects a plan for the final run.

`planner` is the entry point. It calls `initialization`, `rounds` and `trials` to collect evidence,
and `fallback` to select a method from it. In this package ``target`` is a `TransformedDensity`.
"""
