import dataclasses
import itertools
import random

import jax
import numpy as np
import pytest
from scipy.stats import chisquare

from resnet_jax.config import OptimizerConfig, override
from resnet_jax.errors import InputError
from resnet_jax.recipes import load_recipe
from resnet_jax.sweep.members import Part, expand, program_of
from resnet_jax.tabular.data import find_rows
from resnet_jax.tabular.shuffle import shuffled
from resnet_jax.tabular.sweep import chunk_size
from resnet_jax.training.selection import choose_rows

MLP = load_recipe("mlp")


def test_mlp_is_the_stated_case():
    (run,) = find_rows([MLP])
    assert (len(run.train), len(run.table.columns), run.steps * MLP.epochs) == (20_000, 4, 78_000)


def test_a_grid_has_every_combination_fold_and_seed_and_shapes_divide_it():
    over = {"optimizer.lr": ["0.1", "0.2"], "model.width": ["4", "8"]}
    configs = [m.config for m in expand(override(MLP, {"data.folds": 3, "seed": 5}), over, 2)]
    found = [(c.optimizer.lr, c.model.width, c.data.fold, c.seed) for c in configs]
    assert found == list(itertools.product([0.1, 0.2], [4, 8], range(3), [5, 6]))
    assert len(set(map(program_of, configs))) == 2


def test_members_keep_a_users_parts_and_share_a_step_only_with_the_same_ones():
    optimizer = OptimizerConfig(build=lambda schedule: None)
    own = dataclasses.replace(MLP, optimizer=optimizer, loss=lambda found, wanted: None)
    over = {"optimizer.lr": ["1", "2"], "optimizer.clip_norm": [0, 1], "optimizer.ema": [0, 0.9]}
    configs = [member.config for member in expand(own, over, 2)]
    assert {(one.optimizer.build, one.loss) for one in configs} == {(optimizer.build, own.loss)}
    assert len(set(map(program_of, configs))) == 4
    assert program_of(own) != program_of(dataclasses.replace(own, loss=None))
    with pytest.raises(InputError, match=r"momentum does not reach the recipe's optimizer\.build"):
        expand(own, {"optimizer.momentum": [0.5, 0.9]})
    assert (
        len(expand(own, {"optimizer.name": ["custom", "lion"], "optimizer.momentum": [0.5]})) == 2
    )


@pytest.mark.parametrize(
    ("over", "seeds", "message"),
    [
        ({"lr": ["1"]}, 1, "Did you mean optimizer.lr"),
        ({"optimizer.lr": ["0.1", "1e-1"]}, 1, "twice"),
        ({"optimizer.lr": ["-1"]}, 1, "0 or more"),
        ({"workdir": ["a"]}, 1, "same for a whole sweep"),
        ({"seed": ["1"]}, 2, "not both"),
        ({"model.name": ["mlp", "resnet18"]}, 1, "both mlp and image|for mlp"),
        ({}, 10**9, "the limit"),
    ],
)
def test_a_bad_grid_is_refused(over, seeds, message):
    with pytest.raises(InputError, match=message):
        expand(MLP, over, seeds)


def test_parts_and_chunks_cover_every_member_once():
    rng = random.Random(0)
    for _ in range(500):
        count, parts, devices = rng.randint(1, 99), rng.randint(1, 12), rng.randint(1, 4)
        shares = [Part(n + 1, parts).share(list(range(count))) for n in range(parts)]
        assert list(itertools.chain(*shares)) == list(range(count))
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
        size = chunk_size(count, most := rng.randint(devices, 120), devices)
        assert size % devices == 0
        assert size <= most
        assert -(-count // size) == -(-count // (most - most % devices))


def test_folds_subsets_and_bootstraps():
    def rows(**changes):
        return choose_rows(
            override(MLP, {k.replace("_", "."): v for k, v in changes.items()}), 1003, 0.1
        )

    folds = [rows(data_folds=4, data_fold=n, seed=n) for n in range(4)]
    assert sorted(np.concatenate([val for _, val in folds])) == list(range(1003))
    assert all(sorted([*train, *val]) == list(range(1003)) for train, val in folds)
    train, val = rows()
    halves = [rows(data_fraction=0.5, seed=seed) for seed in (0, 1)]
    assert [len(set(half) & set(train)) for half, _ in halves] == [452, 452]
    assert len(set(halves[0][0]) & set(halves[1][0])) == pytest.approx(226, abs=30)
    drawn, same_val = rows(data_bootstrap=True, seed=3)
    assert (len(drawn), list(same_val)) == (len(train), list(val))
    assert len(set(drawn)) == len(set(drawn) & set(train)) == pytest.approx(0.632 * 903, abs=30)


def test_the_shuffle_is_an_even_permutation_of_any_length():
    many = jax.jit(jax.vmap(lambda n, epoch: shuffled(np.arange(300) % n, n, np.uint32(7), epoch)))
    counts = np.arange(2400, dtype=np.int32) % 300 + 1
    for count, order in zip(counts, np.asarray(many(counts, counts * 3)), strict=True):
        assert np.array_equal(np.sort(order[:count]), np.arange(count))
    orders = np.asarray(many(np.full(2400, 4, np.int32), np.arange(2400, dtype=np.int32)))[:, :4]
    seen = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(seen) == 24
    assert chisquare(seen).pvalue > 0.001
