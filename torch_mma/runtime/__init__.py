"""Runs Plans: compiles their kernels, caches them on disk, and hands them to the C++ launcher."""
