import shutil

import pytest
from playwright.sync_api import expect, sync_playwright


@pytest.fixture
def program():
    def find(name):
        return shutil.which(name) or pytest.fail(f"{name} is missing: install .ci/packages.txt")

    return find


@pytest.fixture
def page(program):
    """A tab of the system's Chromium. A script error or a breach of the page's policy fails the test."""
    expect.set_options(timeout=30_000)
    faults = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        yield page
        browser.close()
    assert faults == []
