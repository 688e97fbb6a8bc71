import pytest

from resnet_jax.errors import InputError
from resnet_jax.storage import store
from resnet_jax.training import trained
from resnet_jax.training.record import RunRecord


def test_each_checkpoint_that_is_read_is_verified_once(finished, monkeypatch):
    _, result, _ = finished
    _, second, newest = result.history
    verified = []

    def damage(folder):
        verified.append(int(folder.name))
        return "a file has changed" if folder.name == str(second.step) else None

    monkeypatch.setattr(store, "damage", damage)
    trained.load_pretrained(result.workdir, latest=True)
    assert verified == [newest.step]
    monkeypatch.setattr(RunRecord, "best", second)
    with pytest.raises(InputError, match="damaged or gone: a file has changed"):
        trained.load_pretrained(result.workdir)
