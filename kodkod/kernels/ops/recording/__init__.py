"""Steps that are recorded rather than run: captured as graphs, or run dry to find their kernels."""
