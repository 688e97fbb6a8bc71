"""What the children run is here too, so this module must stay quick to import."""

import json
import os
import select
import sys
import time
from functools import partial

import pytest

from resnet_jax.cluster import child, preemption
from resnet_jax.cluster.child import Child, ChildDied
from resnet_jax.config import Config, ModelConfig
from resnet_jax.errors import InputError, Interrupted, RunError
from resnet_jax.recipes import load_recipe


def refuse():
    raise InputError("No.")


def echo(config):
    return config.model.name, config.loss and config.loss(2, 3), "jax" in sys.modules


def save_when_asked(folder):
    with (stop := preemption.current()).guarded():
        (folder / "begun").touch()
        while not stop.reason():
            time.sleep(0.01)
        (folder / "saved").touch()
        raise stop.error()


def once_begun(folder, then):
    while not (folder / "begun").exists():
        time.sleep(0.01)
    then()


def die_as_a_parent(on_signal, descriptor):
    grandchild = Child(on_signal=on_signal, fds=[descriptor])
    grandchild.call(os.getpid)
    grandchild.submit(time.sleep, 600)
    os._exit(3)


def test_one_child_gives_results_and_errors_and_has_its_own_environment(monkeypatch, capfd):
    monkeypatch.setenv("GONE", "1")
    with Child({"GONE": None, "NEW": "2"}) as process:
        with pytest.raises(InputError, match=r"^No\.$"):
            process.call(refuse)
        with pytest.raises(RunError, match=r"^JSONDecodeError: "):
            process.call(json.loads, "{")
        assert [process.call(os.getenv, name) for name in ("GONE", "NEW")] == [None, "2"]
        process.call(print, "noise", flush=True)
    assert capfd.readouterr() == ("", "noise\n")


def test_a_config_arrives_with_the_users_parts_and_without_jax(tmp_path):
    (recipe := tmp_path / "own.py").write_text(
        "from resnet_jax.config import Config\n"
        "def get_config(): return Config(loss=lambda logits, targets: logits * targets)"
    )
    with Child() as process:
        assert process.call(echo, Config(model=ModelConfig("vgg16"))) == ("vgg16", None, False)
        assert process.call(echo, load_recipe(recipe))[1] == 6


def test_a_child_may_ignore_the_jobs_signals_and_is_ended_when_it_hangs():
    def hang():
        with Child(on_signal="ignore") as process:
            process.ask_to_stop()
            pids.append(process.call(os.getpid))
            process.submit(time.sleep, 600)
            process.result(0)

    pids = []
    with pytest.raises(TimeoutError):
        hang()
    with pytest.raises(ProcessLookupError):
        os.kill(pids[0], 0)


@pytest.mark.parametrize("on_signal", ["ignore", "save"])
def test_no_child_outlives_its_parent(on_signal):
    reader, writer = os.pipe()
    with pytest.raises(ChildDied, match="status 3"), Child(fds=[writer]) as parent:
        parent.call(die_as_a_parent, on_signal, writer)
    os.close(writer)
    assert select.select([reader], [], [], 60)[0]  # the last holder of the pipe has ended
    os.close(reader)


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(refuse, InputError), (partial(os._exit, 75), Interrupted), (partial(os._exit, 1), ChildDied)],
)
def test_when_one_child_ends_early_the_others_save(tmp_path, fault, raised):
    calls = [partial(save_when_asked, tmp_path), partial(once_begun, tmp_path, fault)]
    with pytest.raises(raised):
        child.call_together(calls, preemption.PreemptionHandler())
    assert (tmp_path / "saved").exists()
