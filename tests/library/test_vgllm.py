"""The library against the outputs of the authors' code."""

import copy
import re

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from merge3d.backbones.backbone import Backbone
from merge3d.backbones.vgllm import VGLLM
from merge3d.encoder import Encoder
from merge3d.errors import CheckpointError
from merge3d.geometry.aggregator import Aggregator, VGGTConfig
from merge3d.geometry.vggt import load_dino
from merge3d.layers.steps import finish
from merge3d.layers.weights import Weights, read_checkpoint
from merge3d.options import Options
from tests.support.kit import (
    CASES,
    KIT,
    error,
    expected,
    geometry_of,
    pixels_of,
    read_manifest,
    state_dict,
)

TOLERANCE = 2e-4
CPU = torch.device("cpu")
AUTHORS = Options(fit="crop", method="visionzip-3d", retention=0.5)  # asks for every signal
pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.inference_mode():
        yield


def read(encoder, case):
    return encoder.read([KIT / frame for frame in CASES[case]["frames"]], AUTHORS)


def expand(encoder, folder, case):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(CASES[case]["prompt"])
    return encoder.backbone.layout.expand(ids, read(encoder, case).grids, tokenizer)


@pytest.mark.parametrize("layout", ["tiny-v1", "tiny-v2"])
@pytest.mark.parametrize("case", "abcde")
def test_case(checkpoint, layout, case):
    folder = checkpoint(layout, shard_mb=8, reference_frame=CASES[case]["reference_frame"])
    encoder = Encoder.load(str(folder), "cpu")
    backbone, scene = encoder.backbone, read(encoder, case)
    pixels, geometry = pixels_of(scene), backbone.geometry
    dino = finish(geometry.embed(pixels, scene.grids[0], 1))
    vggt = finish(geometry.aggregator(dino, 37, geometry.reference, 1, False))
    ours = vars(encoder.signals(scene, AUTHORS)) | {
        "vggt_images": pixels / 255,
        "dino_features": dino,
        "vggt_features": vggt.features,
        "features_2d": finish(backbone.tower(pixels, 1)).features,
    }
    wanted = expected(case)
    errors = {name: error(case, name, ours[name]) for name in ours if name in wanted}
    assert len(errors) == (10 if case == "a" else 6)
    assert max(errors.values()) < TOLERANCE, errors

    prompt = expand(encoder, folder, case)
    assert torch.equal(prompt.ids, wanted["input_ids"].long())
    assert torch.equal(prompt.positions, wanted["position_ids"].long())


@pytest.mark.parametrize("layout", ["tiny-v1", "tiny-v2"])
@pytest.mark.parametrize("case", ["a_merge30", "a_merge10"])
def test_merge_case(checkpoint, layout, case):
    folder = checkpoint(layout)
    encoder, wanted = Encoder.load(str(folder), "cpu"), expected(case)
    merged = encoder(
        [KIT / f for f in CASES["a"]["frames"]],
        retention=CASES[case]["retention"],
        method="merge3d",
    )
    assert merged.plan.kept.tolist() == wanted["kept"].tolist()
    assert merged.plan.assignment.tolist() == wanted["assignment"].tolist()
    assert error(case, "merged", merged.tokens) < TOLERANCE
    prompt = expand(encoder, folder, "a").keep(merged.plan.kept)
    assert prompt.positions.tolist() == wanted["position_ids"].tolist()


@pytest.mark.slow
def test_full_size_vggt(tiny_encoder):
    shapes = read_manifest(KIT / "models/vggt-1b/manifest.json")
    tensors = {name: torch.from_numpy(value) for name, value in state_dict(shapes).items()}
    weights, vggt = Weights(tensors, CPU, torch.float32), copy.copy(tiny_encoder.backbone.geometry)
    vggt.dino = load_dino(VGGTConfig(), weights, "aggregator.patch_embed.")
    aggregator = weights.build(lambda: Aggregator(VGGTConfig()), "aggregator.")
    dino = finish(vggt.embed(pixels_of(read(tiny_encoder, "f")), (0, 0), 1))
    assert error("f", "dino_features", dino) < TOLERANCE
    assert (
        error("f", "vggt_features", finish(aggregator(dino, 37, 0, 1, False)).features) < TOLERANCE
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_16_bits_vggts_stream_stays_float32(tiny_path, dtype):
    encoder, streams = Encoder.load(str(tiny_path), "cpu", dtype), set()
    vggt = encoder.backbone.geometry
    for block in (*vggt.dino.encoder.layer, *vggt.aggregator.global_blocks):
        block.register_forward_hook(
            lambda _, inputs, out: streams.add((inputs[0].dtype, out.dtype))
        )
    fused = encoder.signals(read(encoder, "b"), AUTHORS).fused
    assert (streams, fused.dtype) == ({(torch.float32, torch.float32)}, dtype)
    assert error("b", "fused", fused, rms=True) < 0.015


def test_a_checkpoint_in_pytorchs_own_format(tiny_path, tmp_path):
    with pytest.raises(CheckpointError, match="no weights"):
        read_checkpoint(str(tmp_path))
    torch.save(tensors := read_checkpoint(str(tiny_path)), tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(read_checkpoint(str(tmp_path)), tensors, atol=0, rtol=0)


def test_layer_norm_epsilons(tiny_encoder):
    """The expected outputs cannot tell these apart."""

    def epsilons(model):
        return {m.eps for m in model.modules() if isinstance(m, torch.nn.LayerNorm)}

    assert epsilons(tiny_encoder.backbone.geometry.dino) == {1e-6}
    assert epsilons(tiny_encoder.backbone.geometry.aggregator) == {1e-5}


@pytest.mark.parametrize("width", [2048, 3584], ids=["4b", "8b"])
def test_every_full_size_tensor_is_loaded_or_known_to_be_unused(width):
    folder = KIT / "models/vgllm-4b"
    config, shapes = AutoConfig.from_pretrained(folder), read_manifest(folder / "manifest.json")
    config.vision_config.out_hidden_size = width
    for name in shapes:
        if ".mlp.2." in name:  # the two projections into the language model
            shapes[name] = (width, *shapes[name][1:])
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    weights = Weights(tensors, torch.device("meta"), torch.bfloat16)
    backbone = Backbone(VGLLM, config, weights)

    unused = r"model\..*|lm_head\..*|.*mask_token|.*(frame|global)_blocks\.23\..*"
    assert weights.unused == {name for name in shapes if re.fullmatch(unused, name)}
    pixels = torch.empty(2, 3, 392, 518, dtype=torch.uint8, device="meta")
    assert geometry_of(backbone, pixels, scored=True).features.shape == (2 * 252, width)
    assert finish(backbone.tower(pixels, 1)).features.shape == (2, 252, width)


@pytest.mark.parametrize(
    "name",
    [
        "visual.blocks.3.mlp.up_proj.bias",
        "geometry_merger.ln_q.weight",
        "geometry_encoder.vggt.aggregator.global_blocks.1.attn.k_norm.bias",
        "geometry_encoder.vggt.aggregator.patch_embed.blocks.0.attn.qkv.bias",
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(tiny_path, name):
    config, tensors = AutoConfig.from_pretrained(tiny_path), read_checkpoint(str(tiny_path))
    with pytest.raises(CheckpointError, match="has shape"):
        Backbone(VGLLM, config, Weights(tensors | {name: tensors[name][:9]}, CPU, torch.float32))
    del tensors[name]
    with pytest.raises(CheckpointError, match=re.escape(name)):
        Backbone(VGLLM, config, Weights(tensors, CPU, torch.float32))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("geometry_encoder_type", "pi3"),
        ("feature_fusion_method", "gated"),
        ("geometry_merger_type", "avg"),
        ("use_geometry_encoder", False),
    ],
)
def test_an_unsupported_config_is_named(checkpoint, key, value):
    with pytest.raises(CheckpointError, match=key):
        Encoder.load(str(checkpoint(**{key: value})), "cpu")
