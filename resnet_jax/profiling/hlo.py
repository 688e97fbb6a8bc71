"""The layer, the arithmetic and the memory traffic of each instruction in a compiled program."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from resnet_jax.gpu.profile_metadata import Operation

PHASES = ("forward", "backward", "exchange", "optimizer")

_COMPUTATION = re.compile(r"(?:ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"([a-z]+)(\d*)\w*\[([\d,]*)\]")
_LAYER = re.compile(
    r"\b((?:(?:stage\d+/)?block\d+|stem)(?:/(?:conv(?:\d+|_skip)?|norm\w*|fold))?"
    r"|head\d?|dense\d|dropout|loss|augment|exchange|optimizer)\b"
)
_DERIVATIVES = re.compile(r"\b(?:transpose|jvp)\(|\)")  # they wrap a recomputed block's name
_JUNCTION = re.compile(r"\b(stage\d+/block\d+/junction)\b")  # may run inside the next block
_OURS = re.compile(r"mosaic_gpu|xla\.gpu\.ptx")
_AROUND_THE_MODEL = ("loss", "augment", "exchange", "optimizer")
_FREE = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")


@dataclass(frozen=True)
class _Instruction:
    results: list[tuple[float, list[int]]]
    """Each one's bytes an element, and dimensions."""
    opcode: str
    operands: list[str]
    attributes: str

    def find(self, pattern: str) -> str:
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""

    @property
    def dimensions(self) -> list[int]:
        return self.results[0][1] if self.results else []

    @property
    def size(self) -> float:
        """In bytes. A library's call also returns its scratch memory."""
        library = self.opcode == "custom-call" and not _OURS.search(self.attributes[:200])
        results = self.results[:1] if library else self.results
        return sum(width * math.prod(dimensions) for width, dimensions in results)


_Computation = dict[str, _Instruction]


def operations(text: str, params: Mapping[str, Any] | None = None) -> dict[str, Operation]:
    """By name, those that do work and belong to a layer. `text` is `Compiled.as_text()`.

    A user's own model needs its `params`, whose tree says what its layers are called.
    """
    module, found = _parse(text), {}
    fused = {i.find(r"calls=%([\w.-]+)") for body in module.values() for i in body.values()}
    for computation, body in module.items():
        for name, instruction in body.items() if computation not in fused else ():
            parts = list(_parts(module, body, instruction))
            place = instruction.opcode not in _FREE and _place([p for _, p in parts], params)
            if place:
                flops = sum(_flops(*part) for part in parts)
                found[name] = Operation(*place, flops, _bytes(module, body, instruction))
    return found


def _parse(text: str) -> dict[str, _Computation]:
    module: dict[str, _Computation] = {}
    body: _Computation = {}
    for line in text.splitlines():
        if match := _INSTRUCTION.match(line):
            name, shape, opcode, operands, attributes = match.groups()
            results = [
                (int(bits or 8) / 8, [int(n) for n in dimensions.split(",") if n])
                for _, bits, dimensions in _ARRAY.findall(shape)
            ]
            operands = re.findall(r"%([\w.-]+)", operands)
            body[name] = _Instruction(results, opcode, operands, attributes)
        elif match := _COMPUTATION.match(line):
            body = module[match[1]] = {}
    return module


def _inside(module: dict[str, _Computation], instruction: _Instruction) -> _Computation:
    return module.get(instruction.find(r"calls=%([\w.-]+)"), {})


def _parts(
    module: dict[str, _Computation], body: _Computation, instruction: _Instruction
) -> Iterator[tuple[_Computation, _Instruction]]:
    yield body, instruction
    for part in (inside := _inside(module, instruction)).values():
        yield from _parts(module, inside, part)


def _place(parts: list[_Instruction], params: Mapping[str, Any] | None) -> tuple[str, str] | None:
    """The layer and the phase. A fusion may span layers: it goes to the one with most of its data,
    in the latest phase, since the backward pass recomputes parts of the forward one."""
    weights: Counter[tuple[str, str]] = Counter()
    for part in parts:
        scope = part.find(r'op_name="([^"]*)"')
        if part.opcode not in _FREE and (layer := _layer(scope, params)):
            phase = "backward" if "transpose(" in scope else "forward"
            weights[layer, layer if layer in PHASES[2:] else phase] += round(part.size)
    return max(weights, key=lambda key: (PHASES.index(key[1]), weights[key]), default=None)


def _layer(scope: str, params: Mapping[str, Any] | None) -> str | None:
    path = _DERIVATIVES.sub("", scope)
    if params is None:
        found = _JUNCTION.search(path) or _LAYER.search(path)
        return found[1] if found else None
    # Transformations and methods have scopes too, between those of the modules.
    scopes, modules = path.partition(";")[0].split("/")[:-1], []
    for name in (scope.partition(".")[0] for scope in scopes):
        if isinstance(params.get(name), Mapping):
            modules.append(name)
            params = params[name]
    outside = next((name for name in scopes if name in _AROUND_THE_MODEL), None)
    return "/".join(modules) or outside or ("model" if "jvp(" in scope else None)


def _flops(body: _Computation, instruction: _Instruction) -> float:
    """Of a convolution or a matmul. Elementwise work is bound by memory, and counts 0."""
    target = instruction.find(r'custom_call_target="([^"]*)"') or instruction.opcode
    if _OURS.search(target):
        return float(instruction.find(r'op_name="[^"]*\bflops_(\d+)') or 0)
    if not re.search(r"^(dot|convolution)$|cublas|cudnn\$conv", target):
        return 0
    first, second = (body[name].dimensions for name in instruction.operands[:2])
    output = instruction.dimensions
    if labels := instruction.find(r"dim_labels=\w+_(\w+)->"):
        if "BackwardInput" in target:
            output = first
        elif "BackwardFilter" in target:
            output, second = second, output
        return 2 * math.prod(output) * math.prod(second) / second[labels.index("o")]
    axes = re.findall(r"\d+", instruction.find(r"lhs_contracting_dim\w+[\":=]+[\[{]([^\]}]*)"))
    return 2 * math.prod(output) * math.prod(first[int(axis)] for axis in axes)


def _bytes(module: dict[str, _Computation], body: _Computation, instruction: _Instruction) -> float:
    """Each input read once, or only the slices that are taken of it, and each output written."""
    if not (inside := _inside(module, instruction)):
        return instruction.size + sum(body[name].size for name in set(instruction.operands))

    @functools.cache
    def share_used(name: str) -> float:
        """Of its elements. A slice's share passes up through what keeps their number."""
        own, share = math.prod(inside[name].dimensions), 0.0
        users = {user: part for user, part in inside.items() if name in part.operands}
        for user, part in users.items():
            elements = math.prod(part.dimensions)
            passes = part.opcode.endswith("slice") or (elements == own and part.opcode != "dot")
            share += share_used(user) * elements / max(own, 1) if passes else 1
        return min(share, 1) if users else 1

    inputs = (name for name, part in inside.items() if part.opcode == "parameter")
    return instruction.size + sum(inside[name].size * share_used(name) for name in inputs)
