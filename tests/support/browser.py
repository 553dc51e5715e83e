"""Drive the console in headless Chromium."""

import contextlib
import os
import shutil

import pytest
from selenium import webdriver
from selenium.common import NoSuchElementException, StaleElementReferenceException

from harness import wait_for

FLAGS = """
    --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --no-proxy-server --window-size=1180,900
"""


@contextlib.contextmanager
def chromium():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    no_names = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    for flag in [*FLAGS.split(), no_names, *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield Page(browser)


class Page:
    def __init__(self, browser):
        self.browser = browser

    def open(self, url):
        self.browser.get("about:blank")
        self.browser.get(url)

    def find(self, selector):
        return wait_for(lambda: self.browser.find_elements("css selector", selector))[0]

    def text(self, selector):
        with contextlib.suppress(NoSuchElementException, StaleElementReferenceException):
            return self.browser.find_element("css selector", selector).text
        return ""

    def shows(self, selector, text):
        try:
            wait_for(lambda: text in self.text(selector), 20)
        except AssertionError:
            pytest.fail(f"{selector} lacks {text!r}: {self.text('body')}\n{self.errors()}")

    def fill(self, selector, text):
        self.find(selector).clear()
        self.find(selector).send_keys(text)

    def send(self):
        self.find("#try button.main").click()

    def press(self, *keys):
        webdriver.ActionChains(self.browser).send_keys(*keys).perform()

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def errors(self):
        """Of scripts, and of the page's security policy."""
        return [e["message"] for e in self.browser.get_log("browser") if e["source"] != "network"]
