"""Compile the Triton kernels for a GPU that need not be there: python compile_kernels.py 90

It calls the backend on CPU tensors, and compiles each launch instead of running it.
"""

import sys

import torch

from pyfamilywise import _checks, _spec

CASES = [  # Loss, dtype, shape, target, class weights, smoothing.
    ("familywise", torch.bfloat16, (4, 256_000), "labels", False, 0.0),
    ("familywise", torch.float16, (4, 10, 3), "labels", True, 0.1),
    ("familywise", torch.float64, (4, 5000), "proportions", True, 0.1),
    ("sparsemax", torch.float32, (1, 1), None, False, 0.0),
    ("sparsemax", torch.bfloat16, (4, 1000), "proportions", False, 0.0),
    ("fitzpatrick_sparsemax", torch.float32, (4, 5000), "labels", False, 0.0),
    ("fitzpatrick_sparsemax", torch.float32, (4, 100), "proportions", False, 0.0),
]


def main(architecture):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    from pyfamilywise._backends import triton as _triton
    from pyfamilywise._backends.triton.tiles import UNSPECIALISED

    def compile_launch(kernel, _programs, **given):
        # As at a launch, None and the integer 1 become constants.
        ones = [k for k, v in given.items() if type(v) is int and v == 1 and k not in UNSPECIALISED]
        constants = {k: v for k, v in given.items() if v is None or k in ones or k.isupper()}
        types = {
            k: "constexpr" if k in constants else mangle_type(given[k]) for k in kernel.arg_names
        }
        binary = triton.compile(
            ASTSource(kernel, types, constants), GPUTarget("cuda", architecture, 32)
        )
        assert binary.asm["cubin"]
        print(kernel.__name__)

    _triton._launch, _checks.require_valid = compile_launch, lambda *_: None
    for name, dtype, shape, target_kind, weighted, smoothing in CASES:
        spec = _spec.Spec(name, _spec.compute_dtype(dtype), smoothing=smoothing)
        logits = torch.zeros(shape, dtype=dtype)
        target = {"labels": logits[:, 0].long(), "proportions": logits, None: None}[target_kind]
        weight = torch.ones(shape[1], dtype=spec.dtype) if weighted else None
        losses, state, support, divisor = _triton.forward(spec, logits, target, weight)
        _triton.backward(spec, logits, target, weight, state, support, losses, divisor)


if __name__ == "__main__":
    main(int(sys.argv[1]))
