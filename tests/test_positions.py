import pytest
import torch

from merge3d_server.vllm_positions import Offsets, attach_offsets


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_offsets_survive_the_models_dtype_and_the_buffer_stays_put(dtype):
    wanted = torch.tensor([[0, 255, 256], [257, 65_535, 65_536], [1, 200_000, 16_777_215]])
    rows, offsets = torch.randn(3, 4).to(dtype), Offsets(8)
    is_scene = torch.tensor([False, True, True, False, True])
    assert torch.equal(offsets.detach(attach_offsets(rows, wanted), is_scene), rows)
    base = torch.full((3, 6), 10)  # padded beyond the step, as under CUDA graphs
    moved = offsets.add_to(base)
    assert torch.equal(moved[:, [1, 2, 4]], wanted + 10)
    assert (moved[:, [0, 3, 5]] == 10).all()
    offsets.clear()
    assert torch.equal(offsets.add_to(base), base)
    assert offsets.add_to(base).data_ptr() == moved.data_ptr()
