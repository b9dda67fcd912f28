"""Compile the Triton kernels for a GPU that need not be there: python compile_kernels.py 90

It calls the backend on CPU tensors, and compiles each launch instead of running it. It prints a
line of JSON for each. With `all` as a second argument it takes more cases, and some minutes.
"""

import json
import sys

import torch

from pyfamilywise import _checks, _spec
from pyfamilywise._linear.records import Layer, LogitGradient, Needs, Options

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
LOSSES = [  # Loss, dtype, shape, target, class weights, smoothing.
    ("familywise", BF16, (4, 600_001), "labels", False, 0.0),
    ("familywise", F16, (4, 10, 64), "labels", True, 0.1),
    ("fitzpatrick_sparsemax", F32, (4, 100), "proportions", False, 0.0),
]
MORE_LOSSES = [
    ("familywise", F64, (4, 5001), "proportions", True, 0.1),
    ("sparsemax", F32, (1, 1), None, False, 0.0),
    ("sparsemax", F64, (4, 1, 3), None, False, 0.0),
    ("sparsemax", BF16, (4, 1000), "proportions", False, 0.0),
    ("fitzpatrick_sparsemax", F32, (4, 5000), "labels", False, 0.0),
    ("fitzpatrick_sparsemax", F32, (4, 200, 9000), "proportions", False, 0.0),
]
LAYERS = [  # The input's dtype and the weight's, (N, D, K), and options.
    (BF16, BF16, (64, 768, 3001), Options(softcap=30.0, samples=256)),
]
MORE_LAYERS = [
    (BF16, BF16, (1024, 768, 50_257), Options(samples=256)),
    (F16, F32, (64, 2304, 3000), Options(softcap=30.0, samples=256, sparse_grad=True)),
    (F32, F32, (64, 768, 3000), Options(softcap=30.0, samples=256)),
    (F16, F16, (1, 1, 1), Options(samples=1)),
]


def call_losses(backend, name, dtype, shape, target_kind, weighted, smoothing):
    spec = _spec.Spec(name, _spec.compute_dtype(dtype), smoothing=smoothing)
    logits = torch.zeros(shape, dtype=dtype)
    target = {"labels": logits[:, 0].long(), "proportions": logits, None: None}[target_kind]
    weight = torch.ones(shape[1], dtype=spec.dtype) if weighted else None
    losses, state, support, divisor = backend.forward(spec, logits, target, weight)
    backend.backward(spec, logits, target, weight, state, support, losses, divisor)


def call_layer(backend, input_dtype, weight_dtype, shape, options, everything):
    rows, features, classes = shape
    weight = torch.zeros(classes, features, dtype=weight_dtype)
    layer = Layer(torch.zeros(rows, features, dtype=input_dtype), weight, torch.zeros(classes))
    labels, scale = torch.zeros(rows, 1, dtype=torch.int64), torch.ones(rows)
    sampled = options._replace(sampled=True)
    found = [backend.support(layer, labels, options)]
    found += [backend.sample(layer, labels, sampled, torch.tensor(0))]
    gradients = [LogitGradient(own.lists, scale, scale[:, None]) for own in found]
    if everything:
        backend.sample(layer, labels, sampled, None)
        gradients += [LogitGradient(None, None, scale[:, None], layer.bias, torch.zeros(features))]
    for g in gradients if everything else gradients[:1]:
        backend.gradients(layer, labels, options, g, Needs(True, True, True))


def compile_launch(kernel, given, architecture):
    """Specialises as a launch does: on None, on the integer 1, and on multiples of 16."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    types, constants, attributes = {}, {}, {}
    for place, parameter in enumerate(kernel.params):
        name, value = parameter.name, given[parameter.name]
        special = type(value) is int and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (special and value == 1):
            types[name], constants[name] = "constexpr", value
            continue
        types[name] = mangle_type(value)
        if isinstance(value, torch.Tensor) or (special and value % 16 == 0):
            attributes[place,] = [["tt.divisibility", 16]]
    options = {name: value for name, value in given.items() if name not in types}
    source = ASTSource(kernel, types, constants, attributes)
    return triton.compile(source, GPUTarget("cuda", architecture, 32), options)


def main(architecture, everything):
    from pyfamilywise._backends import triton as backend
    from pyfamilywise._backends.triton import launching, probe

    def run(kernel, _programs, given):
        if "counts" in given:
            given["counts"].fill_(1)  # The host reads them.
        binary = compile_launch(kernel, given, architecture)
        assert binary.asm["cubin"]
        ptx = binary.asm["ptx"]
        facts = {"kernel": kernel.__name__, "shared": binary.metadata.shared}
        facts |= {"tensor_cores": "mma." in ptx, "vector_loads": "ld.global.v4" in ptx}
        print(json.dumps(facts | {"vector_stores": "st.global.v4" in ptx}), flush=True)

    launching.run, _checks.require_valid = run, lambda *_: None
    launching.has_tensor_cores = lambda _: architecture >= 80
    run(probe.nothing, 1, {"number": 0})
    for case in LOSSES + MORE_LOSSES * everything:
        call_losses(backend, *case)
    for case in LAYERS + MORE_LAYERS * everything:
        call_layer(backend.linear, *case, everything)
    if everything and architecture >= 80:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        call_layer(backend.linear, *MORE_LAYERS[2], everything)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] == ["all"])
