"""Writers of other tools' layouts, from their definitions. Each gives a module's tensors, and the exact weights."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(codes, bits):
    """Each row as one long number, with its first code lowest, cut into int32s."""
    size = 4 * -(-codes.shape[1] * bits // 32)
    rows = [
        sum(code << bits * i for i, code in enumerate(row)).to_bytes(size, "little") for row in codes.tolist()
    ]
    return torch.from_numpy(np.frombuffer(b"".join(rows), "<i4").astype(np.int32).reshape(len(codes), -1))


def integers(rng, shape, bits, group, dtype=torch.float16, *, symmetric=False, shuffled=False):
    rows, inputs = shape
    groups = np.arange(inputs) // (group or inputs)
    groups = rng.permutation(groups) if shuffled else groups
    size = (rows, groups.max() + 1)
    codes = rng.integers(2**bits, size=shape)
    zeros = np.full(size, 2 ** (bits - 1)) if symmetric else rng.integers(2**bits, size=size)
    scales = torch.from_numpy(rng.uniform(1, 3, size) / 2**bits / inputs**0.5).to(dtype)
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales.double().numpy()[:, groups]


def gptq(rng, shape, bits=4, group=64, offset=1, **options):
    codes, scales, zeros, groups, weights = integers(rng, shape, bits, group, **options)
    return {
        "qweight": words(codes, bits).T,
        "qzeros": words((zeros.T - offset) % 2**bits, bits),
        "scales": scales.T,
        "g_idx": torch.from_numpy(groups).int(),
        "bias": torch.zeros(shape[0], dtype=torch.float16),
    }, weights


def awq(rng, shape, group=64):
    def interleaved(values):
        return words(values.T.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(-1, shape[0]), 4)

    codes, scales, zeros, _, weights = integers(rng, shape, 4, group)
    return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, weights


def packed(rng, shape, bits=4, group=64, dtype=torch.bfloat16, **options):
    codes, scales, zeros, groups, weights = integers(rng, shape, bits, group, dtype, **options)
    tensors = {
        "weight_packed": words(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(shape),
    }
    if not options.get("symmetric"):
        tensors["weight_zero_point"] = words(zeros.T, bits).T
    if options.get("shuffled"):
        tensors["weight_g_idx"] = torch.from_numpy(groups).int()
    return tensors, weights


def int8(rng, shape, **options):
    codes, scales, zeros, _, weights = integers(rng, shape, 8, None, torch.float32, **options)
    tensors = {
        "weight": torch.from_numpy(codes - 128).char(),
        "weight_scale": scales,
        "input_scale": torch.ones(1),
    }
    if not options.get("symmetric"):
        tensors["weight_zero_point"] = torch.from_numpy(zeros - 128).char()
    return tensors, weights


def fp8(rng, shape, blocks=None, name="weight_scale_inv", dtype=torch.float8_e4m3fn):
    codes = torch.from_numpy(rng.normal(size=shape) * 10.0 ** rng.integers(-3, 2, shape)).to(dtype)
    down, across = blocks or shape
    scales = rng.uniform(0.01, 0.03, (-(-shape[0] // down), -(-shape[1] // across))).astype(np.float32)
    weights = codes.double().numpy() * np.kron(scales, np.ones((down, across)))[: shape[0], : shape[1]]
    return {"weight": codes, name: torch.from_numpy(scales if blocks else scales.reshape(()))}, weights


def _fp4(rng, shape):
    codes = rng.integers(16, size=shape, dtype=np.uint8)
    return torch.from_numpy(codes[:, 0::2] | codes[:, 1::2] << 4), E2M1[codes]


def mxfp4(rng, shape):
    codes, values = _fp4(rng, shape)
    exponents = rng.integers(120, 124, (shape[0], shape[1] // 32), np.uint8)
    tensors = {"weight_packed": codes, "weight_scale": torch.from_numpy(exponents)}
    return tensors, values * (2.0 ** (exponents - 127.0)).repeat(32, axis=1)


def nvfp4(rng, shape, *, modelopt=False):
    codes, values = _fp4(rng, shape)
    scales = torch.from_numpy(rng.uniform(0, 448, (shape[0], shape[1] // 16))).to(torch.float8_e4m3fn)
    whole = 2.0 ** int(rng.integers(-14, -11))
    if modelopt:
        tensors = {"weight": codes, "weight_scale_2": torch.tensor(whole), "input_scale": torch.ones(())}
    else:
        tensors = {"weight_packed": codes, "weight_global_scale": torch.tensor([1 / whole])}
    return tensors | {"weight_scale": scales}, values * scales.double().numpy().repeat(16, axis=1) * whole


def compressed(**weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "config_groups": groups,
    }


def quantize_folder(folder, section, write):
    """Replace every projection of a saved model. Returns the weights that they now stand for."""
    tensors, expected, rng = load_file(folder / "model.safetensors"), {}, np.random.default_rng(0)
    for name in sorted(name for name in tensors if name.endswith("_proj.weight")):
        parts, weights = write(rng, tuple(tensors.pop(name).shape))
        tensors = {name.removesuffix("weight") + part: x.contiguous() for part, x in parts.items()} | tensors
        expected[name] = weights.astype(np.float32)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": section}))
    return expected
