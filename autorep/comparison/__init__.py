"""Run several methods on one model, and rank them."""
