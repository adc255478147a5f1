"""The `fused` engine: Numba kernels over BLAS, for MLPs on the CPU in float32."""
