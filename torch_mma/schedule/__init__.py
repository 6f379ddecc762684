"""Decides what runs: from a call's metadata and a GPU's figures to a Plan. Pure Python, and needs no GPU."""
