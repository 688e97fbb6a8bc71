"""Kill one run again and again, and compare it with a run that was left alone.

    python scripts/soak.py FOLDER [--kills 50] [--seed 0] [-- TRAIN ARGUMENTS]

Each kill is TERM, USR1 or KILL, to the process or to its group, while it starts, trains or saves.
The status is 1 if a step was lost that should not have been, or if any bit of the result differs.
"""

import argparse
import csv
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

DEFAULT_RUN = ("--config=demo", "--epochs=20", "--set=checkpoint.every_seconds=0.3")
SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL)
STOP_SECONDS = 10
_CLOCK_COLUMNS = ("epoch_time_s", "images_per_sec", "data_wait_percent")


def require(condition: object, complaint: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {complaint}")


def start(arguments: Sequence[str], workdir: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "resnet_jax", "train", *arguments, "--workdir", str(workdir)]
    with workdir.with_suffix(".log").open("wb") as log:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stderr=log, start_new_session=True
        )


def log_of(workdir: Path) -> str:
    return workdir.with_suffix(".log").read_text()


def newest(workdir: Path) -> tuple[int, Path | None]:
    found = [
        (int(match[1]), not match[2], path)
        for path in workdir.glob("checkpoints/*")
        if (match := re.fullmatch(r"(\d+)(-unvalidated)?", path.name))
    ]
    return (max(found)[0], max(found)[2]) if found else (0, None)


def kill_once(arguments: Sequence[str], workdir: Path, rng: random.Random, number: int) -> str:
    sent = SIGNALS[number % len(SIGNALS)]
    moment = rng.choices(("starting", "training", "saving"), (1, 4, 2))[0]
    send, delay = rng.choice((os.kill, os.killpg)), rng.random()
    process = start(arguments, workdir)

    def wait_until(condition: Callable[[], object]) -> None:
        while process.poll() is None and not condition():
            time.sleep(0.002)

    if moment == "starting":
        time.sleep(0.5 + 4 * delay)
    else:
        wait_until(lambda: "Compiled" in log_of(workdir))
        time.sleep(delay)
    if moment == "saving":
        wait_until(lambda: any(workdir.glob("checkpoints/*.partial*")))
    require(process.poll() is None, f"it ended before kill {number + 1}:\n{log_of(workdir)}")

    before, asked = newest(workdir)[0], time.monotonic()
    send(process.pid, sent)
    status, seconds = process.wait(), time.monotonic() - asked
    log, after = log_of(workdir), newest(workdir)[0]
    require(status == (-sent if sent == signal.SIGKILL else 75), f"status {status}:\n{log}")
    require(seconds < STOP_SECONDS, f"it took {seconds:.1f} s to stop")
    require("damaged" not in log and "Traceback" not in log, log)
    require(after >= before, f"the newest checkpoint went back from {before} to {after}")
    if sent != signal.SIGKILL and moment == "saving":
        require("Saved at step" in log, f"it was training, and did not save:\n{log}")
    if saved := re.search(r"Saved at step ([\d,]+)", log):
        require(int(saved[1].replace(",", "")) == after, f"the newest is {after}, but:\n{log}")
    return f"{sent.name} by {send.__name__} while {moment}: step {after}, gone in {seconds:.2f} s"


def finish(arguments: Sequence[str], workdir: Path) -> None:
    require(start(arguments, workdir).wait() == 0, log_of(workdir))


def outcome(workdir: Path) -> dict[str, object]:
    """Read with Orbax and TensorBoard alone, and with no GPU."""
    import jax

    jax.config.update("jax_platforms", "cpu")
    import orbax.checkpoint as ocp
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = newest(workdir)[1]
    assert folder
    arrays = jax.tree.leaves_with_path(ocp.PyTreeCheckpointer().restore(folder / "state"))
    with (workdir / "training_log.csv").open() as file:
        rows = [{k: row[k] for k in row if k not in _CLOCK_COLUMNS} for row in csv.DictReader(file)]
    events = EventAccumulator(str(workdir / "tensorboard"), purge_orphaned_data=False).Reload()
    history = json.loads((folder / "run" / "metadata").read_text())["history"]
    return {
        "arrays": {jax.tree_util.keystr(path): array.tobytes() for path, array in arrays},
        "CSV rows": rows,
        "TensorBoard rows": [(event.step, event.value) for event in events.Scalars("train/loss")],
        "validation losses": [row["val_loss"] for row in history],
    }


def soak(folder: Path, arguments: Sequence[str], kills: int, seed: int) -> None:
    folder.mkdir(parents=True)
    rng = random.Random(seed)
    finish(arguments, folder / "unbroken")
    for number in range(kills):
        print(f"{number + 1:>3} {kill_once(arguments, folder / 'killed', rng, number)}", flush=True)
    finish(arguments, folder / "killed")
    expected, found = outcome(folder / "unbroken"), outcome(folder / "killed")
    for name in expected:
        require(expected[name] and found[name] == expected[name], f"the {name} differ")
    print(f"After {kills} kills, these are identical: {', '.join(expected)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a new folder for the two runs")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:split])
    soak(args.folder.absolute(), sys.argv[split + 1 :] or DEFAULT_RUN, args.kills, args.seed)
