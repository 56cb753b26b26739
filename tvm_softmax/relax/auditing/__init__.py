"""Says why a model's kernels are slow."""
