"""What compiled kernels are made with. Importing any module here loads numba."""
