"""The playground and the API page in real Chromium."""

import json
import math
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from merge3d.rotations import rotation_of
from merge3d_client import Client
from tests.support import captures
from tests.support.calls import A, B, C, picture, post_chat, user
from tests.support.samples import video

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
CHAT = "**/v1/chat/completions"
RED_PIXELS = """canvas => {
  if (!canvas.width) return 0;
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.filter((red, i) => i % 4 == 0 && red > 2 * data[i + 1] && data[i + 2] > 9).length;
}"""


@pytest.fixture(scope="module")
def browser(program):
    with sync_playwright() as playwright:
        expect.set_options(timeout=20_000)
        yield playwright.chromium.launch(executable_path=program("chromium"), args=FLAGS)


@pytest.fixture
def blank(browser, tiny):
    page, requests, errors = browser.new_context().new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.context.close()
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
    turns = page.locator("#turns > li").count()
    page.get_by_label("Question").fill(question)
    page.get_by_role("button", name="Ask").dblclick()
    expect(page.locator("#turns > li").nth(turns).locator(".facts")).to_contain_text("total")
    expect(page.locator("#turns > li")).to_have_count(turns + 1)
    return page.locator(".answer").last.text_content()


def scene_id(page):
    return page.evaluate("import('./state.js').then(({ state }) => state.scene.id)")


def press(page, name, agree=None):
    """With `agree`, the page must ask first."""
    if agree is not None:
        will_ask(page, agree)
    page.get_by_role("button", name=name, exact=True).click()


def will_ask(page, agree):
    page.once("dialog", lambda dialog: dialog.accept() if agree else dialog.dismiss())


def until(page, holds):
    for _ in range(200):
        if holds():
            return
        page.wait_for_timeout(100)
    pytest.fail("the page did not get there")


def listed(page, *names):
    expect(page.locator("#frames span")).to_have_text([f"{i}: {n}" for i, n in enumerate(names)])


@pytest.fixture
def saved(page, tiny):
    scene = Client(tiny.url, tiny.key).store("shared", [A, B])
    page.reload()
    page.get_by_label("Open a saved scene").select_option(label="shared")
    listed(page, A.name, B.name)
    yield scene
    scene.delete()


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
    colds = []
    page.on("request", lambda r: "chat" in r.url and colds.append("x-merge3d-cold" in r.headers))
    page.get_by_role("button", name="Compare").last.click()
    facts = ["50% kept", "10% kept", "Uncompressed; 3 frames, 756 → 756 visual tokens; first"]
    expect(page.locator(".facts")).to_contain_text(facts)
    assert colds == [True, True]
    answers = page.locator(".answer").all_text_contents()
    assert answers[2] == wanted(*later, retention=1)
    expect(page.locator(".unfinished").first).to_contain_text("Cut off")

    shown = scene_id(page)
    tiny.http.delete(f"/v1/scenes/{shown}").raise_for_status()  # as a restart would
    page.reload()
    expect(page.locator("#counts")).to_contain_text("756 → 75")
    assert page.locator(".answer").all_text_contents() == answers


def test_a_comparison_and_an_answer_that_are_cut_short_lose_nothing(page):
    add(page, [A], "252")
    ask(page, "First?")
    steer(page, max_tokens=20000, ignore_eos=True)
    press(page, "Compare with uncompressed")
    press(page, "Stop")
    expect(page.locator(".unfinished").last).to_have_text("Stopped before the end.")
    expect(page.get_by_role("button", name="Compare")).to_be_enabled()
    page.get_by_label("Question").fill("Second?")
    press(page, "Ask")
    expect(page.locator("#turns")).to_contain_text("Writing")
    page.reload()
    expect(page.locator("#turns strong")).to_have_text(["First?", "Second?"])
    expect(page.locator(".unfinished").last).to_have_text("Stopped before the end.")
    press(page, "Start again", agree=False)
    expect(page.locator("#turns > li")).to_have_count(2)


def test_a_wrong_key_and_a_lost_connection_keep_the_work_and_name_the_cause(page, tiny, tmp_path):
    def enter(key):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Tab")

    alert = page.get_by_role("alert")
    add(page, [A], "252")
    ask(page, "First?")
    enter(f"\u201c{tiny.key}\u201d")
    expect(alert).to_contain_text("holds the character \u201c")
    enter("wrong")
    page.set_input_files("#files", [B])
    expect(alert).to_contain_text("rejected this API key")
    page.reload()
    page.get_by_label("Question").fill("Second?")
    press(page, "Ask")
    expect(alert).to_contain_text("rejected")
    expect(page.get_by_label("Question")).to_have_value("Second?")
    expect(page.locator("#waiting")).to_contain_text("1 file")
    enter(tiny.key)
    listed(page, A.name, B.name)
    expect(page.locator("#turns > li")).to_contain_text(["Asked before the scene changed"])

    page.context.set_offline(True)
    page.set_input_files("#files", shutil.copy(C, tmp_path / "moved.png"))
    expect(alert).to_contain_text("cannot be reached")
    (tmp_path / "moved.png").unlink()
    page.context.set_offline(False)
    press(page, "Try again")
    expect(alert).to_contain_text("moved.png cannot be read")


def test_a_duplicated_tab_leaves_the_first_alone(page):
    add(page, [A, B], "504")
    with page.expect_popup() as opened:
        page.evaluate("open(location.href)")  # which copies sessionStorage, as duplicating does
    twin = opened.value
    twin.get_by_label(f"Remove {A.name}").click()
    listed(twin, B.name)
    page.reload()
    listed(page, A.name, B.name)


def test_one_frame_of_a_video_goes_once_and_comes_back(page):
    add(page, [file("clip.mp4", video([picture(seed, (128, 32)) for seed in range(4)]))], "→")
    page.locator("#frames .remove").first.dblclick()
    expect(page.locator("#scene")).to_have_text("3 frames")
    press(page, "Undo")
    expect(page.locator("#scene")).to_have_text("4 frames")
    page.get_by_label("Frames that the model sees").fill("999")
    page.keyboard.press("Tab")
    expect(page.get_by_role("alert")).to_contain_text("keyframes must be 1 to 64")
    expect(page.locator("#frames li")).to_have_count(4)


def test_a_saved_scene_changes_only_when_the_user_agrees(page, saved, tmp_path):
    will_ask(page, False)
    page.set_input_files("#files", [C])
    press(page, f"Remove {A.name}", agree=False)
    press(page, "Delete", agree=False)
    assert saved.describe()["frames"] == 2
    with page.expect_download() as download:
        press(page, "Export")
    download.value.save_as(tmp_path / "again.zip")
    press(page, f"Remove {A.name}", agree=True)
    listed(page, B.name)
    assert saved.describe()["frames"] == 1

    page.set_input_files("#import", tmp_path / "again.zip")
    expect(page.locator("#scene")).to_have_text("again: 2 frames")
    press(page, "Delete", agree=True)
    expect(page.locator("#saved option")).not_to_contain_text(["again"])
    add(page, [C], "252")
    will_ask(page, False)
    page.get_by_label("Open a saved scene").press("ArrowDown")
    expect(page.get_by_label("Open a saved scene")).to_have_value("")
    listed(page, C.name)


def test_a_tab_follows_what_others_do_to_its_scene(page, saved):
    saved.remove(0)
    listed(page, B.name)
    expect(page.locator("#skipped")).to_contain_text("changed on the server")
    assert saved.describe()["frames"] == 1
    saved.delete()
    expect(page.get_by_role("alert")).to_contain_text("has been deleted")
    expect(page.locator("#frames")).to_be_hidden()


def test_a_save_whose_reply_is_lost_can_be_repeated(page, tiny):
    def lose_reply(route):
        route.fetch()
        route.abort()

    add(page, [A], "252")
    add(page, [B], "504")
    page.get_by_label("The scene's name").fill("twice")
    page.route("**/v1/scenes", lose_reply, times=1)
    press(page, "Save on the server")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.get_by_role("button", name="Save").dblclick()
    expect(page.locator("#scene")).to_have_text("twice: 2 frames")
    expect(page.get_by_role("alert")).to_be_hidden()
    Client(tiny.url, tiny.key).delete("twice")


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
    ours = client.open(scene_id(page))
    theirs = client.scene(tmp_path / "room")
    chosen = [f"{n}: {frame.source}" for n, frame in enumerate(theirs.keyframes(keyframes=2))]
    expect(page.locator("#frames span")).to_contain_text(chosen)
    for frame in range(3):
        wanted = theirs.locate(frame, pixel=[9, 99]).point
        assert ours.locate(frame, pixel=[9, 99]).point == pytest.approx(wanted)
    (tmp_path / "room/camera-intrinsics.txt").unlink()
    press(page, "New scene", agree=True)
    expect(page.locator("#empty")).to_be_visible()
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
    until(page, lambda: page.locator("#plan").evaluate("canvas => canvas.toDataURL()") != before)


def test_the_plan_shows_the_room_in_colour_and_a_search_shows_its_frames(page, tmp_path):
    def red_pixels():
        return page.locator("#plan").evaluate(RED_PIXELS)

    captures.native(tmp_path / "room", captures.views())
    page.set_input_files("#folder", tmp_path / "room")
    expect(page.locator("#view")).to_be_visible()  # which takes half of the plan's width
    until(page, lambda: page.locator("#plan").evaluate("c => c.width == c.clientWidth"))
    until(page, lambda: red_pixels() > 1000)
    sofa = red_pixels()
    press(page, "Zoom out")
    assert 0.3 * sofa < red_pixels() < 0.7 * sofa
    page.get_by_label("Search the scene").fill("<b>sofa")
    press(page, "Find")
    expect(page.locator("#matches li")).to_have_count(3)
    expect(page.locator("#result")).to_contain_text("found")
    steer(page, merge3d={"keyframes": 1, "focus": 1})
    ask(page, "How far is the sofa from the table?")
    expect(page.locator(".reply .pictures li")).to_have_count(1)
    expect(page.locator(".measured").first).to_contain_text("Measured: ")


def test_the_plans_geometry(page):
    def call(source, value):
        return page.evaluate(
            f"async x => {{ const g = await import('./geometry.js'); return {source} }}", value
        )

    # A quarter turn about the camera's vertical axis swaps a box's width and depth.
    corners = call("g.corners(x)", [1, 0, 3, 2, 1, 4, 0, 0, math.pi / 2])
    assert {(round(x, 6), round(z, 6)) for x, _, z in corners} == {(-1, 2), (3, 2), (-1, 4), (3, 4)}
    qwens = call("g.corners(x, 'xyz')", [0, 0, 0, 2, 4, 6, 0.5, 0, 0.25])
    assert qwens[7] == pytest.approx(rotation_of(0.5, 0, 0.25, "xyz") @ [1, 2, 3])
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
    steer(page, max_tokens=200, ignore_eos=True)
    press(page, "Ask")
    expect(page.locator(".facts")).to_contain_text("total")
    expect(page.locator(".facts")).to_be_in_viewport()
    expect(page.get_by_label("Question")).to_be_focused()
    expect(page.get_by_label("Question")).to_be_empty()
    page.get_by_label("Question").fill("  ")
    press(page, "Ask")
    expect(page.locator("#turns > li")).to_have_count(1)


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
