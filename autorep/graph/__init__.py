"""Convert a ``pm.Model`` to tensor expressions, analyze and evaluate them, and build a model."""
