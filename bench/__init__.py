"""Checks torch_mma against float64, then times it beside its peers: `python -m bench --help`."""
