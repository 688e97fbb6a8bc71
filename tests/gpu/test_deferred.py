import jax
import numpy as np

from resnet_jax.gpu.deferred import deferred


def test_a_deferred_call_runs_when_it_is_lowered_and_gives_its_tree():
    calls, x = [], np.arange(3, dtype=np.float32)

    def late(given):
        calls.append(given)
        return {"sum": given["x"].sum(), "double": 2 * given["x"]}

    traced = jax.jit(lambda x: deferred(late, {"sum": x[0], "double": x}, {"x": x})).trace(x)
    assert not calls
    found = traced.lower().compile()(x)
    assert (len(calls), found["sum"], found["double"].tolist()) == (1, 3, [0, 2, 4])
