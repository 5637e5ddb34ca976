"""Who owns a GEMM, and what it is called."""
