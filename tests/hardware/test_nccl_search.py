import pytest

from resnet_jax.cluster.child import Child
from resnet_jax.cluster.distributed import Cluster
from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.hardware import nccl_search
from resnet_jax.hardware.record import Collective, Measurements, NcclTrial

TREE, RING = ({"NCCL_ALGO": name, "NCCL_PROTO": "Simple"} for name in ("Tree", "Ring"))


def trial(settings, rate, spread=0.01, wrong=0):
    return NcclTrial(settings, [Collective("all-reduce", 2**28, 1, rate, rate, spread, wrong)])


@pytest.mark.parametrize(
    ("others", "best"),
    [
        ([trial(TREE, 120), trial(RING, 110)], TREE),
        ([trial(TREE, 104)], {}),
        ([trial(TREE, 120, spread=0.3)], {}),
        ([trial(TREE, 150, wrong=1), trial(RING, 110)], RING),
        ([NcclTrial(TREE, error="ended with status 1")], {}),
    ],
)
def test_the_winner_is_right_and_ahead_by_more_than_noise(others, best):
    assert nccl_search.best_settings([trial({}, 100), *others]) == best
    assert nccl_search.best_settings(Measurements().nccl_search) is None


def test_each_choice_gets_its_own_process_and_a_failure_ends_only_that(monkeypatch):
    monkeypatch.setenv("NCCL_ALGO", "the user's")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    seen = []

    def start(env, output):
        seen.append((env["NCCL_ALGO"], env["NCCL_PROTO"]))
        if seen[-1] == ("allreduce:Tree", "allreduce:LL"):
            raise TimeoutError
        return Child(env, output=output, wrapper=[] if len(seen) == 1 else ["false"])

    monkeypatch.setattr(nccl_search, "Child", start)
    own, *others = nccl_search.search(Cluster(PreemptionHandler(), 1), [4096])
    assert [(r.operation, r.bytes, r.wrong_values) for r in own.results] == [
        ("all-reduce", 4096, 0)
    ]
    assert (seen[0], len(set(seen))) == ((None, None), len(seen))
    assert set(seen[1:]) == {
        (f"allreduce:{a}", f"allreduce:{p}") for a in ("Ring", "Tree") for p in ("LL", "Simple")
    }
    assert {one.error for one in others} == {"ended with status 1", "no answer in 180 s"}
