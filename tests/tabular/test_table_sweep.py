import csv
import dataclasses
import functools
import itertools
import json
import shutil
import statistics
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import resnet_jax
from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.config import override, public_settings
from resnet_jax.errors import InputError, Interrupted
from resnet_jax.gpu.sensors import Usage
from resnet_jax.profiling import idle, remedies
from resnet_jax.profiling.analysis import analyze
from resnet_jax.recipes import load_recipe
from resnet_jax.sweep import records
from resnet_jax.sweep.members import Member, Options, Part, expand
from resnet_jax.sweep.page import sweep_document
from resnet_jax.sweep.results import read_results
from resnet_jax.sweep.run import sweep
from resnet_jax.tabular import capture
from resnet_jax.tabular.data import find_rows
from resnet_jax.tabular.epoch import TableEpoch
from resnet_jax.tabular.models import export_member, is_table_model, predict_table
from resnet_jax.tabular.run import train_members
from resnet_jax.tabular.shuffle import shuffled

SMALL = {"epochs": 6, "batch_size": 16, "model.width": 12, "model.depth": 2, "precision": "fp32"}
SMALL |= {"optimizer.lr": 0.01, "data.target": "price"}
ARGUMENTS = ["--config=mlp", *(f"--set={key}={value}" for key, value in SMALL.items())]
CHANGES = [
    {},
    {"seed": 1, "optimizer.weight_decay": 0.3, "optimizer.momentum": 0.5, "data.bootstrap": True},
    {"optimizer.lr": 1e30},
    {"early_stopping.patience": 2, "early_stopping.min_delta": 99.9},
    {"data.fraction": 0.6, "epochs": 4, "optimizer.schedule": "cosine"},
    {"data.folds": 3, "data.fold": 1, "optimizer.lr": 0.3},
]

table_sweep = functools.partial(sweep, train=train_members)


def write_table(path, rows, seed=0):
    """The first column's spread is below float32's resolution at its size."""
    a, b = np.random.default_rng(seed).normal(size=(2, rows))
    values = np.stack([1.7e9 + a, 5000 + 300 * (a - b), b / 1000], axis=1)
    np.savetxt(path, values, delimiter=",", header="time,price,size", comments="")
    return path


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    path = write_table(tmp_path_factory.mktemp("table") / "prices.csv", 150)
    return override(load_recipe("mlp"), SMALL | {"data.path": str(path)})


@pytest.fixture(scope="module")
def members(base):
    return [Member(number, override(base, changes)) for number, changes in enumerate(CHANGES)]


@pytest.fixture(scope="module", autouse=True)
def _compile_each_program_once():
    programs, compile_ = {}, TableEpoch.compile

    def remembered(self, *arguments):
        key = self._ragged, self.steps, self.mesh, str(jax.tree.map(np.shape, arguments))
        return programs.get(key) or programs.setdefault(key, compile_(self, *arguments))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TableEpoch, "compile", remembered)
        yield


@pytest.fixture(scope="module")
def swept(members, tmp_path_factory):
    return table_sweep(members, tmp_path_factory.mktemp("swept"))


def assert_same_curves(result, other, pairs, rtol=0):
    for (one, two), name in itertools.product(pairs, ("train_loss", "val_loss")):
        curves = result.curves[one].get(name, []), other.curves[two].get(name, [])
        np.testing.assert_allclose(*curves, rtol=rtol)


def test_each_member_ends_in_its_own_way(swept):
    endings = [(member.status, member.epochs) for member in swept.members]
    assert endings == [
        *[("done", 6), ("done", 6), ("diverged", 0)],
        *[("stopped early", 3), ("done", 4), ("done", 6)],
    ]
    assert swept.ranking[-1].members == [2]
    for member in swept.members[3:]:
        assert member.val_loss == min(swept.curves[member.member]["val_loss"])


def test_a_member_matches_its_solo_run_whatever_the_others_and_the_chunks(
    swept, members, tmp_path, monkeypatch
):
    monkeypatch.setattr("resnet_jax.tabular.sweep._QUEUED_ON_CPU", 2)  # as on a GPU
    others = [Member(n, member.config) for n, member in enumerate(members[:0:-1])]
    chunked = table_sweep(others, tmp_path / "chunked", Options(chunk=2))
    assert_same_curves(swept, chunked, [(5 - n, n) for n in range(5)], 2e-3)
    for number in (1, 4):
        solo = table_sweep([Member(0, members[number].config)], tmp_path / str(number))
        assert_same_curves(swept, solo, [(number, 0)], 1e-4)


def test_a_member_matches_pytorch(swept, members, torch):
    from resnet_jax.tabular.torch_ensemble import Ensemble

    (run,) = find_rows([members[1].config])
    peer, losses, count = Ensemble([run], "cpu"), [], len(run.train)
    order = jax.jit(functools.partial(shuffled, np.arange(run.steps * 16), count, 1))
    for epoch in range(6):
        peer.order.copy_(torch.tensor(run.train[np.asarray(order(epoch))]).view(1, -1, 16))
        for group in peer.optimizer.param_groups:  # it would decay the biases too
            group["weight_decay"] = 0
        total = 0
        for _ in range(run.steps):

            def update():
                for name, weights in peer.params.items():
                    weights.data *= 1 - 0.01 * 0.3 * name.endswith("weight")
                peer.optimizer.step()

            total += peer.step(peer.losses, update).item()
        losses.append(total / run.steps * run.table.values[run.train, -1].var())
    np.testing.assert_allclose(swept.curves[1]["train_loss"][:2], losses[:2], rtol=1e-4)
    np.testing.assert_allclose(swept.curves[1]["train_loss"], losses, rtol=0.03)  # rounding grows


def test_the_peers_functional_step_is_its_optimizers(members, torch):
    from resnet_jax.tabular.torch_ensemble import Ensemble

    runs = find_rows([members[1].config]) * 2
    written, stock = Ensemble(runs, "cpu"), Ensemble(runs, "cpu")
    torch.manual_seed(0)  # in a few orders, the two steps' roundings drift past the tolerance
    written.shuffle()
    stock.order.copy_(written.order)
    step = torch.compile(written.functional_step, fullgraph=True, backend="aot_eager")
    for _ in range(5):
        expected = stock.step(stock.losses, stock.optimizer.step)
        torch.testing.assert_close(step(), expected)
    torch.testing.assert_close(written.params, stock.params)


def test_a_kernel_that_was_asked_for_and_cannot_run_is_explained(members, tmp_path, caplog):
    changes = {"model.kernels": "hopper", "epochs": 1, "workdir": str(tmp_path / "run")}
    assert resnet_jax.train(override(members[0].config, changes)).kernels == "xla"
    assert "model.kernels=hopper is not used" in caplog.text


def test_predictions_are_in_the_targets_units_and_from_the_best_epoch(swept, members, tmp_path):
    folder, table = Path(swept.workdir), Path(members[0].config.data.path)
    each = {}
    for number in (0, 1, 3, 4, 5):
        (run,) = find_rows([members[number].config])
        model = export_member(folder, out := tmp_path / "model.safetensors", number)
        np.testing.assert_allclose(model.arrays["mean"], run.table.values[run.train].mean(0), 1e-12)
        each[number] = predict_table(out, table).values
        error = np.mean((each[number] - run.table.values[:, -1])[run.val] ** 2)
        assert error == pytest.approx(swept.members[number].val_loss, rel=1e-3)
    assert swept.members[5].best_epoch < 6
    assert export_member(folder, out, 5, latest=True).epoch == 6
    assert not np.allclose(predict_table(out, table).values, each[5])
    ensemble = predict_table(folder, table)
    assert ensemble.members == [min(each, key=lambda number: swept.members[number].val_loss)]
    np.testing.assert_allclose(ensemble.values, each[ensemble.members[0]])
    assert [is_table_model(path) for path in (folder, out, table, tmp_path)] == [1, 1, 0, 0]
    with pytest.raises(InputError, match="Member 2 has no weights: it diverged"):
        export_member(folder, out, 2)


def test_an_ensemble_leaves_out_a_seed_that_blew_up_but_stayed_finite(swept, base, tmp_path):
    plan = json.loads((shutil.copytree(swept.workdir, tmp_path / "run") / "sweep.json").read_text())
    for seed, member in enumerate(plan["members"]):
        member["settings"] = plan["members"][0]["settings"] | {"seed": seed}
    (tmp_path / "run/sweep.json").write_text(json.dumps(plan))
    result = read_results(tmp_path / "run")
    result.members[1] = dataclasses.replace(result.members[1], val_loss=1e9)
    with mock.patch("resnet_jax.tabular.models.read_whole_results", return_value=result):
        assert predict_table(tmp_path / "run", Path(base.data.path)).members == [0, 3, 4, 5]


def test_the_export_and_predict_commands(swept, tmp_path, cli):
    weights, table, out = tmp_path / "best.safetensors", tmp_path / "new.csv", tmp_path / "out.csv"
    table.write_text("note;size;time\nfirst;0;1700000000,5\nsecond;0,0005;1700000000\n")
    printed = cli("export", swept.workdir, weights, "--json")[1]
    assert json.loads(printed)["member"] == swept.best_member
    for _ in range(2):
        printed = cli("predict", weights, table, "--out", out, "--json")[1]
        found = [row["prediction"] for row in json.loads(printed)["predictions"]]
    assert found == pytest.approx([5150, 4850], abs=60)
    assert np.loadtxt(out, delimiter=",", skiprows=1)[:, 1].tolist() == found
    assert "not replaced" in cli("predict", weights, table, "--out", table)[2]
    assert "must end in .safetensors" in cli("export", swept.workdir, table)[2]
    assert "Cannot write" in cli("export", swept.workdir, table / weights.name)[2]


def test_evaluate_scores_the_rows_that_a_model_has_not_seen(swept, base, tmp_path, cli):
    def evaluate(weights, table, *more):
        return json.loads(cli("evaluate", weights, "--data", table, "--json", *more)[1])

    own, new = base.data.path, write_table(tmp_path / "new.csv", 40, seed=1)
    cli("export", swept.workdir, "fold.safetensors", "--member", 5)
    for found in (evaluate(swept.workdir, own, "--member", 5), evaluate("fold.safetensors", own)):
        assert (found["rows"], found["rmse"] ** 2) == (
            50,
            pytest.approx(swept.members[5].val_loss, rel=1e-3),
        )
    assert evaluate("fold.safetensors", own, "--split", "train")["rows"] == 100
    assert "no test split" in evaluate("fold.safetensors", new, "--split", "test")["error"]

    true = np.loadtxt(new, delimiter=",", skiprows=1)[:, 1]
    errors = predict_table(Path(swept.workdir), new).values - true
    new.write_text(new.read_text().replace("price,size\n", "sold,size\n,,\n"))
    found = evaluate(swept.workdir, new, "--target", "sold", "--html", "page.html")
    assert [found["mae"], found["r2"]] == pytest.approx(
        [abs(errors).mean(), 1 - (errors**2).mean() / true.var()]
    )
    assert found["mistakes"][0]["row"] == abs(errors).argmax() + 2


def test_predictions_carry_the_identifier_row_for_row(swept, tmp_path, cli):
    table, out = tmp_path / "new.csv", tmp_path / "out.csv"
    table.write_text("id,time,size\n007,1.7e9,0\n,,\n=A1,1700000001,0\n-4,1.7e9,0\n")
    for _ in range(2):
        assert cli("predict", swept.workdir, table, "--out", out)[0] == 0
    rows = list(csv.DictReader(out.read_text().splitlines()))
    assert [row["row"] + row["id"] for row in rows] == ["1007", "2", "3'=A1", "4-4"]
    found = [float(row["prediction"] or "nan") for row in rows]
    assert found == pytest.approx([5000, np.nan, 5300, 5000], abs=60, nan_ok=True)

    out.write_text("row,prediction,my notes\n1,2,good\n")
    assert "not replaced" in cli("predict", swept.workdir, table, "--out", out)[2]
    assert cli("predict", swept.workdir, table, "--out", out, "--overwrite")[0] == 0


def with_identifier_and_total(base, path):
    header, *rows = Path(base.data.path).read_text().splitlines()
    total = np.loadtxt(rows, delimiter=",").sum(axis=0)
    lines = [f"{n},{row}" for n, row in enumerate([*rows, ",".join(map(str, total))])]
    path.write_text("\n".join([f"id,{header}", *lines]))
    return path


def test_an_identifier_and_a_total_change_no_result(cli, base, swept, tmp_path):
    table = with_identifier_and_total(base, tmp_path / "t.csv")
    _, printed, said = cli("train", *ARGUMENTS, "--data", table, "--json")
    assert json.loads(printed)["best"]["val_loss"] == pytest.approx(swept.members[0].val_loss, 1e-3)
    for part in ("Inputs: time, size.", "lists it: id.", "total of other rows: row 152."):
        assert part in said


def test_a_run_keeps_the_columns_rows_and_scaling_it_began_with(cli, base, tmp_path, monkeypatch):
    table = with_identifier_and_total(base, tmp_path / "t.csv")
    command = ["train", *ARGUMENTS, "--data", table, "--json", "--workdir"]
    with monkeypatch.context() as patch:
        whole = functools.partial(find_rows, whole=True)
        patch.setattr("resnet_jax.tabular.sweep.find_rows", lambda runs, **_: whole(runs))
        assert cli(*command, "begun", "--epochs=2")[0] == cli(*command, "unbroken")[0] == 0
    monkeypatch.setattr("resnet_jax.tabular.data.is_constant", lambda c: c[:, 0] < np.inf)
    status, _, said = cli(*command, "begun")
    assert (status, "Inputs: id, time, size." in said) == (0, True), said
    assert_same_curves(*(read_results(tmp_path / name) for name in ("begun", "unbroken")), [(0, 0)])


def test_an_interrupted_sweep_continues_to_the_same_bits(swept, members, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        asks = itertools.count()
        patch.setattr(
            PreemptionHandler, "reason", lambda self: "SIGUSR1" if next(asks) > 1 else None
        )
        with pytest.raises(Interrupted, match="Saved after epoch 2"):
            table_sweep(members, tmp_path)
    so_far = read_results(tmp_path)
    assert so_far.members[0].status == "unfinished"
    losses = [so_far.members[rank.members[0]].val_loss for rank in so_far.ranking[:-1]]
    assert losses == sorted(losses) != [m.val_loss for m in so_far.members if m.best_epoch]
    assert {row[0] for row in sweep_document(so_far).tables[0].rows} == {None}
    assert [row[0] for row in sweep_document(swept).tables[0].rows] == [1, 2, 3, 4, 5, None]
    result = table_sweep(members, tmp_path)
    assert result.members == swept.members
    assert_same_curves(result, swept, [(n, n) for n in range(6)])
    assert len(list(tmp_path.glob("parts/*/state-*"))) == 2  # the first keeps the diverged member


def test_a_damaged_save_is_set_aside_and_trained_again(swept, members, tmp_path):
    shutil.copytree(swept.workdir, folder := tmp_path / "copy")
    (arrays,) = folder.glob("parts/*/state-*/arrays.safetensors")
    arrays.write_bytes(arrays.read_bytes()[:-4] + b"oops")
    with pytest.raises(InputError, match="damaged"):
        export_member(folder, tmp_path / "model.safetensors")
    assert table_sweep(members, folder).members == swept.members
    assert len(list(folder.glob("damaged/*"))) == 1


def test_report_takes_no_score_from_a_damaged_save(cli, swept, tmp_path):
    shutil.copytree(swept.workdir, folder := tmp_path / "copy")
    assert cli("report", folder)[0] == 0
    (scores,) = folder.glob("parts/*/state-*/scores.json")
    scores.write_text(scores.read_text().replace('"val_loss":[', '"val_loss":[0.0,', 1))
    status, printed, said = cli("report", folder)
    assert (status, printed, "scores.json does not match" in said) == (2, "", True)


def test_parts_merge_into_the_whole(base, tmp_path):
    members = expand(base, {"optimizer.lr": [0.001, 0.01]}, 2)
    half = table_sweep(members, tmp_path, Options(part=Part(2, 2), chunk=1))
    assert [member.status for member in half.members] == ["unfinished"] * 2 + ["done"] * 2
    whole = table_sweep(members, tmp_path, Options(part=Part(1, 2), chunk=1))
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    losses = [float(row["val_loss"]) for row in rows]
    assert [rank.settings for rank in whole.ranking] == [
        {"optimizer.lr": lr} for lr in (0.01, 0.001)
    ]
    assert whole.ranking[0].means["val_loss"] == pytest.approx(statistics.mean(losses[2:]))
    assert whole.ranking[0].deviations["val_loss"] == pytest.approx(statistics.stdev(losses[2:]))
    assert table_sweep(members, tmp_path).members == whole.members
    each = [predict_table(tmp_path, Path(base.data.path), number).values for number in (2, 3)]
    ensemble = predict_table(tmp_path, Path(base.data.path))
    assert ensemble.members == [2, 3]
    np.testing.assert_allclose(ensemble.values, (each[0] + each[1]) / 2)
    np.testing.assert_allclose(ensemble.deviations, abs(each[0] - each[1]) / 2**0.5)


def test_a_folder_gives_a_member_for_each_file(cli, tmp_path):
    (folder := tmp_path / "tables").mkdir()
    for number, name in enumerate(["=a.csv", "<b>.csv"]):
        write_table(folder / name, 150 - 40 * number, number)
    command = ["sweep", *ARGUMENTS, "--data=tables", "--json"]
    status, out, err = cli(*command)
    found = json.loads(out)["members"]
    assert [one["settings"]["data.path"] for one in found] == ["tables/<b>.csv", "tables/=a.csv"]
    assert (status, [one["val_loss"] < 0.1 * 2 * 300**2 for one in found]) == (0, [True, True]), err
    assert cli("report", "checkpoints/mlp-sweep", "--html=page.html")[0] == 0
    page = (tmp_path / "page.html").read_text()
    assert "Validation loss" in page
    assert "tables/<b>" not in page

    write_table(folder / "=a.csv", 150, seed=9)
    status, _, err = cli(*command)
    assert (status, "tables/=a.csv is not what it was trained on" in err) == (2, True)
    assert cli(*command, "--fresh")[0] == 0
    assert (tmp_path / "checkpoints/mlp-sweep/earlier/1/results.csv").exists()


def test_plain_train_logs_extends_and_refuses(cli, base, swept, tmp_path):
    command = ["train", *ARGUMENTS, "--data", base.data.path]
    assert cli(*command, "--epochs=2")[0] == 0
    assert cli(*command, "--lr=0.1")[0] == 2
    status, out, _ = cli(*command, "--json")
    log = np.genfromtxt(tmp_path / "checkpoints/mlp/training_log.csv", delimiter=",", names=True)
    np.testing.assert_allclose(log["val_loss"], swept.curves[0]["val_loss"], 1e-4)
    assert (status, json.loads(out)["best"]["epoch"]) == (0, swept.members[0].best_epoch)
    status, _, err = cli(*command, "--lr=1e30", "--fresh")
    assert (status, "NaN or infinite in epoch 1" in err) == (1, True)
    assert cli("bench", "train", "--config=mlp")[0] == 2


def test_a_profile_points_to_sweep(base, tmp_path, monkeypatch):
    monkeypatch.setattr(capture, "TIMED_SECONDS", 0.02)
    capture.capture_table(base, tmp_path, 10, None)
    analysis, _ = analyze(tmp_path)
    assert (analysis.steps, "resnet-jax sweep" in analysis.verdict) == (16, True)
    assert "sweep" in remedies.remedy(idle.LAUNCH, public_settings(base), Usage())


def test_a_sweep_spares_strangers_files_and_survives_a_requeue(cli, tmp_path, monkeypatch):
    flags = [
        "--config",
        "mlp",
        "--epochs",
        "2",
        "--set",
        "model.width=8",
        "--set",
        "data.fraction=0.1",
        "--fresh",
    ]
    command = ["sweep", *flags, "--over", "optimizer.lr=0.01,100", "--workdir"]
    (tmp_path / "results.csv").write_text("mine")
    assert (cli(*command, tmp_path)[0], (tmp_path / "results.csv").read_text()) == (2, "mine")

    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert cli(*command, "run")[0] == 0
    monkeypatch.setenv("RESNET_JAX_RESTARTS", "1")
    assert (cli(*command, "run")[0], (tmp_path / "run" / "earlier").exists()) == (0, False)

    columns = records.read_plan(tmp_path / "run").members[0].columns[:-1]
    (tmp_path / "new.csv").write_text(",".join(columns) + "\n0,0,0\n")
    _, printed, said = cli("predict", "run", "new.csv", "--json")
    assert (json.loads(printed)["members"], "optimizer.lr=0.01" in said) == ([0], True)


def test_a_sweep_is_not_continued_with_another_loss(swept, members):
    own = [Member(m.number, dataclasses.replace(m.config, loss=np.subtract)) for m in members]
    with pytest.raises(InputError, match="loss: ours -> your own"):
        table_sweep(own, Path(swept.workdir), Options(accept_changes=True))


def test_on_metrics_gets_each_epoch_of_a_table(base, tmp_path):
    calls = []
    config = dataclasses.replace(base, workdir=str(tmp_path), on_metrics=lambda *c: calls.append(c))
    history = resnet_jax.train(config).history
    assert [(step, metrics["lr"], metrics["val_loss"]) for step, metrics in calls] == [
        (row.step, row.lr, row.val_loss) for row in history
    ]


def test_the_latest_weights_are_the_average_that_was_validated(base, tmp_path):
    config = override(base, {"optimizer.ema": 0.9, "epochs": 2})
    losses = table_sweep([Member(0, config)], tmp_path / "run").curves[0]["val_loss"]
    model = export_member(tmp_path / "run", tmp_path / "last.safetensors", latest=True)
    (run,) = find_rows([config])
    rows = run.table.values[run.val]
    error = np.mean((model.predict(rows[:, :-1]) - rows[:, -1]) ** 2)
    assert error == pytest.approx(losses[-1], rel=1e-3)
