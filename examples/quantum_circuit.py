"""Contracts a random circuit with a complex64 state vector, and reports the fidelity with a complex128 run."""

import argparse
from collections.abc import Callable

import torch
from timing import DEVICE, compare
from torch import Tensor

import torch_mma

GATE_QUBITS = 6  # simulators fuse neighbouring small gates into blocks of about this size

Circuit = list[tuple[int, Tensor]]  # each gate's first qubit, and its unitary


def brickwork(qubits: int, depth: int) -> Circuit:
    return [
        (first, torch.linalg.qr(torch.randn(2**GATE_QUBITS, 2**GATE_QUBITS, dtype=torch.complex128)).Q.to(DEVICE))
        for layer in range(depth)
        for first in range(layer % 2 * GATE_QUBITS // 2, qubits - GATE_QUBITS + 1, GATE_QUBITS)
    ]


def simulate(einsum: Callable[..., Tensor], circuit: Circuit, qubits: int) -> Tensor:
    state = circuit[0][1].new_zeros(2**qubits)
    state[:1] = 1
    for first, gate in circuit:
        state = einsum("oi,aib->aob", gate, state.reshape(2**first, len(gate), -1))
    return state.flatten()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, help="qubits, 6 or more (default: 18, or 27 with --time)")
    parser.add_argument("--steps", type=int, default=8, help="layers of gates")
    parser.add_argument("--time", action="store_true", help="also time it against plain torch")
    args = parser.parse_args(argv)
    qubits = args.size or (27 if args.time else 18)
    if qubits < GATE_QUBITS or args.steps < 1:
        parser.error(f"the circuit needs at least {GATE_QUBITS} qubits and one layer")

    torch.manual_seed(0)
    exact_circuit = brickwork(qubits, args.steps)
    circuit = [(first, gate.to(torch.complex64)) for first, gate in exact_circuit]
    exact = simulate(torch.einsum, exact_circuit, qubits)
    for name, einsum in ("torch", torch.einsum), ("torch_mma", torch_mma.einsum):
        state = simulate(einsum, circuit, qubits).to(torch.complex128)
        fidelity = (torch.vdot(exact, state).abs() / (exact.norm() * state.norm())) ** 2
        print(f"{name}: fidelity {fidelity:.14f} after {len(circuit)} gates on {qubits} qubits")
    if args.time:
        compare(
            "circuit",
            lambda: simulate(torch.einsum, circuit, qubits),
            lambda: simulate(torch_mma.einsum, circuit, qubits),
        )


if __name__ == "__main__":
    main()
