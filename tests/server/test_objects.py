"""Objects and measured answers, with the real detector, index and model."""

import json
import math
import os
import re
import shutil
import sys
from pathlib import Path

import openai
import pytest

from examples.room import record
from merge3d.errors import NotFoundError
from merge3d_client import Client
from tests.clients.test_clients import EXAMPLES, run
from tests.server.test_scenes import post_capture
from tests.support import captures
from tests.support.calls import A, assert_error, post_chat, user
from tests.support.samples import part
from tests.support.servers import MERGE3D

SHOTS = [captures.measure(angle, 480, 360) for angle in (-0.4, 0.3)]
FAR, GAP = "How far is the sofa from the table?", 0.87
ROOM = part("scene:measured room")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    record(path := tmp_path_factory.mktemp("room"), SHOTS)
    return path


@pytest.fixture(scope="module")
def scene(smol, folder):
    stored = Client(smol.url).store("measured room", folder)
    yield stored
    stored.delete()


def test_objects_are_found_and_measured_or_not_there(smol, scene):
    (sofa,), (table,) = scene.objects("sofas"), scene.objects("table")
    assert sofa.size == pytest.approx([2.9, 0.98, 1.05], rel=0.15) and sofa.seen == [0, 1]
    assert math.dist(table.point, (0, 0.24, -0.75)) < 0.15
    assert (
        math.dist(scene.locate(table.frame, bbox_2d=table.bbox_2d).bbox_3d[:3], table.point) < 0.15
    )
    assert scene.distance("the sofa", table) == pytest.approx(GAP, abs=0.1)
    assert scene.find("table")[:2] == (table.point, table.bbox_3d)
    assert scene.objects("elephant") == [] and scene.describe()["views"] == 2
    with pytest.raises(NotFoundError, match="no elephant was found in 2 views"):
        scene.find("elephant")
    with pytest.raises(openai.UnprocessableEntityError, match="'elephant' not found"):
        scene.distance("sofa", "elephant")
    found = json.loads(run(smol, MERGE3D, "scenes", "objects", scene.name, "table", "--json")[1])
    assert found == [table._asdict()]
    assert (
        "m from the sofa"
        in run(smol, MERGE3D, "scenes", "distance", scene.name, sofa.id, "table")[1]
    )


def test_plain_chat_measures_on_every_route(smol, scene):
    reply = post_chat(smol, ROOM, FAR, body={"max_tokens": 24, "temperature": 1}).json()
    (measured,) = reply["measurements"]
    assert measured["metres"] == pytest.approx(GAP, abs=0.1)
    number = f"{measured['metres']:.2f}"
    assert number in reply["choices"][0]["message"]["content"]
    asked = {"question": FAR, "max_tokens": 1}
    assert (
        post_capture(smol, "/v1/ask", SHOTS, **asked).json()["measurements"][0]["text"]
        == measured["text"]
    )
    content = [{"type": "input_image", "image_url": "scene:measured room", "detail": "auto"}]
    turn = {"role": "user", "content": [*content, {"type": "input_text", "text": FAR}]}
    *_, last = Client(smol.url).openai.responses.create(model="", input=[turn], stream=True)
    assert last.response.measurements == [measured] and number in last.response.output_text
    talk = scene.conversation(max_tokens=24, temperature=0)
    assert "No elephant was found" in talk.ask("How far is the sofa from the elephant?").read()
    answer = talk.ask("And from the table?")
    assert number in answer.read() and answer.measurements == [measured]


def test_other_questions_and_shaped_answers_are_left_alone(smol, scene):
    def tokens(question, **options):
        body = {"messages": [user(ROOM, question)], "merge3d": options}
        return smol.http.post("/tokenize", json=body).json()["tokens"]

    assert tokens("What is on the table?") == tokens("What is on the table?", measure=False)
    assert len(tokens(FAR)) > len(tokens(FAR, measure=False))
    shaped = {"max_tokens": 4, "structured_outputs": {"choice": ["near"]}}
    reply = post_chat(smol, ROOM, FAR, body=shaped).json()
    assert reply["choices"][0]["message"]["content"] == "near" and reply["measurements"]


def test_the_readmes_example(smol, scene, folder):
    code, out, err = run(smol, sys.executable, EXAMPLES / "measure.py", folder)
    assert code == 0, err
    said, computed = (float(re.search(r"\d\.\d+", line)[0]) for line in out.splitlines())
    assert said == computed == pytest.approx(GAP, abs=0.1)
    example = (EXAMPLES / "measure.py").read_text().splitlines()[-2:]
    assert "\n".join(example) in (EXAMPLES.parent / "README.md").read_text()


def test_without_metres_nothing_is_measured(tiny):
    scene = Client(tiny.url, tiny.key).scene(A)
    assert all(thing.point is thing.size is None for thing in scene.objects())
    assert "measurements" not in post_chat(tiny, part(f"scene:{scene.id}"), FAR).json()
    route = f"/v1/scenes/{scene.id}"
    assert_error(tiny.http.get(f"{route}/distance?from=a&to=b"), 422, "no metres")
    assert_error(tiny.http.get(f"{route}/distance?from=a"), 400, "to")
    assert_error(tiny.http.get(f"{route}/objects?query=+"), 400, "empty")


def test_the_tutorial(smol, scene, folder, tmp_path, monkeypatch):
    """On the frames of this file's scene, which the server has encoded already."""
    shutil.copytree(folder, tmp_path / "my-room")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(MERGE3D).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES.parent))
    page, said = (EXAMPLES.parent / "docs/tutorial.md").read_text(), ""
    for language, source in re.findall(r"```(sh|python)\n(.*?)```", page, re.DOTALL):
        program = ["sh", "-e"] if language == "sh" else [sys.executable]
        code, out, err = run(smol, *program, "-c", source)
        assert code == 0, err
        said += out
    Client(smol.url).delete("home")
    assert "It has metres." in said and "red" in said.lower() and (tmp_path / "home.zip").exists()
    assert float(re.search(r"([\d.]+) m from the sofa", said)[1]) == pytest.approx(GAP, abs=0.1)
    assert 1.5 < float(re.search(r"^distance ([\d.]+)", said, re.MULTILINE)[1]) < 3.5
