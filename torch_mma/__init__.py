"""Complex and real matrix products on tensor cores, as PyTorch ops."""

from .functional import addmm, explain, linear, matmul, planar_matmul
from .schedule.builder import MmaBuilder
from .schedule.options import (
    GemmTile,
    LoadStoreOpType,
    MacroType,
    MatMulTileOptions,
    MmaInputLayout,
    MmaOptions,
    Operand,
)
from .schedule.plan import Plan

__all__ = [
    "GemmTile",
    "LoadStoreOpType",
    "MacroType",
    "MatMulTileOptions",
    "MmaBuilder",
    "MmaInputLayout",
    "MmaOptions",
    "Operand",
    "Plan",
    "addmm",
    "explain",
    "linear",
    "matmul",
    "planar_matmul",
]
