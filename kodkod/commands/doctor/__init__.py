"""`kodkod doctor`: whether this machine can run kodkod, and whether the kernels are right on it."""
