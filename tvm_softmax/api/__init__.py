"""The eager functions, `rowwise` and `build`."""
