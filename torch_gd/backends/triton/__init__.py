"""Triton kernels for dense data on a GPU. Only `backend`, `limits` and `self_test` can be imported without Triton."""
