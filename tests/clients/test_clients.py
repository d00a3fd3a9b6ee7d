"""merge3d_client, the commands and the examples, against a real server."""

import asyncio
import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from merge3d.errors import InputError
from merge3d_client import AsyncClient, Client
from tests.support import media_files
from tests.support.calls import QUESTION, A, B, post_chat, user
from tests.support.servers import MERGE3D, free_port

EXAMPLES = Path(__file__).parents[2] / "examples"
ASKED = {"retention": 0.3, "temperature": 0, "max_tokens": 32}


def run(server, *command):
    env = os.environ | {"MERGE3D_URL": server.url, "MERGE3D_API_KEY": server.key or ""}
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@pytest.fixture(scope="module")
def wanted(tiny):
    response = post_chat(tiny, A, B, QUESTION, body={"max_tokens": 32}, retention=0.3)
    return response.json()["choices"][0]["message"]["content"]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "scene one").mkdir()
    for name, content in {"frame2.PNG": A, "frame10.png": B, "notes.txt": Path(__file__)}.items():
        (folder / name).write_bytes(content.read_bytes())
    return folder


def test_every_kind_of_source_gives_the_same_answer(tiny, wanted, folder):
    images = [Image.open(path).convert("RGB") for path in (A, B)]
    client = Client(tiny.url, tiny.key)
    for source in (folder, [str(A), B.read_bytes()], images, np.stack(images)):
        answer = client.scene(source).ask(QUESTION, **ASKED)
        assert "".join(answer) == answer.text == wanted
        assert (answer.visual_tokens, answer.kept_tokens) == (504, 151)
        assert answer.usage.prompt_tokens > 151
    with pytest.raises(InputError, match="uint8"):
        client.scene([np.zeros((4, 4, 3))])


def test_a_video_reports_its_upload(tiny):
    clip, seen = media_files.videos()["h264"][0], []
    scene = Client(tiny.url, tiny.key).scene(clip, lambda *progress: seen.append(progress))
    scene.upload()
    assert (scene.frames, seen[-1]) == (32, (len(clip), len(clip)))


def test_async_with_a_lost_scene(tiny, wanted):
    async def converse():
        scene = AsyncClient(tiny.url, tiny.key).scene([A, B])
        first = [piece async for piece in await scene.ask(QUESTION, **ASKED)]
        tiny.http.delete(f"/v1/scenes/{scene.id}").raise_for_status()
        second = await (await scene.ask(QUESTION, **ASKED)).read()
        await scene.delete()
        return "".join(first), second

    assert asyncio.run(converse()) == (wanted, wanted)


def test_ask_streams_and_then_reports(tiny, wanted, folder):
    flags = ["-q", QUESTION, "--retention", 0.3, "--max-tokens", 32, "--url", tiny.url]
    stored = tiny.metrics()["merge3d_cache_bytes:scenes"]
    code, out, err = run(tiny, MERGE3D, "ask", folder, *flags)
    assert (code, out) == (0, wanted.lstrip() + "\n")
    assert "2 frames, 504 -> 151 visual tokens; first token" in err
    assert tiny.metrics()["merge3d_cache_bytes:scenes"] == stored


def test_ask_fails_in_one_line(tiny):
    cases = {
        "no server answers": [A, "--url", f"http://127.0.0.1:{free_port()}"],
        "does not exist": ["missing.png"],
        "retention must be": [A, "--retention", "30%"],
        "API key": [A, "--api-key", "wrong"],
        "frame 1 of 1": [__file__],
    }
    for reason, arguments in cases.items():
        code, out, err = run(tiny, MERGE3D, "ask", "-q", "?", "--url", tiny.url, *arguments)
        assert (code, out, err.count("\n")) == (1, "", 1)
        assert reason in err


@pytest.mark.parametrize("name", ["ask_openai.py", "ask_client.py", "ask.mjs"])
def test_sdk_examples(tiny, wanted, program, name):
    runner = program("node") if name.endswith("mjs") else sys.executable
    assert run(tiny, runner, EXAMPLES / name, A, B)[:2] == (0, wanted + "\n")


def test_curl_example(tiny, wanted, program):
    program("curl")
    events = run(tiny, "sh", EXAMPLES / "ask.sh", A, B)[1].strip().split("\n\n")[:-2]
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == wanted


def test_a_conversation_remembers(tiny):
    talk = Client(tiny.url, tiny.key).scene([A, B]).conversation(system="Be brief.", **ASKED)
    first = talk.ask(QUESTION).read().strip()
    turns = [talk.messages[0], user(A, B, QUESTION), {"role": "assistant", "content": first}]
    body = {"messages": [*turns, user("Why?")], "max_tokens": 32}
    wanted = post_chat(tiny, body=body, retention=0.3).json()["choices"][0]["message"]["content"]
    assert talk.ask("Why?").read() == wanted and len(talk.messages) == 5


def test_ask_with_no_question_is_a_conversation(tiny):
    command = [MERGE3D, "ask", A, "--max-tokens", "6", "--json", "--url", tiny.url]
    command += ["--api-key", tiny.key]
    done = subprocess.run(command, input="One?\n\nTwo?\n", capture_output=True, text=True)
    talk = Client(tiny.url, tiny.key).scene(A).conversation(max_tokens=6, temperature=0)
    wanted = [talk.ask(question).read().strip() for question in ("One?", "Two?")]
    assert [json.loads(line)["answer"] for line in done.stdout.splitlines()] == wanted
    assert run(tiny, MERGE3D, "--version")[1] == f"merge3d {version('merge3d')}\n"


def test_the_listed_ratios_can_be_asked_for(tiny):
    names = [model["id"] for model in tiny.http.get("/v1/models").json()["data"]]
    kept = [post_chat(tiny, A, body={"model": n}).headers["X-Visual-Tokens-After"] for n in names]
    assert (names[0], kept) == ("tiny", ["252", "126", "75", "25"])
