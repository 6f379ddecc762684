"""Installing compiles nothing: the launcher and the kernels are built on first use."""

from setuptools import setup

setup()
