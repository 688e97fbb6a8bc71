"""Waiting through the driver, against a stand-in for its library."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from resnet_jax.gpu import waiting

STREAM = 0xBEEF


@pytest.fixture
def driver(monkeypatch):
    def create(handle, flags):
        handle._obj.value = STREAM

    succeeding = ("cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent")
    library = Mock(**{f"{name}.return_value": 0 for name in succeeding}, cuStreamCreate=create)
    monkeypatch.setattr(waiting, "is_cuda", lambda device: True)
    monkeypatch.setattr(waiting.ctypes, "CDLL", lambda name: library)
    return library


def wait_for_an_array(driver):
    """The calls that the array and the driver got while it was waited for."""
    wait = waiting.waiter(SimpleNamespace(local_hardware_id=3))
    driver.reset_mock()
    wait(SimpleNamespace(__dlpack__=driver.export, block_until_ready=driver.block))
    return [name for name, _, _ in driver.mock_calls]


def test_it_ties_its_stream_to_the_array_and_asks_until_that_is_done(driver):
    driver.cuStreamQuery.side_effect = [600, 600, 0]
    assert wait_for_an_array(driver) == ["export", *["cuStreamQuery"] * 3]
    driver.export.assert_called_with(stream=STREAM)


def test_a_fault_is_left_to_jax_to_explain(driver):
    driver.cuStreamQuery.side_effect = [600, 700]
    assert wait_for_an_array(driver)[-1] == "block"


def test_without_a_stream_it_waits_as_jax_does(driver):
    driver.cuDevicePrimaryCtxRetain.return_value = 201
    assert wait_for_an_array(driver) == ["block"]
