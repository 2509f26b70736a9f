import pipeline.engine  # noqa: F401  (loads the fast BLAS before any test imports MLX)
