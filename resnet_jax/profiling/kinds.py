"""What a kernel does, judged from its own name."""

import functools
import re

CONVOLUTION, MATMUL = "convolution", "matrix product"
ELEMENTWISE, LAYOUT, COPY = "normalisation and elementwise", "layout change", "copy"
COLLECTIVE, DECODING, OTHER = "collective", "image decoding", "other"
KINDS = (CONVOLUTION, MATMUL, ELEMENTWISE, LAYOUT, COPY, COLLECTIVE, DECODING, OTHER)

# The first match wins. Inductor names a pointwise kernel after every operator near it.
_RULES = [
    (kind, re.compile(pattern, re.I))
    for kind, pattern in (
        (DECODING, r"jpeg"),
        (CONVOLUTION, r"^hopper_wgmma_(conv|stem)"),
        (MATMUL, r"^hopper_wgmma_"),
        (ELEMENTWISE, r"^hopper_|^triton_(poi|red|per|for)_|bn_(fw|bw)|batch_?norm"),
        (COLLECTIVE, r"nccl|rccl|msccl|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all"),
        (
            CONVOLUTION,
            r"conv(?!er[ts])|fprop|dgrad|wgrad|winograd|[sh]cudnn|fft|igemm"
            r"|cudnn.*(gemm|engine(?!s_precompiled))|im(2d)?2col|xmma\w*_cudnn::",
        ),
        (
            MATMUL,
            r"(?<!fb)gemm|gemv|nvjet|matmul|cublas|^Cijk_|^triton_(tem|mm)|splitK|flash|fmha|\bdot",
        ),
        (
            LAYOUT,
            r"n[chw]{3}_?(to|2)_?n[chw]{3}|transpose|permute|tensorTransform|AddPadding|convertTensor",
        ),
        (COPY, r"mem(cpy|set)|copy|fillBuffer|concatenate_fusion|^wrapped_(slice|concatenate)"),
        (
            ELEMENTWISE,
            r"fusion|^wrapped_|elementwise|reduce|norm|softmax|pool|multi_tensor|embedding|nll_loss|epilogue",
        ),
    )
]
# Unlike the kind, the instructions that a template was built with show only in its arguments.
_TENSOR_CORES = re.compile(
    r"nvjet|(?i:tensorop|[whi]mma|[gu]mma|xdl|mfma)|[sh](884|1688|16816)|_MI\d+x|tensor\d+x|_gtcx"
    r"|flash|fmha|^triton_(tem|mm)|gemm_fusion|xmma.*(tf32|f16|e4m3|e5m2|i8)"
    r"|^(?!.*[sS]imt).*cutlass.*(tfloat32|float16|half_t)"
)
_LONGEST = 4000


@functools.lru_cache(2**14)
def kind_of(name: str) -> str:
    names = own_names(name[:_LONGEST])
    return next((kind for own in names for kind, rule in _RULES if rule.search(own)), OTHER)


def is_ours(name: str) -> bool:
    return name.startswith("hopper_")


def uses_tensor_cores(name: str) -> bool:
    return kind_of(name) in (CONVOLUTION, MATMUL) and bool(_TENSOR_CORES.search(name[:_LONGEST]))


def is_plain_fp32(name: str) -> bool:
    """A convolution or a matmul whose name says that it is float32 without tensor cores."""
    named = re.search(r"sgemm|scudnn|simt_s|f32f32_f32f32", name[:_LONGEST])
    return bool(named) and kind_of(name) in (CONVOLUTION, MATMUL) and not uses_tensor_cores(name)


_LAUNCHER = re.compile(r"(device_)?kernel\d*|kentry", re.I)
"""CUTLASS, cuDNN and Composable Kernel run the class that is such a function's first argument."""
_NOISE = re.compile(r"\(anonymous namespace\)::|<unnamed>::")
_TOKEN = re.compile(r"[<>(),]|[^<>(),]+")
_MANGLED_SCOPE = re.compile(r"_ZL?N?|IN?(S[0-9A-Z]*_)?")
_LENGTH = re.compile(r"L?(\d{1,4})")


def own_names(symbol: str) -> list[str]:
    """The most telling first: a function's name comes before that with its namespaces."""
    function, argument = (_mangled if symbol.startswith("_Z") else _demangled)(symbol)
    launches = _LAUNCHER.fullmatch(function.rpartition("::")[2])
    names = [argument, function] if launches else [function]
    return [part for name in names for part in (name.rpartition("::")[2], name)]


def _demangled(symbol: str) -> tuple[str, str]:
    """The qualified names of the function and of its first template argument."""
    function, argument, depth, in_first = "", "", 0, False
    for token in _TOKEN.findall(_NOISE.sub("", symbol)):
        if token == "(" and not depth and function:
            break
        if token in ("<", "("):
            in_first = not depth
            depth += 1
        elif token in (">", ")"):
            depth = max(depth - 1, 0)
        elif not depth and token.strip():
            follows_a_type = " " in token.rstrip()  # as in `enable_if<true>::type name`
            function, argument = (token if follows_a_type else function + token), ""
        elif in_first:
            argument, in_first = token, False
    return function.strip().removeprefix("void "), argument.strip()


def _mangled(symbol: str) -> tuple[str, str]:
    """The same, in the Itanium ABI's form, in which a profiler leaves names that are too long."""
    names, at = ["", ""], 0
    for number in range(2):
        if not (scope := _MANGLED_SCOPE.match(symbol, at)):
            break
        parts, at = [], scope.end()
        while length := _LENGTH.match(symbol, at):
            at = length.end() + int(length[1])
            parts.append(symbol[length.end() : at])
        names[number] = "::".join(parts)
    return names[0], names[1]
