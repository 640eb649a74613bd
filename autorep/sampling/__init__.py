"""Run a sampler on a density, and return its draws under the model's variable names."""
