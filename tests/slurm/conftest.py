import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.training.small import ROOT, on_cpus
from tests.training.test_processes import free_address

PROGRAMS = ("munged", "mungekey", "slurmctld", "slurmd", "sbatch", "ss")


@pytest.fixture(scope="package")
def slurm_conf():
    """A private cluster of two nodes on this host."""
    if not all(shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin") for name in PROGRAMS):
        pytest.skip("needs SLURM: apt-get install slurm-wlm munge iproute2")
    command = [Path(__file__).parent / "slurm-sandbox", "sh", "-c", 'echo "$SLURM_CONF"; cat']
    env = os.environ | {"SLURM_SANDBOX_NODES": "2"}
    with subprocess.Popen(command, env=env, stdin=-1, stdout=-1, text=True) as sandbox:
        conf = sandbox.stdout.readline().strip()
        assert conf, "the cluster did not start"
        yield conf


class Jobs:
    """Submits from a folder with a space in its name."""

    def __init__(self, conf, folder):
        self.folder, address = folder / "my jobs", free_address()
        self.folder.mkdir()
        self.env = {k: v for k, v in on_cpus(2).items() if not k.startswith(("SBATCH_", "SRUN_"))}
        self.env |= {"SLURM_CONF": conf, "RESNET_JAX_VENV": sys.prefix}
        self.env |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
        self.env |= {"RESNET_JAX_SITE": str(self.folder / "site.sh")}
        (self.folder / "site.sh").write_text("prepare_job() { :; }\n")

    def call(self, *command):
        return subprocess.check_output(command, env=self.env, cwd=self.folder, text=True).strip()

    def submit(self, script, *arguments, options=()):
        options = ("--parsable", *options)
        self.id = self.call("sbatch", *options, ROOT / "slurm" / script, *arguments)

    def pretend(self, script):
        """Put a shell script in the place of Python."""
        self.env["RESNET_JAX_VENV"] = str(self.folder)
        (self.folder / "bin").mkdir()
        for name in ("python", "resnet-jax"):
            (self.folder / "bin" / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
            (self.folder / "bin" / name).chmod(0o755)

    @property
    def log(self):
        return "".join(path.read_text() for path in self.folder.glob("*.log"))

    def wait_for(self, text=None):
        """For `text` in the log, or else for the queue to be empty."""
        end = time.monotonic() + 300
        while not (text and text in self.log) and self.call("squeue", "--noheader"):
            assert time.monotonic() < end, self.log
            time.sleep(0.05)
        assert (text or "") in self.log

    def ending(self):
        self.wait_for()
        facts = self.call("scontrol", "show", "job", self.id).split()
        facts = dict(fact.partition("=")[::2] for fact in facts)
        return facts["JobState"], int(facts["ExitCode"].split(":")[0]), int(facts["Restarts"])


@pytest.fixture
def jobs(slurm_conf, tmp_path):
    jobs = Jobs(slurm_conf, tmp_path)
    yield jobs
    jobs.call("scancel", "--partition=gpu")
