"""Models that the compressed-tensors package wrote, against its own rounding of their weights."""

import copy

import numpy as np
import pytest
import torch

from sennit.checkpoint import Checkpoint
from tests.checkpoint.test_prequantized import SIZES, assert_runs_as, held_as
from tests.support.checkpoints import random_model, save

pytestmark = pytest.mark.slow

ENCODINGS = {
    "W4A16": "int4 wide",
    "W4A16_ASYM": "int4 wide",
    "W8A16": "int8 wide",
    "W8A8": "int8 wide",
    "FP8_DYNAMIC": "float32",
    "FP8_BLOCK": "float32",
    "MXFP8A16": "float32",
    "NVFP4A16": "NVFP4",
    "MXFP4A16": "MXFP4",
}


def calibrate(module):
    """Sets a module's scales from the extremes of its weights. Returns the weights as they are then rounded."""
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, arguments = module.weight.data, module.quantization_scheme.weights
    down, across = module.weight_scale.shape
    blocks = weight.reshape(down, len(weight) // down, across, -1)
    if (whole := getattr(module, "weight_global_scale", None)) is not None:
        whole.data = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale=whole)
    module.weight_scale.data = scales.float()
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data = zeros
    return fake_quantize(weight, scales.float(), zeros, arguments, global_scale=whole).detach().numpy()


@pytest.mark.parametrize("scheme", ENCODINGS)
def test_the_packages_own_files_give_its_weights(scheme, tmp_path, open_llm):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    original = random_model(**SIZES | {"intermediate_size": 256})
    model = copy.deepcopy(original)
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    with torch.no_grad():
        modules = [each for each in model.named_modules() if each[0].endswith("_proj")]
        expected = {f"{name}.weight": calibrate(module) for name, module in modules}
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(save(model, tmp_path))

    tensors = Checkpoint.open(tmp_path).tensors()
    # The package divides by NVFP4's global scale, and Sennit multiplies by its reciprocal.
    tolerance = 2**-22 if scheme.startswith("NVFP4") else 0
    for name, values in expected.items():
        assert held_as(tensors[name]) == ENCODINGS[scheme]
        np.testing.assert_allclose(tensors[name].read(), values, rtol=tolerance, atol=0)
    assert_runs_as(original, expected, open_llm(tmp_path, dtype="float32"))
