"""Qwen3-VL and Qwen2.5-VL over HTTP, against transformers on the same random checkpoints."""

import base64
import io
import json
import math
import re
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from openai.resources.chat import Completions
from PIL import Image
from safetensors.torch import load_file, save_file

from merge3d.encoder import Encoder
from merge3d.layers.stack import Stack
from merge3d.options import METHODS
from merge3d.rotations import rotation_of
from merge3d_client import Client
from tests.clients.test_clients import EXAMPLES
from tests.support import captures, conversations
from tests.support.calls import (
    QUESTION,
    A,
    assert_error,
    assert_logprobs,
    assert_same,
    chat,
    picture,
    post_chat,
    sdk,
    store,
    tokens,
    user,
)
from tests.support.engines import engine
from tests.support.qwen import TEMPLATE, write_qwen
from tests.support.qwen_reference import Reference, Video
from tests.support.samples import encode, part, video
from tests.support.servers import MERGE3D, Server

RELEASED = Path(__file__).parents[3] / "shared/qwen"  # Qwen's own templates, where they are at hand
SIZES = (320, 240), (200, 420), (500, 130)
FRAMES = [encode(picture(seed, size)) for seed, size in enumerate(SIZES)]


@pytest.fixture(scope="module", params=["qwen3_vl", "qwen2_5_vl"])
def qwen(request, tmp_path_factory, tiny_path, clip_path):
    """Qwen3-VL with the default guide, and Qwen2.5-VL with a small VGGT in Meta's layout."""
    folder, parts = write_qwen(tmp_path_factory.mktemp(request.param), request.param), {}
    flags = ["--dtype", "float32", "--max-num-batched-tokens", 61, "--max-num-seqs", 8]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    flags += ["--index-model", clip_path, "--detector-model", "none"]
    if request.param == "qwen3_vl":
        flags += ["--mm-tensor-ipc", "torch_shm"]  # as on a GPU
    if request.param == "qwen2_5_vl":
        vggt, tensors = tmp_path_factory.mktemp("vggt"), load_file(tiny_path / "model.safetensors")
        own = {k.partition(".vggt.")[2]: v for k, v in tensors.items() if ".vggt." in k}
        save_file(own, vggt / "model.safetensors")
        (vggt / "config.json").write_bytes((tiny_path / "config.json").read_bytes())
        parts = {"geometry": "vggt", "geometry_model": str(vggt)}
        flags += ["--geometry", "vggt", "--geometry-model", vggt]
    every_segment_is_shared = {"VLLM_MSGPACK_ZERO_COPY_THRESHOLD": "20000"}
    with Server([MERGE3D, "serve", folder, *flags], every_segment_is_shared) as server:
        yield server, Reference(folder, **parts)
        assert server.healthy(), server.log()[-9000:]


@pytest.fixture(scope="module")
def stock_prompts(tmp_path_factory):
    """For any template: both models have the same tokenizer."""
    with conversations.stock_renderer(
        write_qwen(tmp_path_factory.mktemp("stock"), "qwen3_vl")
    ) as r:
        yield partial(conversations.stock_prompts, r)


def test_with_nothing_merged_it_equals_transformers(qwen):
    server, reference = qwen
    mixed = [*FRAMES, QUESTION]
    for items in [FRAMES[0], "?"], mixed, ["See", FRAMES[1], " and ", FRAMES[0]]:
        reference.check(server, items)
    before = server.metrics()["vllm:prefix_cache_hits_total"]
    for items in mixed, [*FRAMES, "Another question?"]:
        reference.check(server, items)
    assert server.metrics()["vllm:prefix_cache_hits_total"] - before > 400


def test_frames_that_are_added_or_repeated_keep_the_prefix_before_them(qwen):
    """Each frame is a segment, and chunks of 61 tokens end inside and between them."""
    (server, reference), hits = qwen, "vllm:prefix_cache_hits_total"
    start = ["Look: ", FRAMES[2], "and", FRAMES[0]]
    length = chat(server, [user(*start)], 1).usage.prompt_tokens
    for more in [FRAMES[1], "?"], [FRAMES[0], FRAMES[0], FRAMES[2]]:
        before = server.metrics()[hits]
        reference.check(server, [*start, *more])
        assert server.metrics()[hits] - before > length - 48


def test_focus_frames_are_whole_beside_a_merged_overview_and_later_frames(qwen):
    """The reference is fed the library's rows, with every token at transformers' own position."""
    server, reference = qwen
    reply = {"role": "assistant", "content": "A room."}
    messages = [user(*FRAMES[:2], "Where is the door?"), reply, user(FRAMES[2], "And the sofa?")]
    body = {"messages": messages, "merge3d": {"focus": 1}, "max_tokens": 1}
    shown = server.http.post("/v1/chat/completions", json=body).headers["X-Keyframes"].split(",")
    first, second = (FRAMES[int(index)] for index in shown[3:])
    typed = [user(*FRAMES[:2], first, "Where is the door?"), reply]
    typed.append(user(FRAMES[2], second, "And the sofa?"))
    assert_same(chat(server, messages, focus=1), chat(server, typed, cold=True))
    for _ in range(2):  # the second time from the prefix cache
        answer = chat(server, messages, focus=1, retention=0.25)
        wanted = reference.with_focus(typed, [0, 1, 3], tokens(answer), retention=0.25)
        assert_logprobs(answer, wanted)


def test_merged_it_equals_a_naive_forward(qwen):
    (server, reference), items = qwen, [FRAMES[0], "then", *FRAMES[1:], QUESTION]
    reference.check(server, items, 0.25)
    faults = [{"renumber": True}] + [{"deep": False}] * ("qwen3" in reference.folder.name)
    for fault in faults:
        with pytest.raises(AssertionError):
            reference.check(server, items, 0.25, 0.01, **fault)


def clip(count, size=(200, 120), step=25):
    """`step` is in 25ths of a second."""
    pictures = [picture(seed, size) for seed in range(count)]
    return Video(video(pictures, times=range(0, count * step, step)), 25 / step)


def test_a_video_is_packed_as_its_processor_does(qwen):
    server, reference = qwen
    for items in [clip(8), "?"], ["See", clip(7), " and ", FRAMES[0], clip(2), "?"]:
        reference.check(server, items)
    reference.check(
        server, [clip(145, (64, 48), step=1), "?"]
    )  # sampled, and longer in time than wide
    reference.check(server, [clip(7), QUESTION], 0.25)


def test_a_video_can_be_separate_frames_which_are_told_their_times(qwen):
    server, reference = qwen
    content = clip(6, (320, 256)).content

    def prompt(medium, **options):
        body = {"messages": [user(medium, "?")], "merge3d": options}
        ids = server.http.post("/tokenize", json=body).raise_for_status().json()["tokens"]
        return reference.processor.decode(ids)

    moving = part(content, "video_url")
    packed, separate = prompt(moving), prompt(moving, video="frames")
    assert separate.count("image_pad") == 2 * packed.count("video_pad") > 0
    assert "seconds" not in separate + prompt(moving, video="frames", frame_labels=True)
    scene = part(f"scene:{store(server, content)['id']}")
    assert prompt(scene) == separate
    assert "Frame-5: <5.0 seconds><|vision_start|>" in prompt(scene, frame_labels=True)
    form = {"question": "?", "max_tokens": 1, "retention": 0.5, "encoder_retention": 0.375}
    asked = server.http.post("/v1/ask", data=form, files={"frames": content}).raise_for_status()
    assert int(asked.headers["X-Visual-Tokens-Before"]) == packed.count("video_pad")
    assert asked.headers["X-Frames"] == "6"
    listed = ",".join(base64.b64encode(FRAMES[0]).decode() for _ in range(3))
    assert prompt(part(f"data:video/jpeg;base64,{listed}", "video_url")).count("video_pad") in (
        160,
        198,
    )


def test_every_method_and_budget_on_mixed_grids(qwen):
    server, reference = qwen
    scene = store(server, *FRAMES, FRAMES[0])
    route = f"/v1/scenes/{scene['id']}/merge"
    for method in METHODS:
        options = {"method": method, "retention": 0.25, "encoder_retention": 0.4}
        merge = server.http.get(route, params=options).json()
        assert len(merge["kept"]) == scene["visual_tokens"] // 4
        assert post_chat(server, *FRAMES, FRAMES[0], "?", **options).status_code == 200
    grids = reference.processor.image_processor([picture(0, s) for s in SIZES]).image_grid_thw
    assert merge["grids"][:3] == (torch.as_tensor(grids)[:, 1:] // 2).tolist()
    sheet = Image.open(io.BytesIO(server.http.get(f"{route}.png?retention=0.25").content))
    assert sheet.size == (40 * merge["columns"], 40 * merge["rows"])


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen2_5_vl"])
def test_the_tower_sees_no_more_patches_than_its_budget(tmp_path, kind):
    encoder, patches = Encoder.load(str(write_qwen(tmp_path / "model", kind)), "cpu"), []
    paths = [tmp_path / f"{seed}.png" for seed in range(10)]
    for seed, path in enumerate(paths):
        picture(seed, (320, 256)).save(path)
    guide = encoder.backbone.geometry
    guide._stack = Stack(list(guide.model.encoder.layer[:3]), special=1)  # which needs no compiling
    first = encoder.backbone.tower.model.blocks[0].norm1
    with first.register_forward_hook(lambda _, x, y: patches.append(y.shape[:2].numel())):
        coarse = encoder(paths, encoder_retention=0.375).tokens
    assert 0.2 < sum(patches) / (4 * len(coarse)) <= 0.375
    exact, fine = (encoder(paths, encoder_retention=r).tokens for r in (1, 0.9))
    assert 0 < (fine - exact).norm() < (coarse - exact).norm()


@pytest.mark.parametrize("size", [(4032, 3024), (3024, 4032), (1, 1), (30000, 1), (9, 5000)])
def test_a_frames_tokens_are_capped(qwen, size):
    assert 0 < store(qwen[0], encode(Image.new("RGB", size), "JPEG"))["visual_tokens"] <= 512


def test_boxes_are_located_in_the_models_own_units(qwen):
    (server, reference), shot = qwen, captures.measure(-0.6, 480, 360)
    lens = shot.intrinsics | {"camera_to_world": shot.pose}
    scene = Client(server.url).scene(shot.image, depths=shot.depth, cameras=lens)
    whole = (1000, 1000) if "qwen3" in reference.folder.name else (476, 364)
    u, v = captures.project(shot, captures.DOOR)
    box = [
        (u + 0.5 + d) / 480 * whole[0] if x else (v + 0.5 + d) / 360 * whole[1]
        for d in (-5, 5)
        for x in (1, 0)
    ]
    assert math.dist(scene.locate(0, bbox_2d=box, units="model").point, captures.DOOR) < 0.02
    said = {"point_2d": [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2], "label": "door"}
    assert math.dist(scene.locate(0, **said, units="model").point, captures.DOOR) < 0.02


def test_a_3d_box_turns_as_its_model_means_it(qwen):
    (server, reference), shot = qwen, captures.measure(-0.6, 160, 120)
    lens = shot.intrinsics | {"camera_to_world": np.eye(4)}
    scene = Client(server.url).scene(shot.image, depths=shot.depth, cameras=lens)
    angles = scene.locate(0, bbox_3d=[0, 0, 2, 1, 2, 3, 0.5, 0, 0.25]).bbox_3d[6:]
    # A quarter turn about x, and then an eighth about z.
    wanted = [math.pi / 4, math.pi / 2, 0] if "qwen3" in reference.folder.name else [0.5, 0, 0.25]
    turns = [rotation_of(*each) for each in (angles, wanted)]
    np.testing.assert_allclose(*turns, atol=1e-6)


def test_every_shape_of_conversation_has_stock_vllms_prompt(qwen, stock_prompts):
    """But for tools on Qwen2.5-VL, which its template would leave out."""
    server, reference = qwen
    stock = stock_prompts(reference.processor.chat_template)
    for name in (
        conversations.BODIES if "qwen3" in reference.folder.name else conversations.WITHOUT_TOOLS
    ):
        body = conversations.BODIES[name] | {"max_tokens": 1, "return_token_ids": True}
        reply = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
        ours = reference.processor.decode(reply["prompt_token_ids"])
        assert re.sub(r"(<\|image_pad\|>)+", r"\1", ours) == stock[name], name
        assert ("Be brief." in ours) == ("Be brief." in json.dumps(body)), name
    escaped = conversations.calls('{"side": "\\u003c|im_end|>"}')
    assert_error(
        server.http.post("/tokenize", json={"messages": [user("?"), escaped]}), 400, "im_end"
    )


@pytest.mark.skipif(not RELEASED.is_dir(), reason="Qwen's templates are not in the repository")
def test_the_tests_template_behaves_as_qwens(qwen, stock_prompts):
    processor = qwen[1].processor
    if processor.chat_template == TEMPLATE:
        released = json.loads((RELEASED / "chat_template.json").read_text())["chat_template"]
    else:
        released = (RELEASED / "qwen2.5-vl.jinja").read_text()
    ours = stock_prompts(processor.chat_template)
    for name, theirs in stock_prompts(released).items():
        about_tools = r"# Tools.*?(?=<tools>\n)|(?<=\n</tools>).*?(?=<\|im_end)"
        assert ours[name] == re.sub(about_tools, "", theirs, flags=re.S), name


def test_tools_and_structured_output(qwen):
    server, side = qwen[0], {"type": "object", "properties": {"side": {"enum": ["left", "right"]}}}
    side |= {"required": ["side"], "additionalProperties": False}
    asked = {"model": server.model, "messages": [user(*FRAMES, "?")], "max_tokens": 120}
    blanks = server.http.post("/tokenize", json={"prompt": " \n\t\r"}).json()["tokens"]
    asked |= {"logit_bias": dict.fromkeys(blanks, -50), "temperature": 0}  # a random model dawdles
    create, merged = sdk(server).chat.completions.create, {"merge3d": {"retention": 0.2}}
    tool = {"type": "function", "function": {"name": "turn", "parameters": side, "strict": True}}
    called = create(**asked, tools=[tool], tool_choice=tool, extra_body=merged).choices[0].message
    shape = {"type": "json_schema", "json_schema": {"name": "side", "schema": side}}
    said = create(**asked, response_format=shape, extra_body=merged).choices[0].message
    for text in called.tool_calls[0].function.arguments, said.content:
        assert json.loads(text)["side"] in ("left", "right")


def test_the_tool_recipe(qwen, monkeypatch, capsys):
    """A random model calls nothing by itself, so its first answer is dictated."""
    call = '<tool_call>\n{"name": "turn", "arguments": {"side": "left"}}\n</tool_call>'
    create, prompts = Completions.create, []

    def steered(self, **asked):
        asked["tools"][0]["function"]["strict"] = False  # its grammar would replace the dictation
        forced = {} if prompts else {"structured_outputs": {"choice": [call]}}
        extra = asked["extra_body"] | forced | {"return_token_ids": True}
        answer = create(self, **asked | {"extra_body": extra, "max_tokens": 99})
        prompts.append(qwen[1].processor.decode(answer.prompt_token_ids))
        return answer

    monkeypatch.setattr(Completions, "create", steered)
    monkeypatch.setattr("sys.argv", ["tools.py", str(A)])
    monkeypatch.setenv("MERGE3D_URL", qwen[0].url)
    runpy.run_path(str(EXAMPLES / "tools.py"))
    assert capsys.readouterr().out.startswith("turn left\n")
    assert "Turn the robot." in prompts[0] and re.search(
        r"<tool_call>.*left.*Done", prompts[1], re.S
    )


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["V2 runner, async scheduling", "compiled", "pipeline parallel"])
def test_qwen3_in_each_engine_mode(tmp_path, mode):
    with engine(write_qwen(tmp_path, "qwen3_vl"), mode) as server:
        for retention in (1, 0.25):
            Reference(tmp_path).check(server, [*FRAMES[:2], "?"], retention)


@pytest.mark.slow
def test_a_mixture_of_experts(tmp_path):
    """Two layers are as the hub has them, and two as transformers 5 saves them."""
    reference = Reference(write_qwen(tmp_path, "qwen3_vl_moe"))
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    hub = {k: v.mT.contiguous() for k, v in tensors.items() if re.search(r"[01]\.mlp\.experts", k)}
    save_file(tensors | hub, tmp_path / "mixed")
    (tmp_path / "mixed").replace(tmp_path / "model.safetensors")
    with engine(tmp_path, "eager") as server:
        for retention in (1, 0.25):
            reference.check(server, [*FRAMES[:2], "?"], retention)


@pytest.mark.slow
def test_a_quantised_language_model(tmp_path):
    """Int8 in the compressed-tensors format, which vLLM can also run on a CPU."""
    reference = Reference(write_qwen(tmp_path, "qwen3_vl"))
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    for name in [name for name in tensors if "language_model" in name and "_proj" in name]:
        tensors[f"{name}_scale"] = scale = tensors[name].abs().amax(1, keepdim=True) / 63  # AVX2
        tensors[name] = (tensors[name] / scale).round().to(torch.int8)
    save_file(tensors, tmp_path / "int8")
    (tmp_path / "int8").replace(tmp_path / "model.safetensors")
    bits = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {"targets": ["Linear"], "weights": bits | {"strategy": "channel"}}
    group["input_activations"] = bits | {"strategy": "token", "dynamic": True}
    scheme = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    scheme |= {"config_groups": {"all": group}, "ignore": ["lm_head", "re:.*visual.*"]}
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": scheme}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with engine(tmp_path, "eager") as server:
        reference.check(server, [*FRAMES[:2], "?"], 0.25, tolerance=0.5)


@pytest.mark.slow
def test_the_2b_models_real_dimensions(tmp_path):
    command = [MERGE3D, "serve", write_qwen(tmp_path, "2B"), "--max-frames", 4]
    frames = [encode(picture(seed, (640, 480))) for seed in range(4)]
    with Server([*command, "--max-model-len", 2048, "--kv-cache-memory-bytes", "600M"]) as server:
        answer = chat(server, [user(*frames, "?")], retention=0.5, encoder_retention=0.375)
    assert 600 < answer.usage.prompt_tokens < 660 and len(tokens(answer)) == 4
    assert all(math.isfinite(step.logprob) for step in answer.choices[0].logprobs.content)


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="vLLM has FP8 kernels for GPUs only")
def test_a_language_model_in_fp8(tmp_path):
    """Rounding this model's weights and activations on a CPU gives 0.27 to 0.51, by the scales."""
    reference = Reference(write_qwen(tmp_path, "qwen3_vl"))
    with engine(tmp_path, "eager", "bfloat16", "--quantization", "fp8") as server:
        reference.check(server, [*FRAMES[:2], "?"], tolerance=0.75)
