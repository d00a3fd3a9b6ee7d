"""The playground and the API page in real Chromium."""

import json
import math
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from merge3d_client import Client
from tests.support import captures
from tests.support.calls import A, B, C, post_chat, user

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
CHAT = "**/v1/chat/completions"


@pytest.fixture(scope="module")
def browser(program):
    with sync_playwright() as playwright:
        expect.set_options(timeout=20_000)
        yield playwright.chromium.launch(executable_path=program("chromium"), args=FLAGS)


@pytest.fixture
def blank(browser, tiny):
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors
    assert all(url.startswith((tiny.url, "data:", "blob:")) for url in requests)


@pytest.fixture
def page(blank, tiny):
    blank.goto(tiny.url)
    expect(blank.get_by_role("alert")).to_contain_text("API key")
    blank.get_by_label("API key").fill(tiny.key)
    blank.keyboard.press("Tab")
    expect(blank.locator("#method option").first).to_have_attribute("value", "merge3d-plus")
    blank.get_by_text("More settings").click()
    blank.get_by_label("Longest answer").fill("8")
    return blank


def steer(page, **fields):
    """Add fields to the page's chat request. The real server still answers it."""

    def forward(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    page.route(CHAT, forward)


def add(page, files, counts):
    page.set_input_files("#files", files)
    expect(page.locator("#counts")).to_contain_text(counts)


def ask(page, question):
    turns = page.locator("#turns li").count()
    page.get_by_label("Question").fill(question)
    page.get_by_role("button", name="Ask").dblclick()
    expect(page.locator("#turns li").nth(turns).locator(".facts")).to_contain_text("total")
    expect(page.locator("#turns li")).to_have_count(turns + 1)
    return page.locator(".answer").last.text_content()


def file(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def test_a_conversation_with_its_own_settings_and_a_comparison(page, tiny):
    def wanted(*turns, retention):
        body = {"messages": [user(A, B, C, "First?"), *turns], "max_tokens": 8}
        reply = post_chat(tiny, body=body, retention=retention).json()
        return reply["choices"][0]["message"]["content"].lstrip()

    add(page, [C, A, B], "756 → 378")
    first = ask(page, "First?")
    assert first == wanted(retention=0.5)
    page.get_by_label("Visual tokens kept").fill("10")
    expect(page.locator("#counts")).to_contain_text("756 → 75")
    later = {"role": "assistant", "content": first}, user("Second?")
    assert ask(page, "Second?") == wanted(*later, retention=0.1)
    page.get_by_role("button", name="Compare").last.click()
    facts = ["50% kept", "10% kept", "Uncompressed; 3 frames, 756 → 756 visual tokens; first"]
    expect(page.locator(".facts")).to_contain_text(facts)
    answers = page.locator(".answer").all_text_contents()
    assert answers[2] == wanted(*later, retention=1)
    expect(page.locator(".unfinished").first).to_contain_text("Cut off")

    shown = page.evaluate("import('./scene.js').then(({ scene }) => scene.id)")
    tiny.http.delete(f"/v1/scenes/{shown}").raise_for_status()  # as a restart would
    page.reload()
    expect(page.locator("#counts")).to_contain_text("756 → 75")
    assert page.locator(".answer").all_text_contents() == answers


def test_a_stopped_answer_says_so(page):
    add(page, [A], "252")
    steer(page, max_tokens=20000, ignore_eos=True)
    page.get_by_role("button", name="Ask").click()
    expect(page.locator("#turns")).to_contain_text("Writing")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".unfinished")).to_have_text("Stopped before the end.")


def test_a_scene_is_edited_saved_and_opened_again(page, tiny):
    page.set_input_files("#files", [A])
    add(page, [B], "504")  # while the first is still on its way
    bad = [file("<b>.png", b"%PDF-1.4"), file("c.png", C.read_bytes()), file("notes.txt", b"?")]
    for total in ("756", "1008"):  # the same files twice
        add(page, bad, total)
        expect(page.locator("#skipped li")).to_contain_text(["<b>.png: it is not", "notes.txt"])
    page.get_by_label(f"Remove {A.name}").click()
    names = [f"0: {B.name}", "1: c.png", "2: c.png"]
    expect(page.locator("#frames span")).to_have_text(names)

    page.get_by_label("The scene's name").fill("<i>my/room")
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#scene")).to_have_text("<i>my/room: 3 frames")
    page.get_by_role("button", name="New scene").click()
    expect(page.locator("#frames")).to_be_hidden()
    page.get_by_label("Open a saved scene").select_option(label="<i>my/room")
    expect(page.locator("#frames span")).to_have_text(names)
    Client(tiny.url, tiny.key).open("<i>my/room").delete()


def test_a_captures_folder_is_read_as_the_client_reads_it(page, tiny, tmp_path):
    captures.tum(tmp_path / "room", captures.views())
    page.get_by_label("Frames that the model sees").fill("2")
    page.get_by_label("Visual tokens kept").fill("100")
    page.set_input_files("#folder", tmp_path / "room")
    expect(page.locator("#scene")).to_have_text("3 frames, of which the model sees 2")
    client = Client(tiny.url, tiny.key)
    ours = client.open(page.evaluate("import('./scene.js').then(({ scene }) => scene.id)"))
    theirs = client.scene(tmp_path / "room")
    chosen = [f"{n}: {frame.source}" for n, frame in enumerate(theirs.keyframes(keyframes=2))]
    expect(page.locator("#frames span")).to_contain_text(chosen)
    for frame in range(3):
        wanted = theirs.locate(frame, pixel=[9, 99]).point
        assert ours.locate(frame, pixel=[9, 99]).point == pytest.approx(wanted)
    (tmp_path / "room/camera-intrinsics.txt").unlink()
    page.get_by_role("button", name="New scene").click()
    page.set_input_files("#files", shutil.make_archive(tmp_path / "room", "zip", tmp_path / "room"))
    expect(page.locator("#reason")).to_contain_text("No metres: no file states the intrinsics")
    expect(page.locator("#world")).to_be_hidden()


def test_two_clicks_measure_and_boxes_join_the_plan(page, tmp_path):
    shot = captures.measure(-0.6, 480, 360)
    captures.native(tmp_path / "room", [shot])
    page.set_input_files("#folder", tmp_path / "room")
    expect(view := page.locator("#view")).to_be_visible()
    for point, told in ((2.65, 2.0, -2.94), "first point"), ((-1.2, 1.6, -3), "3.87 m apart"):
        (u, v), scale = captures.project(shot, point), view.bounding_box()["width"] / 480
        view.click(position={"x": (u + 0.5) * scale, "y": (v + 0.5) * scale})
        expect(page.locator("#distance")).to_contain_text(told[:3])
    assert float(page.locator("#distance").text_content().split()[4]) == pytest.approx(
        3.87, abs=0.05
    )
    expect(page.locator("#axes")).to_contain_text("in the world: x to the right, −z up the page")  # noqa: RUF001

    answer = '<b>x</b> ```json\n[{"label": "<i>", "bbox_3d": [1, 0, 3, 2, 1, 1, 0, 0, 0.5]}]```'
    steer(page, structured_outputs={"choice": [answer]}, max_tokens=200)
    before = page.locator("#plan").evaluate("canvas => canvas.toDataURL()")
    assert ask(page, "Where?") == answer and page.locator(".answer *").count() == 0
    assert page.locator("#plan").evaluate("canvas => canvas.toDataURL()") != before


def test_the_plans_geometry(page):
    def call(source, value):
        return page.evaluate(
            f"async x => {{ const g = await import('./geometry.js'); return {source} }}", value
        )

    # A quarter turn about the camera's vertical axis swaps a box's width and depth.
    corners = call("g.corners(x)", [1, 0, 3, 2, 1, 4, 0, 0, math.pi / 2])
    assert {(round(x, 6), round(z, 6)) for x, _, z in corners} == {(-1, 2), (3, 2), (-1, 4), (3, 4)}
    # Whichever axis is up, what is to a level camera's right is clockwise from what is ahead.
    for pose in (
        [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
        [[0, 0, 1], [-1, 0, 0], [0, -1, 0]],
        [[1, 0, 0], [0, -1, 0], [0, 0, -1]],
        [[0, -1, 0], [1, 0, 0], [0, 0, 1]],
    ):
        plan = "g.fromAbove(g.column(x, 1).map(y => -y))"
        right, down, ahead = call(f"[0, 1, 2].map(i => {plan}.flat(g.column(x, i)))", pose)
        assert down == [0, 0] and right == [ahead[1], -ahead[0]] and math.hypot(*ahead) == 1


def test_on_a_phone_and_with_a_keyboard(page):
    page.set_viewport_size({"width": 360, "height": 640})
    page.get_by_role("button", name="Ask").click()
    expect(page.get_by_role("alert")).to_contain_text("Add some frames")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    add(page, [A], "252")
    page.locator("#merge").press("ArrowRight")
    expect(page.locator("#group")).to_contain_text("This group holds")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_api_page_takes_a_key_and_files(blank, tiny):
    blank.goto(f"{tiny.url}/docs")
    blank.get_by_role("button", name="Authorize", exact=True).click()
    blank.locator(".modal-ux input").fill(tiny.key)
    blank.locator(".modal-ux button.authorize").click()
    blank.locator(".modal-ux .btn-done").click()
    for path in (
        "/v1/ask",
        "/v1/scenes",
        "/v1/chat/completions",
        "/v1/responses",
        "/tokenize",
        "/detokenize",
    ):
        block = blank.locator(".opblock-post", has=blank.locator(f'[data-path="{path}"]'))
        block.locator(".opblock-summary-control").click()
        block.get_by_role("button", name="Try it out").click()
        if path in ("/v1/ask", "/v1/scenes"):
            block.get_by_role("button", name="Add string item").first.click()
            block.locator("input[type=file]").first.set_input_files(A)
        with blank.expect_response(f"**{path}") as sent:
            block.get_by_role("button", name="Execute").click()
        assert sent.value.status == 200, (path, sent.value.text())
        block.locator(".opblock-summary-control").click()
