"""The console, in a real browser."""

import json
import re
import subprocess
import sys
from urllib.parse import quote

import pytest
from selenium.webdriver import Keys

from browser import chromium
from harness import TOLERANT, Server, error, python_model, wait_for, write
from showcase import red_picture, showcase

HOSTILE = "<img src=x onerror=alert(1)>'\"$(id)&#?"


@pytest.fixture(scope="module")
def server(folder):
    paths = showcase(folder)
    python_model(folder / "models", HOSTILE)
    python_model(folder / "models", "broken", "def initialize(self, a): raise KeyError('<b>gone')")
    with Server(*paths, *TOLERANT, "--model-control-mode=explicit", "--load-model=*") as running:
        yield running


@pytest.fixture(scope="module")
def window():
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(window):
    yield window
    assert window.errors() == []


def visit(page, server, name):
    page.open(f"{server.url}/ui#{quote(name, safe='')}")
    page.shows("#name", name)


def test_states_workers_and_reasons(page, server):
    visit(page, server, "broken")
    page.shows("#versions", "failed: KeyError: '<b>gone'")
    page.find("a[href='#iris']").click()
    page.shows("#versions", "ready onnxruntime_onnx CPU, pid ")
    pid = int(re.search(r"pid (\d+)", page.text("#versions"))[1])
    assert pid in [process.pid for process in server.descendants()]
    script = "return performance.getEntriesByType('resource').map(each => each.name)"
    assert all(url.startswith(server.url) for url in page.browser.execute_script(script))


def test_plots_and_errors_are_live(page, server):
    visit(page, server, "word_count")
    page.shows("#plots", "Rows in a batch")

    def is_plotted():
        server.generate("word_count", text=["a"])
        return re.search(r"second\n[0-9.]*[1-9].*[0-9] p99", page.text("#plots"), re.S)

    wait_for(is_plotted)
    server.web.post("/v2/models/word_count/generate", json={}, headers={"x-request-id": "<i>7"})
    page.shows("#errors", "request <i>7\nModel `word_count`")


def test_the_form_and_its_lines_give_the_same_response(page, server):
    visit(page, server, HOSTILE)
    page.fill("#try textarea", "[4, 5]")
    page.send()
    page.shows("#result", '"data":[4,5]')
    python = page.find("#python").get_attribute("textContent")
    for command in (["sh", "-c", page.text("#curl")], [sys.executable, "-c", python]):
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert json.loads(printed) == json.loads(page.text("#result"))


def test_hostile_text_stays_text(page, server):
    visit(page, server, "echo")
    page.fill("#try textarea", HOSTILE)
    page.send()
    page.shows("#result", "<img src=x onerror=alert(1)>")
    assert HOSTILE in page.text("#models")
    assert not page.browser.find_elements("css selector", "img, td b")


@pytest.mark.parametrize(
    ("model", "name", "content", "shown"),
    [
        ("iris", "rows.csv", "5.1,3.5,1.4,0.2", "[[0.98"),
        ("iris", "short.csv", "1,2", "400: Model `iris`"),
        ("echo", "note.txt", "from a file", "Y BYTES [1]: from a file"),
        ("size", "note.txt", "12345", '"size": 5'),
        ("colour", "", "", "it has no preprocessor_config.json beside it"),
    ],
)
def test_a_file_is_uploaded(page, server, tmp_path, model, name, content, shown):
    visit(page, server, model)
    path = write(tmp_path / name, content) if name else red_picture(tmp_path)
    page.find("#try input[type=file]").send_keys(str(path))
    page.send()
    page.shows("#result", shown)


def test_an_image_is_prepared_as_the_user_chooses(page, server, tmp_path):
    visit(page, server, "colour")
    page.find("#try input[type=file]").send_keys(str(red_picture(tmp_path)))
    page.find("#try select").send_keys("minus-one-to-one")
    page.send()
    page.shows("#result", '"data":[1.0,-1.0,-0.6')


def test_rows_of_uneven_length_are_rejected(page, server):
    visit(page, server, "iris")
    page.fill("#try textarea", "[[1, 2, 3, 4], [5, 6, 7], [8, 9, 10, 11, 12]]")
    page.send()
    page.shows("#result", "differ in length")


def test_a_chat_streams_and_remembers(page, server, tmp_path):
    visit(page, server, "chat")
    page.fill("#try textarea", f"early {tmp_path}/go late")
    page.send()
    page.shows(".assistant", "1: early")
    assert "late" not in page.text(".assistant")
    (tmp_path / "go").touch()
    page.shows(".assistant", "late")
    page.fill("#try textarea", "again")
    page.send()
    page.shows(".turns", "3: again")


def test_by_keyboard_alone(page, server):
    visit(page, server, "iris")
    page.press(Keys.TAB, "count", Keys.TAB, Keys.ENTER)
    page.shows("#try", "X INT32")
    page.press(*[Keys.TAB] * 3, Keys.END, Keys.LEFT, "1", Keys.TAB, Keys.TAB, Keys.ENTER)
    page.shows("#result", '"Y":10}')


def test_load_and_unload(page, server):
    visit(page, server, "colour")
    page.find("#unload").click()
    page.shows("#versions", "unloaded")
    assert not server.ready("colour")
    page.find("#load").click()
    page.shows("#versions", "ready")
    assert server.ready("colour")


def test_light_and_dark(page, server):
    visit(page, server, "iris")
    for scheme, is_dark in (("dark", True), ("light", False)):
        page.prefer(scheme)
        paper, ink = (
            int(re.search(r"\d+", page.find("body").value_of_css_property(name))[0])
            for name in ("background-color", "color")
        )
        assert (ink - paper if is_dark else paper - ink) > 180


def test_it_obeys_the_keys(page, tmp_path):
    keys = {"MODELPORT_API_KEYS": "inference:runner,admin"}
    flags = ("--model-control-mode=explicit", "--load-model=m")
    with Server(python_model(tmp_path, "m"), *flags, env=keys) as server:
        page.open(f"{server.url}/ui")
        page.shows("#status", "needs a key")
        page.fill("#key", "wrong" + Keys.ENTER)
        page.shows("#status", "not known")
        assert not page.text("#models")
        page.fill("#key", "runner" + Keys.ENTER)
        page.send()
        page.shows("#result", '"data":[1]')
        assert "runner" not in page.text("body")
        assert not page.find("#unload").is_displayed()
        page.shows("#errors", "Only those who may manage")
        page.fill("#key", "admin" + Keys.ENTER)
        page.shows("#unload", "Unload")


def test_strangers_see_no_errors_and_it_can_be_off(server, tmp_path):
    state = server.web.get("/ui/state", headers={"host": "rebound.example"}).json()
    assert (state["errors"], state["controls"]) == (None, False)
    error(server.web.get("/ui/static/..%2Froutes.py"), 404)
    with Server(python_model(tmp_path, "m"), "--allow-console=false") as plain:
        error(plain.web.get("/ui/"), 404)
