"""Operands of every kind and layout, and the check of a product against float64."""

import torch

import torch_mma
from torch_mma import MmaBuilder, MmaInputLayout, MmaOptions

LAYOUTS = [layout.value for layout in MmaInputLayout]
# Each kind's dtype, and whether it is held as two planes.
KINDS = {
    "float16": (torch.float16, False),
    "bfloat16": (torch.bfloat16, False),
    "float32": (torch.float32, False),
    "complex32": (torch.complex32, False),
    "complex64": (torch.complex64, False),
    "planar16": (torch.float16, True),
    "planarb16": (torch.bfloat16, True),
    "planar32": (torch.float32, True),
}
HOPPER_DIRECT = "HOPPER_64_64_16 cta=64x64x16 warp=64x64x16 route=direct"
HIGHEST_ERROR = 4e-7
TF32_ERROR = 2.9e-4


def forced(macro, layout=None):
    """A macro's default options, or those of an option string."""
    if isinstance(macro, str):
        return MmaOptions.parse(macro + (f" layout={layout}" if layout else ""))
    return MmaBuilder(macro).layout(layout and MmaInputLayout(layout)).build()


def random(shape, dtype, device, draw=torch.randn):
    if dtype.is_complex:
        return torch.view_as_complex(draw(*shape, 2, device=device).to(dtype.to_real()))
    return draw(*shape, device=device).to(dtype)


def among_nans(x, offset=0, align=8):
    """A copy of `x` with NaN on all sides, whose rows start `offset` elements past a multiple of `align`."""
    if x.is_complex():
        frame = among_nans(x.real, offset, align)
        both = torch.stack([frame._base, frame._base], -1)
        copy = torch.view_as_complex(both).as_strided(frame.shape, frame.stride(), frame.storage_offset())
        torch.view_as_real(copy).copy_(torch.view_as_real(x))
        return copy
    *batch, rows, columns = x.shape
    pitch = (columns + offset) // align * align + align
    frame = x.new_full((*batch, rows + 2, pitch), torch.nan)
    return frame[..., 1:-1, offset : offset + columns].copy_(x)


def operands(kind, m, n, k, device, layout="TN", batch=(), place=among_nans, draw=torch.randn):
    """A and B. A planar operand is a pair."""
    dtype, planar = KINDS[kind]

    def matrix(rows, columns, letter):
        shape = (rows, columns) if letter == "T" else (columns, rows)
        x = place(random((2,) * planar + (*batch, *shape), dtype, device, draw))
        x = x if letter == "T" else x.mT
        return tuple(x) if planar else x

    return matrix(m, k, layout[0]), matrix(k, n, layout[1])


def multiply(a, b, **controls):
    if isinstance(a, tuple):
        return tuple(torch_mma.planar_matmul(a, b, **controls))
    return torch_mma.matmul(a, b, **controls)


def wide(x):
    if isinstance(x, tuple):
        return torch.complex(x[0].double(), x[1].double())
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def error(result, exact, dim=None):
    """The relative Frobenius distance, of the whole or along `dim`."""
    return torch.linalg.vector_norm(wide(result) - exact, dim=dim) / torch.linalg.vector_norm(exact, dim=dim)


def real_dtype(x):
    return (x[0] if isinstance(x, tuple) else x).dtype.to_real()


def rounded(exact, dtype):
    if exact.is_complex():
        return torch.complex(rounded(exact.real, dtype), rounded(exact.imag, dtype))
    return exact.to(dtype).double()


def promised_error(a, b, exact, out_dtype, precision="highest", gauss=False):
    """What docs/accuracy.md allows."""
    dtype, k = real_dtype(a), wide(a).shape[-1]
    if dtype is not torch.float32:
        bound = 4e-7 + 2e-8 * k + (error(rounded(exact, dtype), exact) if gauss else 0)
    elif precision == "highest":
        x, y = (wide(z).to(torch.complex64 if exact.is_complex() else torch.float32) for z in (a, b))
        bound = max(error(x @ y, exact), HIGHEST_ERROR)
    elif precision == "high":
        bound = 1.2 * TF32_ERROR
    else:
        x, y = (rounded(wide(z), torch.bfloat16).to(exact.dtype) for z in (a, b))
        bound = 1.2 * error(x @ y, exact)
    bound *= 2.5 if gauss else 1
    return bound if out_dtype is torch.float32 else bound + 1.2 * error(rounded(exact, out_dtype), exact)


def exact_product(a, b):
    a, b = wide(a), wide(b)
    dtype = torch.promote_types(a.dtype, b.dtype)
    return a.to(dtype) @ b.to(dtype)


def check(a, b, **controls):
    """Multiplies, and holds the result to its promise."""
    result, exact = multiply(a, b, **controls), exact_product(a, b)
    assert wide(result).shape == exact.shape
    precision, gauss = controls.get("precision", "highest"), controls.get("gauss", False)
    found, promised = error(result, exact), promised_error(a, b, exact, real_dtype(result), precision, gauss)
    assert found <= promised, f"the error is {found:.2e}, and {promised:.2e} was promised"
    return result
