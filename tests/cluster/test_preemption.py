"""The command line's handling of signals and the clock, around a stand-in for the run."""

import signal
import subprocess
import sys
import time

import pytest

from resnet_jax.cluster.preemption import PreemptionHandler
from tests.training.small import ROOT

PROGRAM = """
import hashlib, sys, time
import resnet_jax.training.train
from resnet_jax.errors import RunError
from resnet_jax.main import launch
from resnet_jax.cluster import preemption as stop

def compiling():
    print(flush=True)
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)  # like XLA, it never returns to Python

def train(*_, **__):
    asked = stop.current()
    {}

resnet_jax.training.train.train = train
sys.exit(launch(["train", "--config", "demo"]))
"""


def run(body, *signals):
    command = [sys.executable, "-c", PROGRAM.format(body)]
    with subprocess.Popen(command, cwd=ROOT, stdout=-1, stderr=-1, text=True) as process:
        process.stdout.readline()
        for number in signals:
            process.send_signal(number)
            time.sleep(0.3)
        try:
            return process.wait(30), process.stderr.read()
        finally:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_ends_a_compilation(number):
    status, message = run("compiling()", number)
    assert (status, message.count("\n")) == (75, 1)


def test_the_clock_ends_a_compilation():
    assert run("asked.set_limits(1, None); compiling()")[0] == 75


def test_only_a_second_ctrl_c_cuts_a_save_short():
    signals = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGINT)
    assert run("with asked.guarded(): compiling()", *signals)[0] == 130


def test_a_failed_save_is_never_reported_as_an_interruption():
    body = """try:
        with asked.guarded():
            print(flush=True)
            while not asked.reason(): time.sleep(0.01)
            raise RunError("full")
    finally:
        time.sleep(2.5)"""
    assert run(body, signal.SIGTERM) == (1, "resnet-jax: full\n")


@pytest.mark.parametrize(
    ("budget", "job", "stops_at"), [(600, None, 570), (0, 60, 45), (3600, 600, 570), (20, 600, 15)]
)
def test_the_nearer_limit_counts_less_the_time_to_save(monkeypatch, budget, job, stops_at):
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    stop = PreemptionHandler()
    stop.set_limits(budget, job)
    for now, reason in ((stops_at - 1, None), (stops_at, "the time limit")):
        monkeypatch.setattr(time, "monotonic", lambda now=now: now)
        assert stop.reason() == reason


def test_a_closed_pipe_does_not_change_the_status():
    command = [sys.executable, "-c", PROGRAM.format("input(); raise asked.error()")]
    with subprocess.Popen(command, cwd=ROOT, stdin=-1, stderr=-1) as process:
        process.stderr.close()
        process.stdin.write(b"\n")
    assert process.returncode == 75
