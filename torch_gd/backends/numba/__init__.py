"""The CPU back ends: kernels that Numba compiles, for dense and for sparse matrices."""
