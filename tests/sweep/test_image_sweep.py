import functools
import itertools
from pathlib import Path

import jax
import numpy as np
import pytest

import resnet_jax
from input_pipeline.fingerprint import Seen
from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.config import override
from resnet_jax.errors import InputError, Interrupted
from resnet_jax.gpu import traced
from resnet_jax.models.resnet import ARCHITECTURES
from resnet_jax.sweep import image_loops, image_sweep, strategies
from resnet_jax.sweep.members import Member, Options
from resnet_jax.sweep.records import Trial
from resnet_jax.sweep.run import sweep
from resnet_jax.training import finetune
from resnet_jax.training.compile import TrainStep
from resnet_jax.training.data import find_dataset
from resnet_jax.training.preemption_sync import PreemptionSync
from resnet_jax.training.trained import load_pretrained
from tests.datasets import write_class_folders
from tests.training.small import small_config

CHANGES = [
    {"epochs": 1},
    {"seed": 1, "optimizer.momentum": 0.5, "optimizer.weight_decay": 0.1, "data.bootstrap": True},
    {"optimizer.lr": 1e30},
]


@pytest.fixture(scope="module")
def members(small_set):
    """A ResNet of one block, which compiles in seconds."""
    config = small_config(data__path=str(small_set), precision="fp32", epochs=2, augment__erase=0.5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ARCHITECTURES, "resnet18", (ARCHITECTURES["resnet18"][0], (1, 0, 0, 0)))
        patch.setattr(traced, "_versions", lambda: [__name__])  # or the real one's shapes are kept
        shared = functools.cache(lambda *given, **options: TrainStep(config, *given, **options))
        patch.setattr(
            image_loops, "TrainStep", lambda _, *rest, **options: shared(*rest, **options)
        )
        yield [Member(n, override(config, changes)) for n, changes in enumerate(CHANGES)]


@pytest.fixture(scope="module")
def looped(members, tmp_path_factory):
    return sweep(members, tmp_path_factory.mktemp("looped"), Options(strategy="loop"))


def assert_same_weights(*folders):
    ours, theirs = (load_pretrained(str(folder), latest=True).variables for folder in folders)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-5), ours, theirs)


def test_a_member_on_a_shared_step_is_the_run_that_train_makes(looped, members, tmp_path):
    solo = resnet_jax.train(override(members[1].config, {"workdir": str(tmp_path)}))
    assert [member.status for member in looped.members] == ["done", "done", "diverged"]
    assert_same_weights(Path(looped.workdir, "members", "1"), tmp_path)
    assert "workdir" not in looped.members[1].settings  # or no two seeds would be ranked as one
    assert looped.members[1].val_loss == pytest.approx(solo.best.val_loss, rel=1e-4)


def test_export_takes_a_sweeps_best_member_or_the_one_asked_for(looped, cli):
    for number, flags in ((looped.best_member, ()), (1 - looped.best_member, ("--member",))):
        chosen = (*flags, *[number] * len(flags), "--overwrite")
        assert cli("export", looped.workdir, "w.safetensors", *chosen)[0] == 0
        files = ("w.safetensors", f"{looped.workdir}/members/{number}")
        jax.tree.map(np.testing.assert_array_equal, *(load_pretrained(f).variables for f in files))


def test_only_a_sweeps_own_members_stand_in_for_the_weights(members, looped, tmp_path):
    def width(workdir, source, *, fresh=False):
        changes = {
            "model.weights": source,
            "model.width": 9,
            "workdir": f"{looped.workdir}/members/0",
        }
        pair = [Member(m.number, override(m.config, changes)) for m in members[:2]]
        found = image_sweep.with_their_weights_networks(pair, Path(workdir), fresh=fresh)
        return found[1].config.model.width

    assert width(tmp_path, f"{looped.workdir}/members/1") == 4  # not what the plain run says
    assert width(looped.workdir, "gone.safetensors") == 9
    with pytest.raises(InputError, match="does not exist"):
        width(looped.workdir, "gone.safetensors", fresh=True)


def test_members_fine_tune_a_frozen_backbone_on_growing_images(
    looped, members, tmp_path, monkeypatch
):
    monkeypatch.setattr(image_loops, "TrainStep", TrainStep)
    source = f"{looped.workdir}/members/0"
    changes = {"model.weights": source, "model.freeze_backbone": True, "model.width": 9}
    config = override(members[1].config, changes | {"resizing.start": 8})
    pair = [Member(n, override(config, {"seed": n})) for n in range(2)]
    read = []
    monkeypatch.setattr(
        image_loops, "load_pretrained", lambda s, build: read.append(load_pretrained(s)) or read[-1]
    )
    sweep(pair, tmp_path, Options())
    (shared,), stored = read, load_pretrained(source).variables
    jax.tree.map(np.testing.assert_array_equal, shared.variables, stored)  # no member changed them
    before = stored["params"]
    for number in "01":
        after = load_pretrained(f"{tmp_path}/members/{number}", latest=True).variables["params"]
        jax.tree.map(np.testing.assert_array_equal, after["stem"], before["stem"])
        assert not np.allclose(after["head"]["bias"], before["head"]["bias"])


def test_members_hold_out_nothing_that_their_weights_were_trained_on(tmp_path, monkeypatch):
    root = write_class_folders(tmp_path, own=20) / "own"
    config = small_config(data__path=str(root), data__holdout=0.2)
    earlier = find_dataset(config)
    seen_by = {"ours": Seen.of(earlier), "foreign": None}
    monkeypatch.setattr(finetune, "seen_by_weights", lambda config: seen_by[config.model.weights])
    changes = [{"data.holdout": 0.5, "model.weights": name} for name in ("foreign", "ours")]
    pair = [Member(n, override(config, change)) for n, change in enumerate(changes)]
    trained = set(earlier.train.records.names)
    found = image_sweep._with_datasets(pair, None)
    assert [bool(trained & set(one.val.records.names)) for _, one in found] == [True, False]


def test_vectorised_members_match_the_loop_through_an_interruption(
    looped, members, tmp_path, monkeypatch
):
    options, vote, votes = Options(strategy="vectorised"), PreemptionSync.vote, itertools.count()
    with monkeypatch.context() as patch:

        def signal_after_a_step(self, *, save):
            """Not by the calls of `reason`, whose number depends on how long the data takes."""
            if next(votes):
                patch.setattr(PreemptionHandler, "reason", lambda self: "SIGUSR1")
            return vote(self, save=save)

        patch.setattr(PreemptionSync, "vote", signal_after_a_step)
        with pytest.raises(Interrupted, match="Saved at step 1"):
            sweep(members, tmp_path, options)
    result = sweep(members, tmp_path, options)
    assert [member.status for member in result.members] == ["done", "done", "diverged"]
    for number in "01":
        assert_same_weights(*(Path(one.workdir, "members", number) for one in (result, looped)))


@pytest.mark.parametrize(
    ("rates", "chosen"),
    [((100, 104, 90), "loop"), ((100, 120, None), "processes"), ((100, 120, 130), "vectorised")],
)
def test_the_choice_is_measured_once_and_never_slower_than_the_loop(
    members, tmp_path, monkeypatch, rates, chosen
):
    trials = [list(map(Trial, ("loop", "processes", "vectorised"), (1, 2, 3), rates))]
    monkeypatch.setattr(strategies, "measure", lambda *_: trials.pop())
    for _ in range(2):
        assert (
            image_sweep._choose(members, 3, tmp_path, PreemptionHandler(), "auto", None).strategy
            == chosen
        )
