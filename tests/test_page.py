import io
import shutil

import pytest
from PIL import Image

from regime_jax import study
from regime_jax.study.episodes import Episode, data_url
from regime_jax.study.handout import publish
from regime_jax.study.store import open_study, write_round
from tests.studies import random_pairs, read_rows, stored_study

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a lone copy of the page, offline. An error, or a request for anything else, fails."""
    context, problems = browser.new_context(offline=True), []
    context.set_default_timeout(10_000)
    context.on("weberror", problems.append)
    context.on("request", lambda x: x.url.endswith("sent.html") or problems.append(x.url))

    def visit(folder):
        page = context.new_page()
        page.goto(shutil.copyfile(folder / "label.html", tmp_path / "sent.html").as_uri())
        return page

    yield visit
    context.close()
    assert problems == []


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def save(page, path):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(path)
    return path


def test_keys_undo_reload_save_and_import(visit, tmp_path):
    ids = stored_study(tmp_path / "study", random_pairs(5))
    page = visit(tmp_path / "study")
    left = study.trajectories(tmp_path / "study", ids[0])["left"]["totals"][0]
    assert float(page.inner_text("#features td")) == pytest.approx(left, rel=1e-5)
    press(page, "ArrowLeft", "r", "ArrowLeft", "u", "T", "Control+s")
    page.reload()
    assert page.inner_text("#progress").startswith("3 of 5")
    page.keyboard.down("s")
    page.keyboard.down("s")
    page.click("#save")
    assert "Type your name" in page.inner_text("#notice")
    page.keyboard.type("labeller-a")
    study.import_answers(tmp_path / "study", save(page, tmp_path / "answers.csv"))
    found = {x.id: (x.answer, x.labeller) for x in study.answers(tmp_path / "study")}
    words = ["left", "right", "tie", "skip"]
    assert found == {pair: (word, "labeller-a") for pair, word in zip(ids, words, strict=False)}

    page.fill("#number", "1")
    press(page, "Enter", "ArrowRight", "ArrowRight")
    assert page.is_visible("#done")
    imported = study.import_answers(tmp_path / "study", save(page, tmp_path / "answers.csv"))
    assert (imported.new, imported.changed, imported.repeated) == (1, 1, 3)


def test_unsaved_answers_outlive_a_second_tab_and_a_new_round(visit, tmp_path):
    folder = tmp_path / "study"
    stored_study(folder, random_pairs(2))
    first, second = visit(folder), visit(folder)
    press(first, "l")
    playwright.expect(second.locator("#progress")).to_contain_text("1 of 2")
    press(second, "r")
    second.click("#restart")
    assert "Save these answers" in second.inner_text("#notice")
    publish(write_round(open_study(folder), random_pairs(2, seed=1)))
    page = visit(folder)
    press(page, "t")
    page.fill("#name", "labeller-a")
    rows = read_rows(save(page, tmp_path / "answers.csv"))
    assert [row["answer"] for row in rows] == ["left", "right", "tie"]


def test_names_stay_text(visit, tmp_path):
    markup, formula = "</script><b id=bold>é {{ 1 }}", '=1+1,"<i>é'
    pair = [Episode(markup, side.totals, side.steps) for side in random_pairs(1)[0]]
    stored_study(tmp_path / "study", [pair], names=[markup, "cost"])
    page = visit(tmp_path / "study")
    assert page.inner_text("#features th") == page.inner_text("#left-side span") == markup
    assert page.locator("#bold").count() == 0
    press(page, "l")
    page.fill("#name", formula)
    file = save(page, tmp_path / "answers.csv")
    assert read_rows(file)[0]["labeller"] == f"'{formula}"
    study.import_answers(tmp_path / "study", file)
    assert study.status(tmp_path / "study").labellers == {formula: 1}


def test_frames_and_grids_play(visit, tmp_path):
    files = [io.BytesIO(), io.BytesIO()]
    for width, file in enumerate(files, 1):
        Image.new("RGB", (width, 1)).save(file, "PNG")
    frames = [data_url("image/png", file.getvalue()) for file in files]
    pairs = random_pairs(1, media=frames) + random_pairs(1, seed=1, cells=[0, 1, 3])
    stored_study(tmp_path / "study", pairs, grid=[[0, 1], [1, 0]])
    page = visit(tmp_path / "study")
    playwright.expect(page.locator("#right-side img")).to_have_js_property("naturalWidth", 2)
    press(page, "l")
    page.fill("#time", "2")
    assert page.locator("#left-side circle").last.get_attribute("transform") == "translate(75,72)"
