"""Keeping what a benchmark has measured so far, since a job's time limit may come at any moment.

Such a benchmark yields its whole record after each measurement. The record's `not_measured` names
those that are still to come, and is empty in the end.
"""

import contextlib
import logging
from collections.abc import Callable, Generator
from typing import TypeVar

from resnet_jax.errors import Interrupted

Record = TypeVar("Record")
Records = Generator[Record, None, None]
Save = Callable[[Record], None] | None

log = logging.getLogger(__name__)


def save_each(records: Records[Record], save: Save[Record]) -> Record:
    """Returns the last. After the first, Ctrl-C and `Interrupted` only make that come sooner."""
    with contextlib.closing(records):
        latest = next(records)
        try:
            while True:
                if save:
                    save(latest)
                latest = next(records)
        except StopIteration:
            pass
        except (KeyboardInterrupt, Interrupted):
            log.warning("Stopped. These are the measurements that were done.")
    return latest
