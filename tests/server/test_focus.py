"""The index, search, and the frames that questions choose, through real servers."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from merge3d_client import AsyncClient, Client
from merge3d_server.store import id_of
from tests.clients.test_clients import run
from tests.library.test_archive import STORED
from tests.support.calls import (
    A,
    assert_error,
    assert_same,
    chat,
    picture,
    post_chat,
    post_files,
    sdk,
    until,
    user,
)
from tests.support.samples import encode, part, video
from tests.support.servers import MERGE3D

WALK = [encode(picture(seed, (259, 14))) for seed in range(200, 270)]  # 18 tokens each
SCENE, ASKED = part("scene:focus walk"), "Where is the door?"


def shown(response):
    return list(map(int, response.raise_for_status().headers["X-Keyframes"].split(",")))


def best_for(scene, thing):
    """By the searches for the question and for its caption."""
    texts = f"where is the {thing}?", f"a photo of {thing}"
    scores = [{hit.index: hit.score for hit in scene.search(text, 99)} for text in texts]
    return max(scores[0], key=lambda index: scores[0][index] + scores[1][index])


def until_prepared(server):
    until(lambda: not server.metrics()["merge3d_scenes_preparing"])


@pytest.fixture(scope="module")
def walk(tiny):
    scene = Client(tiny.url, tiny.key).store("focus walk", WALK)
    yield scene
    scene.delete()


def test_by_default_a_question_brings_its_best_frames_after_the_keyframes(tiny, walk):
    keyframes = [frame.index for frame in walk.keyframes()]
    seen = shown(post_chat(tiny, SCENE, ASKED))
    assert (seen[:8], len(set(seen[8:]))) == (keyframes, 4)
    assert seen[-1] == best_for(walk, "door")
    assert shown(post_chat(tiny, SCENE, "What of the lamp?"))[:8] == keyframes
    typed = user(*(WALK[index] for index in seen), ASKED)
    for labels in False, True:
        assert_same(*(chat(tiny, [x], frame_labels=labels) for x in (user(SCENE, ASKED), typed)))
    answer = walk.ask(ASKED, max_tokens=1)
    assert answer.read() is not None and [frame.index for frame in answer.keyframes] == seen
    counts = [
        len(shown(post_chat(tiny, SCENE, ASKED, **o))) for o in ({"focus": 0}, {"keyframes": 5})
    ]
    assert counts == [32, 5]
    assert_error(post_chat(tiny, SCENE, ASKED, keyframes=64, focus=1), 400, "limit is 64")


def test_every_route_chooses_the_same_frames(tiny, walk):
    wanted = shown(post_chat(tiny, SCENE, ASKED))
    image = {"type": "input_image", "image_url": "scene:focus walk", "detail": "auto"}
    body = {"input": [user(image, {"type": "input_text", "text": ASKED})], "max_output_tokens": 1}
    assert shown(tiny.http.post("/v1/responses", json=body)) == wanted
    assert shown(post_files(tiny, "/v1/ask", WALK, question=ASKED, max_tokens=1)) == wanted
    assert shown(post_chat(tiny, *WALK, ASKED, keyframes=8, focus=4)) == wanted
    listed = "data:video/jpeg;base64," + ",".join(
        part(frame)["image_url"]["url"].partition(",")[2] for frame in WALK
    )
    assert shown(post_chat(tiny, part(listed, "video_url"), ASKED)) == wanted
    counted = tiny.http.post("/tokenize", json={"messages": [user(SCENE, ASKED)]}).json()["count"]
    assert counted == post_chat(tiny, SCENE, ASKED).json()["usage"]["prompt_tokens"]


@pytest.mark.parametrize("budget", [1, 0.4])
def test_only_the_overview_is_merged(tiny, walk, budget):
    headers = post_chat(tiny, SCENE, ASKED, retention=0.25, encoder_retention=budget).headers
    counts = [int(headers[f"X-Visual-Tokens-{moment}"]) for moment in ("Before", "After")]
    assert counts == [12 * 18, 2 * 18 + 4 * 18]


def test_each_turn_brings_its_own_and_a_long_conversation_stays_within_the_limits(tiny, walk):
    talk, seen = walk.conversation(max_tokens=1, logit_bias={"65": 100}), []
    for thing in "door", "lamp", "desk", "sofa", "plant", "sink":
        (answer := talk.ask(f"Where is the {thing}?")).read()
        seen.append([frame.index for frame in answer.keyframes])
        assert seen[-1][-1] == best_for(walk, thing)
    assert list(map(len, seen)) == [12, 16, 20, 24, 12, 16]
    assert seen[3][:20] == seen[2] and seen[5][:12] == seen[4]


def test_show_names_frames_on_every_route(tiny, walk):
    assert shown(post_chat(tiny, SCENE, "?", show=[3, -1]))[8:] == [3, 69]
    form = {"question": "?", "max_tokens": 1, "keyframes": 1}
    for spelling in "1,-1", ["1", "-1"], "[1, -1]":
        assert shown(post_files(tiny, "/v1/ask", WALK[:5], show=spelling, **form)) == [0, 1, 4]
    asked = "ask", "scene:focus walk", "-q", "?", "--show", -2, "--json", "--max-tokens", 1
    assert json.loads(run(tiny, MERGE3D, *asked)[1])["keyframes"][-1]["index"] == 68
    assert len(walk.keyframes(show=[1, 2])) == 8
    assert_error(post_chat(tiny, SCENE, "?", show=[70]), 400, "frame 70", "0 to 69")


def test_the_newest_frame_of_a_scene_that_grows_is_always_shown(tiny):
    scene = Client(tiny.url, tiny.key).scene(WALK[:66], times=range(66))
    for index in 66, 67, 68:
        scene.append(WALK[index], times=index + 0.5)
        (answer := scene.ask(ASKED, max_tokens=1)).read()
        assert (index, f"frame-{index}", index + 0.5) in answer.focus
    assert_error(post_files(tiny, "/v1/scenes", WALK[:2], times="[1]"), 400, "times", "frame 2")
    assert_error(post_files(tiny, "/v1/scenes", WALK[:2], times=["1", "nan"]), 400, "finite")
    scene.delete()


def test_a_long_video_is_searched_whole(tiny):
    clip = video([picture(seed // 13, (128, 16)) for seed in range(1000)])  # 40 seconds
    blind = post_chat(tiny, part(clip, "video_url"), ASKED, focus=0).headers
    assert (blind["X-Frames"], blind["X-Frames-Sent"]) == ("32", "32")
    sent = post_chat(tiny, part(clip, "video_url"), ASKED)
    assert (sent.headers["X-Frames"], sent.headers["X-Frames-Sent"]) == ("12", "79")
    scene = Client(tiny.url, tiny.key).scene(clip)
    (answer := scene.ask(ASKED, max_tokens=1)).read()
    assert [frame.index for frame in answer.keyframes] == shown(sent)
    assert max(hit.time for hit in scene.search("door", 99)) == pytest.approx(39.96)
    scene.delete()


def test_a_scene_of_an_earlier_release_is_indexed_at_first_use(tiny):
    folder = Path(tiny.data.name, "merge3d/scenes")
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(STORED / "scene-1.sqlite", folder / f"{id_of('earlier')}.sqlite")
    until(lambda: tiny.http.get("/v1/scenes/earlier").json()["indexed"])
    found = tiny.http.get("/v1/scenes/earlier/search?query=door&limit=3").json()
    assert found["object"] == "list" and len(found["data"]) == 3
    assert set(found["data"][0]) == {"index", "source", "time", "score"}
    assert_error(tiny.http.get("/v1/scenes/earlier/search?query=%20"), 400, "empty")
    assert_error(tiny.http.get("/v1/scenes/earlier/search?query=a&limit=0"), 400, "limit")
    assert list(folder.glob(f".index/{id_of('earlier')}.*"))
    tiny.http.delete("/v1/scenes/earlier")
    assert_error(tiny.http.get("/v1/scenes/earlier/search?query=door"), 404)


def test_the_commands_and_the_async_client_search(tiny, walk):
    best = walk.search("a door", 2)
    printed = run(tiny, MERGE3D, "scenes", "search", "focus walk", "a door", "--limit", 2)[1]
    assert [line.split()[-1] for line in printed.splitlines()] == [f"{h.index})" for h in best]
    assert run(tiny, MERGE3D, "scenes", "add", A, "--name", "indexed")[0] == 0
    assert tiny.http.get("/v1/scenes/indexed").json()["indexed"]
    tiny.http.delete("/v1/scenes/indexed")

    async def search():
        return await (await AsyncClient(tiny.url, tiny.key).open("focus walk")).search("a door", 2)

    assert asyncio.run(search()) == best


def drawing(colour, shape=None):
    image = Image.new("RGB", (256, 256), "white" if shape else colour)
    if shape:
        getattr(ImageDraw.Draw(image), shape)((48, 48, 208, 208), fill=colour)
    return encode(image)


def test_real_weights_find_what_is_asked_for_and_idle_work_leaves_only_the_new_part(smol):
    """Few of the pictures are distinct, since each takes the real tower over a second."""
    frames = [drawing("grey")] * 70
    frames[21], frames[47] = drawing("green", "ellipse"), drawing("purple", "rectangle")
    scene = Client(smol.url).store("shapes", frames)
    assert [scene.search(text)[0].index for text in ("a circle", "a square")] == [21, 47]
    until_prepared(smol)
    before, scene_part = smol.metrics(), part("scene:shapes")
    asked = {"model": smol.model, "max_tokens": 8, "temperature": 0}
    reply = sdk(smol).chat.completions.create(
        messages=[user(scene_part, "What color is the circle?")], **asked
    )
    assert "green" in reply.choices[0].message.content.lower()
    gained = {name: value - before.get(name, 0) for name, value in smol.metrics().items()}
    assert gained["merge3d_frames_encoded_total"] == gained["merge3d_frames_indexed_total"] == 0
    assert gained["vllm:prefix_cache_hits_total"] >= 8 * 64
    few = {"keyframes": 1, "focus": 2}
    both = post_chat(smol, scene_part, "Is the circle larger than the square?", **few)
    assert set(shown(both)[1:]) == {21, 47}
    turns = [user(scene_part, "Is there a square?"), {"role": "assistant", "content": "Yes."}]
    body = {"messages": [*turns, user("And what color is it?")]}
    assert shown(post_chat(smol, body=body, keyframes=1, focus=1))[1:] == [47, 47]
    scene.delete()
