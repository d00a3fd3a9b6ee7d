"""The library against the outputs of the authors' code."""

import copy
import re

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from merge3d.backbones.vgllm import VGLLM
from merge3d.encoder import Encoder
from merge3d.geometry.aggregator import Aggregator, VGGTConfig
from merge3d.geometry.vggt import load_dino
from merge3d.layers.weights import CheckpointError, Weights, read_checkpoint
from merge3d.options import Options
from tests.support.kit import CASES, KIT, error, expected, read_manifest, state_dict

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


@pytest.mark.parametrize("layout", ["tiny-v1", "tiny-v2"])
@pytest.mark.parametrize("case", "abcde")
def test_case(checkpoint, layout, case):
    folder = checkpoint(layout, shard_mb=8, reference_frame=CASES[case]["reference_frame"])
    encoder = Encoder.load(str(folder), "cpu")
    backbone, scene = encoder.backbone, read(encoder, case)
    dino = backbone.embed_3d(scene.pixels, 1)
    vggt = backbone.aggregator(dino, 37, backbone.geometry.reference, 1, False)
    ours = vars(encoder.signals(scene, AUTHORS)) | {
        "vggt_images": scene.pixels / 255,
        "dino_features": dino,
        "vggt_features": vggt.features,
        "features_2d": backbone.encode_2d(scene.pixels, 1).features,
    }
    wanted = expected(case)
    errors = {name: error(case, name, ours[name]) for name in ours if name in wanted}
    assert len(errors) == (10 if case == "a" else 6)
    assert max(errors.values()) < TOLERANCE, errors

    ids = AutoTokenizer.from_pretrained(folder).encode(CASES[case]["prompt"])
    prompt = backbone.layout.expand(ids, scene.height)
    assert torch.equal(prompt.ids, wanted["input_ids"].long())
    assert torch.equal(prompt.positions, wanted["position_ids"].long())


@pytest.mark.parametrize("layout", ["tiny-v1", "tiny-v2"])
@pytest.mark.parametrize("case", ["a_merge30", "a_merge10"])
def test_merge_case(checkpoint, layout, case):
    folder = checkpoint(layout)
    encoder, wanted = Encoder.load(str(folder), "cpu"), expected(case)
    merged = encoder([KIT / f for f in CASES["a"]["frames"]], retention=CASES[case]["retention"])
    assert merged.plan.kept.tolist() == wanted["kept"].tolist()
    assert merged.plan.assignment.tolist() == wanted["assignment"].tolist()
    assert error(case, "merged", merged.tokens) < TOLERANCE
    ids = AutoTokenizer.from_pretrained(folder).encode(CASES["a"]["prompt"])
    prompt = encoder.backbone.layout.expand(ids, 392).keep(merged.plan.kept)
    assert prompt.positions.tolist() == wanted["position_ids"].tolist()


@pytest.mark.slow
def test_full_size_vggt(tiny_encoder):
    shapes = read_manifest(KIT / "models/vggt-1b/manifest.json")
    tensors = {name: torch.from_numpy(value) for name, value in state_dict(shapes).items()}
    weights, backbone = Weights(tensors, CPU, torch.float32), copy.copy(tiny_encoder.backbone)
    backbone.dino = load_dino(VGGTConfig(), 518, weights, "aggregator.patch_embed.")
    aggregator = weights.build(lambda: Aggregator(VGGTConfig()), "aggregator.")
    dino = backbone.embed_3d(read(tiny_encoder, "f").pixels, 1)
    assert error("f", "dino_features", dino) < TOLERANCE
    assert error("f", "vggt_features", aggregator(dino, 37, 0, 1, False).features) < TOLERANCE


def test_layer_norm_epsilons(tiny_encoder):
    """The expected outputs cannot tell these apart."""

    def epsilons(model):
        return {m.eps for m in model.modules() if isinstance(m, torch.nn.LayerNorm)}

    assert epsilons(tiny_encoder.backbone.dino) == {1e-6}
    assert epsilons(tiny_encoder.backbone.aggregator) == {1e-5}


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
    backbone = VGLLM(config, weights)

    unused = r"model\..*|lm_head\..*|.*mask_token|.*(frame|global)_blocks\.23\..*"
    assert weights.unused == {name for name in shapes if re.fullmatch(unused, name)}
    pixels = torch.empty(2, 3, 392, 518, dtype=torch.uint8, device="meta")
    geometry = backbone.encode_3d(backbone.embed_3d(pixels, 1), 1, scored=True)
    assert (
        geometry.features.shape == backbone.encode_2d(pixels, 1).features.shape == (2, 252, width)
    )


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
        VGLLM(config, Weights(tensors | {name: tensors[name][:9]}, CPU, torch.float32))
    del tensors[name]
    with pytest.raises(CheckpointError, match=re.escape(name)):
        VGLLM(config, Weights(tensors, CPU, torch.float32))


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
