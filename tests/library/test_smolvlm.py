"""SmolVLM2's encoders as OpenVINO runs them, against the same modules in PyTorch."""

import subprocess
import sys

import pytest
import torch

from merge3d.backbones import CPU_MODEL
from merge3d.encoder import Encoder
from merge3d.layers.steps import finish
from merge3d.options import Options
from tests.support.calls import Tally
from tests.support.kit import pixels_of


@pytest.fixture(scope="module")
def eager():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("merge3d.layers.export.PRECISIONS", {})
        return Encoder.load(CPU_MODEL, "cpu")


def test_the_signals_equal_pytorchs(smol_encoder, eager, views):
    scene, options = eager.read(views[:1]), Options(retention=0.5)
    ours, wanted = (vars(each.signals(scene, options)) for each in (smol_encoder, eager))
    for name in wanted.keys() - {"places", "shares"}:
        assert (ours[name] - wanted[name]).norm() < 1e-3 * wanted[name].norm(), name


@torch.inference_mode()
def test_int8_adds_little_to_what_grouping_loses(smol_encoder, eager, views):
    pixels = pixels_of(eager.read(views[:1]))
    exact = finish(smol_encoder.backbone.tower(pixels, 1)).features
    int8, float32 = (
        (finish(each.backbone.tower(pixels, 5 / 8)).features - exact).norm()
        for each in (smol_encoder, eager)
    )
    assert float32 != int8 < 1.3 * float32 < (exact - exact.mean(1)).norm()


def test_the_guide_waits_until_something_is_merged(smol_encoder, views):
    encoder = Encoder(smol_encoder.backbone, report=Tally())
    whole = encoder(views[:1]).tokens
    assert encoder.report["3d"] == 0
    encoder(views[:1], retention=0.3)
    assert encoder.report["3d"] > 0 and encoder.report["frames_encoded"] == 1
    assert torch.equal(encoder(views[:1]).tokens, whole)


@pytest.mark.heavy
def test_openvino_loads_no_telemetry():
    code = """
from merge3d.layers.export import openvino
assert openvino().tools.ovc.telemetry_utils.tm.__name__.endswith("telemetry_stub")
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
