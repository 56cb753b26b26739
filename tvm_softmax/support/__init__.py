"""Errors, files and element types. It knows nothing of kernels."""
