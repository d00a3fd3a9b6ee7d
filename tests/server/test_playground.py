"""The playground in real Chromium."""

import json
import math

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.calls import A, B, C, post_chat

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture
def page(tiny, program):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=FLAGS)
        page, requests, errors = browser.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        expect.set_options(timeout=60_000)
        page.goto(tiny.url)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill(tiny.key)
        page.keyboard.press("Tab")
        expect(page.locator("#model")).to_have_text("tiny")
        yield page
        assert not errors
        assert all(url.startswith((tiny.url, "data:")) for url in requests)


def steer(page, **fields):
    """Add fields to the page's chat request. The real server still answers it."""

    def forward(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    page.route("**/v1/chat/completions", forward)


def test_frames_merge_and_answer(page, tiny):
    page.set_input_files("#files", [C, A, B])
    expect(page.locator("#counts")).to_contain_text("756 → 226")
    page.locator("#retention").fill("10")
    expect(page.locator("#counts")).to_contain_text("756 → 75")
    page.locator("#merge").hover(position={"x": 40, "y": 40})
    expect(page.locator("#group")).to_contain_text("This group holds")

    steer(page, max_tokens=8)
    page.get_by_role("button", name="Ask").click()
    expect(page.locator("#timing")).to_contain_text("8 answer tokens")
    response = post_chat(
        tiny, A, B, C, "Describe this scene.", body={"max_tokens": 8}, retention=0.1
    )
    wanted = response.json()["choices"][0]["message"]["content"]
    assert page.locator("#answer").text_content() == wanted.lstrip()


def test_answers_stay_text_and_boxes_become_a_plan(page):
    answer = '<b>x</b> ```json\n[{"label": "<i>", "bbox_3d": [1, 0, 3, 2, 1, 1, 0, 0, 0.5]}]```'
    steer(page, structured_outputs={"choice": [answer]})
    page.set_input_files("#files", [A])
    page.get_by_role("button", name="Ask").click()
    expect(page.locator("#plan")).to_be_visible()
    assert page.locator("#answer").text_content() == answer
    assert page.locator("#answer *").count() == 0

    # A quarter turn about the vertical axis swaps a box's width and depth.
    box = [1, 0, 3, 2, 1, 4, 0, 0, math.pi / 2]
    corners = page.evaluate("async box => (await import('./drawing.js')).corners(box)", box)
    assert {(round(x, 6), round(z, 6)) for x, z in corners} == {(-1, 2), (3, 2), (-1, 4), (3, 4)}


def test_a_bad_file_is_explained(page):
    page.set_input_files(
        "#files", {"name": "a.png", "mimeType": "image/png", "buffer": b"%PDF-1.4"}
    )
    expect(page.get_by_role("alert")).to_contain_text("frame 1 of 1 cannot be read")
