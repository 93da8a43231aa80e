"""Opens a memory report in headless Chromium, and hovers over it as a user would."""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

path, markup = Path(sys.argv[1]).resolve(), sys.argv[2]

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1200, "height": 900})
    faults, requests = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    tip = page.locator("#tip")
    assert not tip.is_visible()

    page.locator("#steps .column").nth(6).hover()
    assert tip.inner_text().startswith("step 7\nreserved"), tip.inner_text()

    page.locator("#values .value").first.hover()
    value, place, source = tip.inner_text().splitlines()
    file, line, _ = place.split(":")
    assert "f32 [4, 24, 64]" in value, value
    assert Path(file).read_text().splitlines()[int(line) - 1].strip() == source
    box = tip.bounding_box()
    assert 0 <= box["x"] and box["x"] + box["width"] <= 1200

    page.locator("h1").hover()
    assert not tip.is_visible()
    assert markup in page.locator("#holders").inner_text()
    assert page.title() == "Memory on cpu"
    assert faults == [] and requests == [path.as_uri()], (faults, requests)
    browser.close()
