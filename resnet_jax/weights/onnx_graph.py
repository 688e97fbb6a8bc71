"""A traced JAX function as an ONNX graph, whose batch may have any size.

What depends on the weights alone is computed here, and becomes a constant. A value keeps the order
of axes in which it was made, so a ConvNet is channels-first throughout, as ONNX wants it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from jax.extend.core import Literal
from onnx import NodeProto, TensorProto, helper, numpy_helper

OPSET = 17

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_ELEMENTWISE = {
    **{name: name.title() for name in ("add", "sub", "mul", "div", "max", "min", "pow", "neg")},
    **{name: name.title() for name in ("abs", "exp", "log", "sqrt", "tanh", "erf", "sin", "cos")},
    **{"gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual", "eq": "Equal"},
    "logistic": "Sigmoid",
}


class Unsupported(Exception):
    """Its text names the operation."""


class Value(NamedTuple):
    name: str
    order: tuple[int, ...]
    """Which of JAX's axes each of the tensor's is."""


Operand = Any
"""A `Value`, or a constant array."""


class Graph:
    """A method `_name` converts the primitive of that name."""

    def __init__(self, batch: Any, source: str) -> None:
        """`batch` is the symbolic size of the first axis of the input named `source`."""
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.batch, self.source = batch, source

    @classmethod
    def of(cls, program: Any, weights: Sequence[Any], source: str, result: str) -> "Graph":
        """From a jaxpr that takes the weights and then one batch, and gives one array."""
        shape = program.in_avals[-1].shape
        graph = cls(shape[0], source)
        (output,) = graph.convert(program, *weights, Value(source, tuple(range(len(shape)))))
        graph.nodes.append(helper.make_node("Identity", [graph.tensor(output)], [result]))
        return graph

    def convert(self, program: Any, *inputs: Operand) -> list[Operand]:
        """The outputs of a jaxpr, closed or not."""
        jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(atom: Any) -> Operand:
            return (
                np.asarray(atom.val, cast(Any, atom.aval).dtype)
                if isinstance(atom, Literal)
                else known[atom]
            )

        for equation in jaxpr.eqns:
            results = self.equation(equation, *map(read, equation.invars))
            results = results if equation.primitive.multiple_results else [results]
            known |= zip(equation.outvars, results, strict=True)
        return list(map(read, jaxpr.outvars))

    def equation(self, equation: Any, *inputs: Operand) -> Any:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.convert(params.get("jaxpr") or params["call_jaxpr"], *inputs)
        sizes = [size for out in equation.outvars for size in out.aval.shape]
        if name == "dim_as_value":
            raise Unsupported("the batch's size as a number")
        if not any(isinstance(x, Value) for x in inputs) and all(type(n) is int for n in sizes):
            return equation.primitive.bind(*inputs, **params)
        if name in ("stop_gradient", "copy", "name"):
            return inputs[0]
        if rule := getattr(self, f"_{name}", None):
            return rule(equation, *inputs)
        if name in _ELEMENTWISE:
            return self.elementwise(_ELEMENTWISE[name], *inputs)
        raise Unsupported(f"the operation {name}")

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def tensor(self, x: Operand, order: Sequence[int] | None = None) -> str:
        """With its axes in that order, or else in JAX's. A scalar stays one."""
        own = x.order if isinstance(x, Value) else tuple(range(np.ndim(x)))
        steps = [own.index(axis) for axis in (order if order and own else sorted(own))]
        if isinstance(x, Value):
            return x.name if steps == sorted(steps) else self.node("Transpose", x.name, perm=steps)
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(x).transpose(steps), name))
        return name

    def integers(self, values: Sequence[Any]) -> str:
        """Which may be multiples of the batch's size."""
        if all(isinstance(n, int | np.integer) for n in values):
            return self.tensor(np.array(values, np.int64))
        batch, parts = self.node("Shape", self.source, end=1), []
        for n in values:
            if isinstance(n, int | np.integer):
                parts.append(self.integers([n]))
            elif type(times := n // self.batch) is int and times * self.batch == n:
                parts.append(self.node("Mul", batch, self.integers([times])))
            else:
                raise Unsupported(f"an axis of the size {n}")
        return self.node("Concat", *parts, axis=0)

    def elementwise(self, kind: str, *inputs: Operand, **attributes: Any) -> Value:
        order = _order_of(inputs)
        return Value(self.node(kind, *(self.tensor(x, order) for x in inputs), **attributes), order)

    def in_order(self, equation: Any, kind: str, /, *inputs: str, **attributes: Any) -> Value:
        """A node that gives the equation's result with JAX's order of axes."""
        order = tuple(range(equation.outvars[0].aval.ndim))
        return Value(self.node(kind, *inputs, **attributes), order)

    def _sub(self, _: Any, x: Operand, y: Operand) -> Value:
        """Runtimes fold a constant that is added into the convolution before it."""
        if isinstance(y, Value):
            return self.elementwise("Sub", x, y)
        return self.elementwise("Add", x, -np.asarray(y))

    def _max(self, _: Any, x: Operand, y: Operand) -> Value:
        is_relu = not isinstance(y, Value) and not np.ndim(y) and y == 0
        return self.elementwise("Relu", x) if is_relu else self.elementwise("Max", x, y)

    def _square(self, _: Any, x: Value) -> Value:
        return self.elementwise("Mul", x, x)

    def _integer_pow(self, equation: Any, x: Value) -> Value:
        return self.elementwise("Pow", x, np.float32(equation.params["y"]))

    def _rsqrt(self, _: Any, x: Value) -> Value:
        return self.elementwise("Reciprocal", self.elementwise("Sqrt", x))

    def _erfc(self, equation: Any, x: Value) -> Value:
        return self.elementwise("Sub", _one(equation), self.elementwise("Erf", x))

    def _expm1(self, equation: Any, x: Value) -> Value:
        return self.elementwise("Sub", self.elementwise("Exp", x), _one(equation))

    def _select_n(self, equation: Any, which: Operand, *cases: Operand) -> Value:
        if equation.invars[0].aval.dtype != bool:
            raise Unsupported("a choice by number")
        return self.elementwise("Where", which, *reversed(cases))

    def _convert_element_type(self, equation: Any, x: Value) -> Value:
        if (dtype := equation.outvars[0].aval.dtype) == equation.invars[0].aval.dtype:
            return x
        if dtype not in (np.float32, np.int32, bool):
            raise Unsupported(f"the type {dtype}")
        return self.elementwise("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def _conv_general_dilated(self, equation: Any, x: Operand, kernel: Operand) -> Value:
        params = equation.params
        if params["batch_group_count"] > 1 or max(params["lhs_dilation"]) > 1:
            raise Unsupported("a transposed convolution")
        of_input, of_kernel, of_output = params["dimension_numbers"]
        name = self.node(
            "Conv",
            self.tensor(x, of_input),
            self.tensor(kernel, of_kernel),
            kernel_shape=[equation.invars[1].aval.shape[axis] for axis in of_kernel[2:]],
            strides=params["window_strides"],
            pads=_pads(params["padding"]),
            dilations=params["rhs_dilation"],
            group=params["feature_group_count"],
        )
        return Value(name, tuple(of_output))

    def pool(self, kind: str, params: Any, x: Value, **attributes: Any) -> Value:
        """The first axis and the last are not pooled, and so stand for batch and channels."""
        windows = zip(
            params["window_dimensions"], params["window_strides"], params["padding"], strict=True
        )
        first, *spatial, last = windows
        dilation = max(*params["base_dilation"], *params["window_dilation"])
        if not first == last == (1, 1, (0, 0)) or dilation > 1:
            raise Unsupported("a pool that is dilated, or not over height and width")
        sizes, strides, padding = zip(*spatial, strict=True)
        attributes |= {"kernel_shape": sizes, "strides": strides, "pads": _pads(padding)}
        order = (0, len(spatial) + 1, *range(1, len(spatial) + 1))
        return Value(self.node(kind, self.tensor(x, order), **attributes), order)

    def _reduce_window_max(self, equation: Any, x: Value) -> Value:
        return self.pool("MaxPool", equation.params, x)

    def _reduce_window_sum(self, equation: Any, x: Value) -> Value:
        mean = self.pool("AveragePool", equation.params, x, count_include_pad=1)
        count = math.prod(equation.params["window_dimensions"])
        return self.elementwise("Mul", mean, np.float32(count))

    def reduce(self, equation: Any, x: Value, node: Callable[[list[int]], str]) -> Value:
        if not (axes := equation.params["axes"]):
            return x
        kept = [axis for axis in x.order if axis not in axes]
        name = node([x.order.index(axis) for axis in axes])
        return Value(name, tuple(map(sorted(kept).index, kept)))

    def _reduce_sum(self, equation: Any, x: Value) -> Value:
        return self.reduce(
            equation, x, lambda at: self.node("ReduceSum", x.name, self.integers(at), keepdims=0)
        )

    def _reduce_max(self, equation: Any, x: Value) -> Value:
        return self.reduce(
            equation, x, lambda at: self.node("ReduceMax", x.name, axes=at, keepdims=0)
        )

    def _dot_general(self, equation: Any, x: Operand, y: Operand) -> Value:
        summed, batched = equation.params["dimension_numbers"]
        ranks, inputs = [v.aval.ndim for v in equation.invars], (self.tensor(x), self.tensor(y))
        if (
            tuple(map(tuple, summed)) == ((ranks[0] - 1,), (0,))
            and ranks[1] == 2
            and not batched[0]
        ):
            return self.in_order(equation, "MatMul", *inputs)
        left, right = list("abcdefghijklm"[: ranks[0]]), list("nopqrstuvwxyz"[: ranks[1]])
        for own, other in (*zip(*summed, strict=True), *zip(*batched, strict=True)):
            right[other] = left[own]
        free = [letter for letter in left + right if (letter in left) != (letter in right)]
        letters = [*left, ",", *right, "->", *(left[axis] for axis in batched[0]), *free]
        return self.in_order(equation, "Einsum", *inputs, equation="".join(letters))

    def _transpose(self, equation: Any, x: Value) -> Value:
        return Value(x.name, tuple(map(list(equation.params["permutation"]).index, x.order)))

    def reshaped(self, x: Operand, shape: Sequence[Any]) -> str:
        """One size may be left to the runtime to work out."""
        known = [n if type(n) is int else -1 for n in shape]
        sizes = self.integers(known if known.count(-1) < 2 else shape)
        return self.node("Reshape", self.tensor(x), sizes)

    def _reshape(self, equation: Any, x: Value) -> Value:
        if equation.params.get("dimensions") and equation.primitive.name == "reshape":
            raise Unsupported("a reshape that also transposes")
        shape = equation.outvars[0].aval.shape
        return Value(self.reshaped(x, shape), tuple(range(len(shape))))

    _squeeze = _reshape

    def _broadcast_in_dim(self, equation: Any, x: Operand) -> Value:
        axes, shape = equation.params["broadcast_dimensions"], equation.outvars[0].aval.shape
        sizes = dict(zip(axes, equation.invars[0].aval.shape, strict=True))
        name = self.reshaped(x, spread := tuple(sizes.get(n, 1) for n in range(len(shape))))
        name = name if spread == shape else self.node("Expand", name, self.integers(shape))
        return Value(name, tuple(range(len(shape))))

    def _concatenate(self, equation: Any, *inputs: Operand) -> Value:
        axis = _order_of(inputs).index(equation.params["dimension"])
        return self.elementwise("Concat", *inputs, axis=axis)

    def _stack(self, equation: Any, *inputs: Operand) -> Value:
        axis = self.integers([equation.params["axis"]])
        rows = [self.node("Unsqueeze", self.tensor(x), axis) for x in inputs]
        return self.in_order(equation, "Concat", *rows, axis=equation.params["axis"])

    def _slice(self, equation: Any, x: Value) -> Value:
        params, axes = equation.params, np.argsort(x.order).tolist()
        bounds = (params["start_indices"], params["limit_indices"], axes)
        operands = map(self.integers, (*bounds, params["strides"] or [1] * len(axes)))
        return Value(self.node("Slice", x.name, *operands), x.order)

    def _pad(self, equation: Any, x: Value, fill: Operand) -> Value:
        before, after, between = zip(
            *(equation.params["padding_config"][n] for n in x.order), strict=True
        )
        if any(between):
            raise Unsupported("padding between the elements")
        pads = self.integers(before + after)
        return Value(self.node("Pad", x.name, pads, self.tensor(fill)), x.order)


def _order_of(inputs: Sequence[Operand]) -> tuple[int, ...]:
    """That of the first value, for all of them. Any may be a scalar."""
    orders = [x.order for x in inputs if isinstance(x, Value)]
    return max(
        [*orders, *(tuple(range(np.ndim(x))) for x in inputs if not isinstance(x, Value))], key=len
    )


def _one(equation: Any) -> np.ndarray:
    return np.ones((), equation.outvars[0].aval.dtype)


def _pads(padding: Sequence[tuple[int, int]]) -> list[int]:
    """All the beginnings, then all the ends."""
    pads = [int(pair[end]) for end in (0, 1) for pair in padding]
    if min(pads) < 0:
        raise Unsupported("a window with negative padding")
    return pads
