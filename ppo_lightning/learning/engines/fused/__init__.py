"""The `fused` engine: Numba kernels over BLAS, on the CPU in float32."""
