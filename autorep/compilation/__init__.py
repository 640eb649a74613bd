"""Compile a density to a cached C function, or export it as a PyMC model."""
