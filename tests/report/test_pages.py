import csv
import dataclasses
import json
import os
import shutil
from xml.etree import ElementTree

import pytest
from selenium import webdriver

import resnet_jax
from resnet_jax.config import override
from resnet_jax.profiling.timeline import TimelineBuilder
from resnet_jax.profiling.timeline_figure import MOST_SPANS, timeline_figure
from resnet_jax.weights.file import write_weights
from tests.datasets import encode, pixels, write
from tests.profiling.traces import steps, write_trace

HOSTILE = "=1+$x^$<b>_<img src=x onerror=document.title=1><!--<script>"
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


@pytest.fixture(scope="module")
def browse():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs a browser: apt-get install chromium chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.implicitly_wait(60)

        def browse(path):
            browser.get(path.as_uri())
            browser.find_element("css selector", "body.drawn")
            assert browser.get_log("browser") == []  # where a blocked request would show too
            assert texts(browser, "img:not(figure > [src^='data:image/jpeg']), b") == []
            return browser

        yield browse


def texts(page, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(node => node.textContent)"
    return page.execute_script(script, selector)


def test_the_analysis_draws_zooms_sorts_and_keeps_names_as_text(cli, h200_traces, tmp_path, browse):
    assert cli("analyze", h200_traces / "unharmed", "--html", "ours.html")[0] == 0
    page = browse(tmp_path / "ours.html")
    assert len(texts(page, "#figure-roofline .point")) > 50
    page.find_element("css selector", "#table-kernels th:nth-child(3)").click()
    counts = [int(text) for text in texts(page, "#table-kernels td:nth-child(3)")]
    assert counts == sorted(counts, reverse=True) != counts[::-1]
    ticks, area = texts(page, "#figure-timeline .xtick"), "#figure-timeline .nsewdrag"
    page.execute_script("document.querySelector(arguments[0]).scrollIntoView()", area)
    drag = webdriver.ActionChains(page)
    drag.drag_and_drop_by_offset(page.find_element("css selector", area), 60, 0).pause(1).perform()
    assert texts(page, "#figure-timeline .xtick") != ticks

    trace = write_trace(tmp_path / "a.json", steps(2, kernel=HOSTILE + "</script>"))
    assert cli("analyze", trace, "--html", "theirs.html")[0] == 0
    page = browse(tmp_path / "theirs.html")
    assert texts(page, "#table-kernels td")[0] == HOSTILE + "</script>"


def test_runs_side_by_side(cli, finished, copy, tmp_path, browse):
    resnet_jax.train(override(copy, {"epochs": 4, "trace.steps": 2, "trace.first_step": 16}))
    workdir = (tmp_path / "run").rename(tmp_path / HOSTILE)
    window = json.loads(cli("analyze", workdir, "--json")[1])
    assert (window["steps"], window["run"]["usage"]["cpu_cores"] > 0) == (2, True)

    runs = (finished[1].workdir, workdir)
    assert cli("report", *runs, "--html", "runs.html", "--export", "paper")[0] == 0
    page = browse(tmp_path / "runs.html")
    assert texts(page, "#figure-throughput .legendtext") == ["run", HOSTILE, f"{HOSTILE}, restarts"]
    assert texts(page, "#table-settings td")[:3] == ["epochs", "3", "4"]
    assert "Started again once, from step 15." in texts(page, ".point p")
    assert texts(page, "#figure-cpu .legendtext")[:2] == ["run, used", "run, given"]
    assert HOSTILE in ElementTree.parse(tmp_path / "paper/rate.svg").getroot().itertext()
    with (tmp_path / "paper/epochs.csv").open() as file:
        assert [row["run"] for row in csv.DictReader(file)] == ["run"] * 3 + [f"'{HOSTILE}"] * 4


def test_an_evaluation_shows_its_mistakes_and_keeps_names_as_text(cli, narrow, tmp_path, browse):
    names = (HOSTILE, "b", "c")
    write_weights(dataclasses.replace(narrow, classes=names, class_names=names), tmp_path / "w")
    for name in names:  # one image, so two of them are wrong
        write(tmp_path / "data" / name / f'"{HOSTILE}.png', encode(pixels(0)))
    assert cli("evaluate", "w", "--data", "data", "--html", "a.html", "--export", "paper")[0] == 0
    page = browse(tmp_path / "a.html")
    assert texts(page, "#matrix-confusion [scope=col]") == list(names)
    assert sum(map(int, texts(page, "#matrix-confusion td[style]"))) == 3
    assert texts(page, "#figure-roc .legendtext")[0] == f"{HOSTILE[:19]}…, AUC 0.500"
    assert [text.partition("/")[2] for text in texts(page, "figcaption :first-child")] == [
        f'"{HOSTILE}.png'
    ] * 2
    assert page.execute_script("return [...document.images].map(i => i.naturalWidth)") == [16, 16]
    assert f"\n'{HOSTILE}," in (tmp_path / "paper/confusion.csv").read_text()


def test_a_damaged_checkpoint_or_log_is_named(cli, copy, tmp_path):
    def damaged():
        return json.loads(cli("report", "run", "--json")[1])["runs"][0]["damaged"]

    assert damaged() == []
    record = next(tmp_path.glob("run/checkpoints/*/run/metadata"))
    record.write_bytes(record.read_bytes() + b" ")
    cause = "run/metadata does not match its checksum"
    assert damaged() == [f"{record.parents[1]} is damaged: {cause}."]
    log = tmp_path / "run" / "training_log.csv"
    log.write_text("epoch,lr\n1,\n")
    assert "line 2, has no number under lr" in cli("report", "run")[2]


def test_a_long_timeline_is_drawn_with_few_spans_that_cover_it():
    builder = TimelineBuilder("test")
    for number in range(100_000):
        builder.add(builder.kernels, 1000 * number + number % 97, 500, f"gemm{number % 9}", 0, 7)
    (series,) = timeline_figure(builder.build()).series
    assert 1000 < len(series.x) <= MOST_SPANS
    assert (series.x[0], series.x_end[-1]) == pytest.approx((0, 100), abs=0.01)
