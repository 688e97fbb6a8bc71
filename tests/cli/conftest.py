import logging

import pytest

from resnet_jax.cli import main


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command in this process, in an empty folder: `(status, stdout, stderr)`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RESNET_JAX_RUNS")
    for package in ("resnet_jax", "input_pipeline"):  # undone afterwards, for `caplog`
        monkeypatch.setattr(logging.getLogger(package), "handlers", [])
        monkeypatch.setattr(logging.getLogger(package), "propagate", True)

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
