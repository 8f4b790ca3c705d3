"""The reports, in Chromium."""

import base64
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ANY_STRATEGY, ROOT, as_pairs, random_images, summary, train
from playwright.sync_api import sync_playwright

from fade_flower import predict
from fade_flower.app.comparison import scoring
from fade_flower.app.report import run as run_report
from fade_flower.app.report.data_sections import data_sections
from fade_flower.app.report.page import write_page
from fade_flower.app.runs.folder import RunFolder

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = "<img src=x onerror=alert(1)>"
CLASSES = [MARKUP, r"$\frac$ & 50%", "猫"]


@pytest.fixture
def own_images():
    np.savez("a.npz", x=random_images(120), y=np.array(CLASSES * 40))
    return ANY_STRATEGY | {"dataset": "folder", "data-dir": "a.npz", "num-clients": 4}


@pytest.fixture
def opened():
    """Opens a page that may neither fetch anything, nor show an error or a broken image."""
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, chromium_sandbox=os.getuid() != 0
        )

        def open_page(path):
            page, events = (
                browser.new_page(offline=True, viewport={"width": 400, "height": 800}),
                [],
            )
            page.on("request", lambda request: events.append(request.url))
            page.on("console", lambda message: events.append(message.text))
            page.goto(address := Path(path).resolve().as_uri())
            assert events == [address]
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert page.evaluate("document.documentElement.scrollWidth") == 400
            assert page.locator("script, img[src=x]").count() == 0
            return page

        yield open_page


@pytest.mark.slow
def test_a_run_writes_its_report(opened, own_images):
    run = train(MARKUP, own_images | {"report": True})
    page = opened(run / "report.html")
    assert page.locator("h1").inner_text() == MARKUP
    assert (
        f"{summary(run)['robust_accuracy']:.1%}"
        in page.locator("tr", has_text="robust").inner_text()
    )
    assert page.locator("img.chart").count() == 5
    titles = page.locator("h2").all_inner_texts()
    assert [title.split()[0] for title in titles[:3]] == ["Test", "Accuracy", "Images"]
    assert page.get_by_text("energy").all_inner_texts()[0].startswith("The energy that the")
    assert not any("energy" in title.lower() for title in titles)
    assert set(page.locator("figcaption").all_inner_texts()) == set(CLASSES)
    clean, attacked = (page.get_by_alt_text(kind).first for kind in ("Clean", "Attacked"))
    assert clean.get_attribute("src") != attacked.get_attribute("src")


@pytest.mark.slow
def test_photographs_are_shown_smooth_and_large_with_the_models_answers(
    opened, own_images, script, monkeypatch
):
    script(lambda call, name, tensor: tensor)
    monkeypatch.setattr("fade_flower.app.report.data_sections.PAIRS", 2)
    run = train("a", own_images | {"image-size": 100, "num-server-rounds": 1, "budgets": "full"})
    write_page(Path("a.html"), "", "", data_sections(RunFolder(run), "this run")[0])
    page = opened("a.html")
    images = page.locator("figure img").all()
    assert images[0].evaluate("image => getComputedStyle(image).imageRendering") == "auto"
    assert images[0].bounding_box()["width"] > 150
    for number, image in enumerate(images):
        png = base64.b64decode(image.get_attribute("src").partition(",")[2])
        Path(f"{number}.png").write_bytes(png)
    answers = [each.label for each in predict(run, [f"{n}.png" for n in range(len(images))])]
    assert [text[2:] for text in page.locator("figure span").all_inner_texts()] == answers


@pytest.mark.slow
def test_a_comparison_writes_its_report_and_may_move(fade, opened, own_images):
    Path(f"{MARKUP}.toml").write_text('strategy = "fedbn"')
    assert fade("compare", "fade", f"{MARKUP}.toml", *as_pairs(own_images), "--out", "c")[0] == 0
    moved = Path("c").rename("moved")
    (moved / "report.html").unlink()
    assert fade("report", moved)[0] == 0
    page = opened(moved / "report.html")
    assert page.locator("td:first-child").all_inner_texts() == ["fade", MARKUP]
    assert page.locator("img.chart").count() == 4
    assert page.get_by_text("Not comparable: each client is tested").count() == 1


@pytest.mark.slow
def test_a_runs_report_gives_a_comparisons_autoattack_until_the_run_goes_on(
    fade, own_images, monkeypatch
):
    def shown():
        assert fade("report", run)[0] == 0
        return (run / "report.html").read_text().partition("under AutoAttack</h2>")[2]

    run = train("a", own_images)
    found = summary(run) | {"attack": "autoattack", "robust_accuracy": 0.123}
    monkeypatch.setattr(scoring.Assessment, "report", lambda assessment, request: found)
    scoring.evaluation_of(RunFolder(run), "autoattack")
    assert "12.3%" in shown()
    train("a", own_images | {"num-server-rounds": found["rounds"] + 1, "resume": True})
    assert not shown()


@pytest.mark.slow
def test_a_run_and_a_later_test_agree_on_each_class(fade, own_images):
    run = train("a", own_images | {"test-samples": 0})
    later = json.loads(fade("evaluate", run, "--json", "--no-checks")[1])
    assert summary(run)["by_class"] == later["by_class"]
    assert {row["class"] for row in later["by_class"]} == set(CLASSES)


@pytest.mark.slow
def test_a_report_outlives_the_images(fade, own_images):
    run = train("a", own_images)
    Path("a.npz").unlink()
    assert fade("report", run)[0] == 0
    assert "The split and the images cannot be shown" in (run / "report.html").read_text()


@pytest.mark.slow
def test_a_device_imports_nothing_of_the_report():
    code = "import sys, client_app; print(*sys.modules)"
    names = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "torch" in names
    assert not {"matplotlib", "jinja2", "pyautoattack", "tensorboard"} & set(names)


def test_layers_that_all_train_alike_get_a_sentence_in_place_of_a_chart():
    alike = run_report._layers(["a", "b"], [{"layer_clients": [3, 3]}] * 2, "")
    assert alike.text == "Every layer was trained in every round, by 3 of the clients."
    assert not alike.chart
    assert run_report._layers(["a", "b"], [{"layer_clients": [3, 0]}], "").chart
