"""The container: what the header holds, shards, and damaged files."""

import struct
import time
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest

from sennit.checkpoint import to_float32
from sennit.checkpoint.gguf import is_gguf
from sennit.checkpoint.gguf.header import parse_header, read_header
from tests.gguf.files import Raw, llama_tensors, read, write
from tests.support.errors import refused

NAME = "blk.0.attn_q.weight"
# From the end of a matrix's name to its entry's fields.
AXES, INNER_SIZE, OUTER_SIZE, TYPE, OFFSET = 0, 4, 12, 20, 24


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "model.gguf")


def patch(path, after, distance, code, value):
    """Overwrite a number that lies `distance` bytes past the first occurrence of a text."""
    content = bytearray(path.read_bytes())
    struct.pack_into(f"<{code}", content, content.index(after.encode()) + len(after) + distance, value)
    path.write_bytes(content)


@pytest.mark.parametrize("alignment", [32, 256])
def test_keys_and_places_are_those_that_the_gguf_package_reads(tmp_path, alignment):
    keys = {
        "general.alignment": alignment,
        "general.texts": ["", "é\0", "x" * 300],
        "general.numbers": [0.5, -2.0],
    }
    path = write(tmp_path / "blob", keys=keys)
    ours, theirs = read_header(path), gguf.GGUFReader(path)
    assert ours.metadata.strings("general.texts").decode() == theirs.fields["general.texts"].contents()
    assert ours.metadata.numbers("general.numbers").tolist() == [0.5, -2]
    assert ours.metadata.number("llama.attention.layer_norm_rms_epsilon") == 1e-5
    assert {
        name: (tensor.start, tensor.num_bytes, tensor.shape) for name, tensor in ours.tensors.items()
    } == {tensor.name: (tensor.data_offset, tensor.n_bytes, tensor.data.shape) for tensor in theirs.tensors}


def test_a_string_is_found_only_as_a_whole_entry(tmp_path):
    disguised = struct.pack("<Q", 2).decode() + "ab"
    strings = read_header(
        write(tmp_path / "a", keys={"general.a": [disguised, "abc", "ab"]})
    ).metadata.strings("general.a")
    assert [strings.find(text) for text in ("ab", "abc", "a")] == [2, 1, None]


@pytest.mark.parametrize("texts", [["", "é", "x" * 256, ""], ["a\0", "\0", "b"]])
def test_strings_decode_with_or_without_a_nul(tmp_path, texts):
    path = write(tmp_path / "a", keys={"general.a": [*texts, "last!"]})
    patch(path, "last", 0, "B", 0xE2)  # the start of a character
    assert read_header(path).metadata.strings("general.a").decode() == [*texts, "last\ufffd"]


def test_a_file_is_known_by_its_content(path, tmp_path):
    (other := tmp_path / "other.gguf").write_bytes(b"GGML")
    assert is_gguf(path.rename(tmp_path / "sha256-0123"))
    assert not any(map(is_gguf, (other, tmp_path, tmp_path / "absent")))
    with refused("doesn't start with 'GGUF'"):
        read(other)


def test_a_file_that_is_cut_anywhere_is_refused(path):
    content = path.read_bytes()
    header_bytes = min(tensor.start for tensor in read_header(path).tensors.values())
    for length in [*range(4, header_bytes, 7), len(content) // 2, len(content) - 1]:
        with refused("is truncated"):
            parse_header(path, content[:length])
    path.write_bytes(b"")
    with refused("doesn't start with 'GGUF'"):
        read(path)


@pytest.mark.parametrize(
    ("after", "distance", "code", "value", "cause"),
    [
        ("GGUF", 0, "I", 1, "GGUF version 1"),
        ("GGUF", 0, "I", 3 << 24, "big-endian"),
        ("GGUF", 4, "Q", 2**63, "no room for 9,223,372,036,854,775,808 tensors"),
        ("GGUF", 12, "Q", 2**40, "no room for 1,099,511,627,776 keys"),
        ("GGUF", 20, "Q", 2**64 - 1, "no room for a key"),
        ("GGUF", 20, "Q", 5000, "a key has 5,000 bytes"),
        ("general.architecture", 0, "I", 13, "'general.architecture' has the unknown value type 13"),
        ("general.architecture", 4, "Q", 2**50, "no room for the key 'general.architecture'"),
        ("ggml.tokens", 4, "I", 9, "is a list of value type 9"),
        ("ggml.tokens", 8, "Q", 2**61, "no room for the .* values of the key 'tokenizer.ggml.tokens'"),
        ("ggml.tokens", 16, "Q", 2**64 - 1, "no room for the 259 values"),
        ("ggml.tokens", 16, "Q", 2**32, "no room for the 259 values"),
        (
            "ggml.token_type",
            8,
            "Q",
            2**62,
            "no room for the .* values of the key 'tokenizer.ggml.token_type'",
        ),
        ("tokenizer.ggml.e", -1, "c", b"b", "'tokenizer.ggml.bos_token_id' appears twice"),
        ("blk.0.attn_k", -1, "c", b"v", "'blk.0.attn_v.weight' appears twice"),
        (NAME, AXES, "I", 2**31, "has 2147483648 axes"),
        (NAME, INNER_SIZE, "Q", 0, "is empty"),
        (NAME, OUTER_SIZE, "Q", 2**63, f"truncated: the tensor '{NAME}'"),
        (NAME, OUTER_SIZE, "Q", 65, f"'{NAME}' and 'blk.0.attn_output.weight' overlap"),
        (NAME, TYPE, "I", 12, "rows of 64, but Q4_K has blocks of 256"),
        (NAME, TYPE, "I", 31, f"'{NAME}' has the unknown type 31"),
        (NAME, TYPE, "I", 139, "only ik_llama.cpp writes"),
        (NAME, OFFSET, "Q", 32, "overlap"),
        (NAME, OFFSET, "Q", 2**64 - 32, f"truncated: the tensor '{NAME}'"),
        ("token_embd.weight", OFFSET, "Q", 4, "doesn't start at a multiple of 32"),
    ],
)
def test_damage_is_named(path, after, distance, code, value, cause):
    patch(path, after, distance, code, value)
    with refused(cause):
        read(path)


def test_a_git_lfs_pointer_is_named(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 105454112\n")
    with refused("is a Git LFS pointer.*git lfs pull"):
        read(path)


def test_an_odd_alignment_is_refused(tmp_path):
    patch(path := write(tmp_path / "a", keys={"general.alignment": 64}), "general.alignment", 4, "I", 48)
    with refused("'general.alignment' is 48; expected a power of two"):
        read(path)


@pytest.mark.parametrize(
    ("after", "distance", "count"),
    [
        ("GGUF", 4, 10**8),
        ("GGUF", 4, 10**6),
        ("GGUF", 12, 10**6),
        ("general.architecture", 4, 10**8),
        ("ggml.tokens", 8, 10**7),
        ("ggml.tokens", 16, 10**9),
        ("ggml.token_type", 8, 10**9),
    ],
)
def test_a_huge_count_that_fits_a_huge_file_costs_little(path, after, distance, count):
    patch(path, after, distance, "Q", count)
    with path.open("r+b") as file:
        file.truncate(8 << 30)  # sparse
    started = time.process_time()
    tracemalloc.start()
    try:
        with refused("limit"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert time.process_time() - started < 1


@pytest.mark.parametrize(("name", "atol"), [("F16", 1e-3), ("BF16", 4e-3)])
def test_half_floats_keep_their_type(tmp_path, name, atol):
    tensors = llama_tensors()
    original, kind = tensors["blk.0.attn_v.weight"], gguf.GGMLQuantizationType[name]
    tensors["blk.0.attn_v.weight"] = Raw(gguf.quantize(original, kind).view(np.uint8), name)
    source = read(write(tmp_path / "a", tensors=tensors)).tensors()["model.layers.0.self_attn.v_proj.weight"]
    assert source.dtype.itemsize == 2
    np.testing.assert_allclose(to_float32(source.read()), original, rtol=0, atol=atol)


def test_fp8_widens_with_its_scale(tmp_path):
    """The gguf package lacks the type, so the bytes are written as I8 and the type is then changed."""
    name, tensors = "blk.0.attn_v.weight", llama_tensors()
    values = (tensors[name] * 100).astype(ml_dtypes.float8_e4m3fn)
    path = write(
        tmp_path / "a",
        tensors=tensors | {name: values.view(np.int8), "blk.0.attn_v.scale": np.float32([0.25])},
    )
    patch(path, name, TYPE, "I", 43)
    source = read(path).tensors()["model.layers.0.self_attn.v_proj.weight"]
    np.testing.assert_array_equal(source.read(3, 20), values[3:20].astype(np.float32) * 0.25)


@pytest.fixture
def shards(tmp_path):
    write(tmp_path / "big.gguf", split_max_tensors=4, small_first_shard=True)
    return sorted(tmp_path.glob("big-*"))


def test_any_shard_opens_the_whole_model(shards, path):
    expected = {name: source.read().tobytes() for name, source in read(path).tensors().items()}
    assert len(shards) == 4
    for shard in shards:
        reader = read(shard)
        assert reader.files() == shards
        assert {name: source.read().tobytes() for name, source in reader.tensors().items()} == expected


def test_shards_are_found_beside_a_link_and_not_its_target(shards, tmp_path):
    for index, shard in enumerate(shards):
        shard.symlink_to(shard.rename(tmp_path / f"blob{index}"))
    assert read(shards[0]).files() == shards


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda shards: shards[2].unlink(), "shard .*big-00003-of-00004.gguf is missing"),
        (lambda shards: shards[2].write_bytes(shards[1].read_bytes()), "'split.no' is 1; expected 2"),
        (
            lambda shards: shards[3].write_bytes(shards[3].read_bytes()[:-64]),
            "00004-of-00004.gguf is truncated",
        ),
        (lambda shards: patch(shards[1], "split.count", 4, "H", 5), "'split.count' is 5; expected 4"),
        (lambda shards: patch(shards[0], "split.tensors.count", 4, "i", 12), "is 12; expected 11"),
        (lambda shards: patch(shards[3], "blk.0.ffn_", 0, "4s", b"norm"), "is in both"),
    ],
)
def test_a_faulty_set_of_shards_is_refused(shards, damage, cause):
    damage(shards)
    with refused(cause):
        read(shards[0])


def test_a_renamed_shard_is_refused(shards, tmp_path):
    with refused("one of 4 shards, but its name doesn't lead to the others"):
        read(shards[0].rename(tmp_path / "first.gguf"))
