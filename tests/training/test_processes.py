"""Two real processes, on JAX's distributed runtime."""

import json
import signal
import socket
import subprocess
import time

import pytest

import resnet_jax
from resnet_jax.config import override
from tests.training.small import TRAIN, arguments_for, assert_same_run, changes_of, on_cpus


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def start(tmp_path):
    """Start ranks of a run of two. Each one's messages go to `<rank>.log`."""
    address, dead_proxy, started = free_address(), free_address(), []

    def start(config, *ranks, pause_if=None):
        command = [*TRAIN, "--json", *arguments_for(config, tmp_path, pause_if)]
        for rank in ranks:
            env = on_cpus(1) | {"JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": str(rank)}
            env |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
            env |= {"https_proxy": f"http://{dead_proxy}", "no_proxy": "", "no_grpc_proxy": ""}
            with (tmp_path / f"{rank}.log").open("w") as log:
                started.append(subprocess.Popen(command, env=env, stdout=-1, stderr=log))
        return started[-len(ranks) :]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def wait_for(text, log, processes):
    while text not in log.read_text():
        assert all(process.poll() is None for process in processes), log.read_text()
        time.sleep(0.005)


@pytest.mark.cpu
def test_a_signal_to_one_stops_both_and_one_process_ends_the_run(finished, tmp_path, start):
    config = override(finished[0], {"workdir": str(tmp_path / "run")})
    leader, follower = both = start(config, 0, 1, pause_if="os.environ['JAX_PROCESS_ID'] == '1'")
    wait_for("Paused", tmp_path / "1.log", both)
    follower.send_signal(signal.SIGTERM)
    assert [process.wait(60) for process in both] == [75, 75]
    assert "Saved at step 7." in json.loads(leader.stdout.read())["error"]
    assert "Model" not in (tmp_path / "1.log").read_text()

    # Two devices here sum as the two processes did, so even the bits agree.
    resnet_jax.train(config)
    assert_same_run(config, tmp_path / "run", finished[2] / "run")
    assert "no longer bit-exact: processes 2 -> 1" in changes_of(tmp_path / "run")


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_peer_that_hangs_is_an_error(finished, tmp_path, start, frozen):
    changes = {"workdir": str(tmp_path / "run"), "epochs": 9999, "cluster.timeout_seconds": 8}
    both = start(override(finished[0], changes), 0, 1)
    wait_for("Model", tmp_path / "0.log", both)
    both[frozen].send_signal(signal.SIGSTOP)  # like a node that dies, it closes no connection
    assert both[1 - frozen].wait(90) == 1
    assert f"Lost contact with process {frozen}" in (tmp_path / f"{1 - frozen}.log").read_text()
    assert len(list((tmp_path / "run").glob(".lock-lease"))) == 1 - frozen


def test_a_peer_that_never_arrives_is_an_error(finished, tmp_path, start):
    changes = {"workdir": str(tmp_path / "run"), "cluster.timeout_seconds": 5}
    (leader,) = start(override(finished[0], changes), 0)
    assert leader.wait(90) == 1
    assert "have not all arrived" in json.loads(leader.stdout.read())["error"]
    assert not (tmp_path / "run").exists()
