"""The transforms between a sampler's coordinates and a model's variables."""
