"""Complex and real matrix products on tensor cores, as PyTorch ops."""
