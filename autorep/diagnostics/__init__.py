"""Convergence checks, and the causes of a failed check."""
