import json
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from sennit.checkpoint import BFLOAT16, Checkpoint, TensorSource, to_float32
from sennit.errors import CheckpointError, InvalidArgumentError


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    return tmp_path


def write_shards(folder, shards, index):
    for file, names in shards.items():
        save_file({name: torch.ones(2) for name in names}, folder / f"{file}.safetensors")
    weight_map = {name: f"{file}.safetensors" for name, file in index.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int64])
@pytest.mark.parametrize("stored", [True, False])
def test_lazy_views_read_what_torch_does(folder, dtype, stored):
    tensor = torch.arange(120).reshape(5, 6, 4).to(dtype).transpose(0, 1)
    if stored:
        save_file({"a": torch.ones(3), "w": tensor.contiguous()}, folder / "model.safetensors")
        source = Checkpoint.open(folder).tensors()["w"]
    else:
        source = TensorSource.from_array(tensor.requires_grad_(dtype.is_floating_point))
    assert source.dtype == (BFLOAT16 if dtype == torch.bfloat16 else tensor.detach().numpy().dtype)
    for got, expected in [
        (source.read(), tensor),
        (source.read(4, 99), tensor[4:]),
        (source.read(2, 2), tensor[2:2]),
        (source.narrow(1, 5).select(2).read(1, 3), tensor[3, 1:3]),
        (source.reshape((-1, 3)).read(5, 17), tensor.reshape(-1, 3)[5:17]),
    ]:
        assert got.flags.c_contiguous
        np.testing.assert_array_equal(to_float32(got), expected.detach().float().numpy(), strict=True)


def test_arrays_read_in_native_byte_order():
    got = TensorSource.from_array(np.arange(3, dtype=np.dtype("f4").newbyteorder())).read()
    assert got.dtype.isnative and got.tolist() == [0, 1, 2]
    assert TensorSource.from_array(np.array(2.0)).read() == 2


def test_impossible_views_are_refused():
    source = TensorSource.from_array(np.zeros((2, 3)))
    for view in (lambda: source.select(2), lambda: source.read(3), lambda: source.reshape((4, -1))):
        with pytest.raises(CheckpointError):
            view()
    with pytest.raises(InvalidArgumentError, match="list"):
        TensorSource.from_array([1.0])


def test_a_slice_costs_only_its_own_memory(folder):
    save_file({"w": torch.zeros(1024, 1024)}, folder / "model.safetensors")
    source = Checkpoint.open(folder).tensors()["w"]
    tracemalloc.start()
    source.read(10, 12)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 64 * 1024


@pytest.mark.parametrize("length", [0, 5, 20, -1])
def test_a_truncated_file_is_refused(folder, length):
    save_file({"w": torch.ones(8)}, path := folder / "model.safetensors")
    opened_before = Checkpoint.open(folder).tensors()["w"]
    path.write_bytes(path.read_bytes()[:length])
    for read in (Checkpoint.open(folder).tensors, opened_before.read):
        with pytest.raises(CheckpointError, match="truncated"):
            read()


@pytest.mark.parametrize(
    ("shards", "index", "message"),
    [
        ({"a": "x"}, {"x": "a", "y": "b"}, "missing"),
        ({"a": "x"}, {"x": "a", "y": "a"}, "y is in no shard"),
        ({"a": "xy"}, {"x": "a"}, "puts it in no shard"),
        ({"a": "xy", "b": "y"}, {"x": "a", "y": "b"}, "in both"),
        ({}, {"x": "../a"}, "inside the model's folder"),
        ({}, {"x": "/a"}, "inside the model's folder"),
    ],
)
def test_index_and_shards_must_agree(folder, shards, index, message):
    write_shards(folder, shards, index)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(folder).tensors()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("pytorch_model.bin", "", "pickle"),
        ("model.gguf", "", "GGUF"),
        ("config.json", '{"quantization_config": {"quant_method": "hqq"}}', "hqq"),
        ("config.json", '{"text_config": {"quantization_config": {"quant_method": "eetq"}}}', "eetq"),
    ],
)
def test_other_formats_are_refused_by_name(folder, file, content, message):
    (folder / file).write_text(content)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(folder)
