import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from resnet_jax.kernels.fold import Branch, fold, fold_reference
from tests.compare import assert_same_function, relative_error, value_and_gradients

OUT = 128


def branch(case, channels, seed=0):
    rng = np.random.default_rng(seed)
    shape = {"batch of one": (1, 7, 7), "one pixel": (1, 1, 1)}.get(case, (8, 14, 14))
    x = rng.standard_normal((*shape, channels))
    x = 30 + x if case == "large mean" else np.maximum(x, 0)
    if case == "small variance":
        x = 1 + x / 20
    if case == "dead channels":
        x[..., ::2], x[..., 1] = 0, 5
    if case == "all dead":
        x[:] = 0
    weights = rng.standard_normal((channels, OUT)) / np.sqrt(channels)
    return Branch(x, weights, rng.uniform(0.5, 1.5, OUT), rng.standard_normal(OUT))


HARD = ["large mean", "small variance"]
CASES = ["ordinary", "dead channels", "batch of one", *HARD]


@pytest.mark.parametrize("case", [*CASES, "all dead", "one pixel"])
def test_fold_with_a_residual_is_exact(case):
    main = branch(case, 8)
    residual = np.random.default_rng(2).standard_normal((*main.inputs.shape[:-1], OUT))
    assert_same_function(fold, fold_reference, [main], residual)


@pytest.mark.parametrize("case", ["ordinary", "large mean"])
def test_fold_with_a_projection_is_exact(case):
    assert_same_function(fold, fold_reference, [branch(case, 8), branch("ordinary", 12, seed=1)])


def stock_flax(branches, residual):
    ((x, weights, scale, bias),) = branches
    conv = nn.Conv(OUT, (1, 1), use_bias=False, dtype=x.dtype)
    y = conv.apply({"params": {"kernel": weights[None, None]}}, x)
    variables = {
        "params": {"scale": scale, "bias": bias},
        "batch_stats": {"mean": jnp.zeros(OUT), "var": jnp.ones(OUT)},
    }
    norm = nn.BatchNorm(use_running_average=False, momentum=0, dtype=x.dtype)
    y, changed = norm.apply(variables, y, mutable="batch_stats")
    return nn.relu(y + residual), [(changed["batch_stats"]["mean"], changed["batch_stats"]["var"])]


def errors(function, main, residual, dtype):
    """The distance from float64 of the output, the variance and each gradient."""

    def quantities(function, main, residual):
        y, ((_, var),), ((grads,), _) = value_and_gradients(function, [main], residual)
        return {"y": y, "var": var, **{f"d{name}": g for name, g in grads._asdict().items()}}

    main = Branch(main.inputs.astype(dtype), *(a.astype(np.float32) for a in main[1:]))
    residual = residual.astype(dtype)
    with jax.enable_x64():
        exact = quantities(fold_reference, *jax.tree.map(np.float64, (main, residual)))
    actual = quantities(function, main, residual)
    return {name: relative_error(actual[name], exact[name]) for name in exact}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "precision", ["fp32", "bf16", "fp16", pytest.param("tf32", marks=pytest.mark.gpu)]
)
def test_fold_is_no_less_accurate_than_stock_flax(case, precision, record_property):
    dtype = {"bf16": jnp.bfloat16, "fp16": jnp.float16}.get(precision, jnp.float32)
    main = branch(case, 64)
    residual = np.random.default_rng(2).standard_normal((*main.inputs.shape[:-1], OUT))
    with jax.default_matmul_precision("highest" if precision == "fp32" else "default"):
        # Gradients are taken clear of the ReLU's corner, where one flipped element would outweigh
        # all rounding. The output is not, since so large a residual would hide its error.
        ours, stock = (
            errors(f, main, 32 * np.sign(residual), dtype)
            | {"y": errors(f, main, np.maximum(residual, 0), dtype)["y"]}
            for f in (fold, stock_flax)
        )
    record_property("errors", str({name: (ours[name], stock[name]) for name in ours}))
    for name, error in ours.items():
        margin = 1.0 if case in HARD else 1.1
        if name == "y" and case not in HARD:
            margin = 1.3  # the fold also rounds its bias, and on a CPU the product before adding it
        assert error <= margin * stock[name] + 5e-7, f"{name}: {ours} against {stock}"
