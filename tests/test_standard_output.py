import os
import sys

from resnet_jax import console


def test_a_librarys_output_goes_to_standard_error_while_it_is_reserved(capfd):
    before = sys.stdout
    with console.reserved():
        os.write(1, b"library\n")
        print("result")
    os.write(1, b"afterwards\n")
    assert sys.stdout is before
    assert capfd.readouterr() == ("result\nafterwards\n", "library\n")
