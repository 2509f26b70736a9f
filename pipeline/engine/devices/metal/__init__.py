"""Metal kernels for the `shared` layout's pages, and the trial that each must pass on a Mac."""
