import math

import pytest

from sennit.checkpoint import Checkpoint, Config, read_json, read_text
from sennit.errors import CheckpointError


def test_null_counts_as_absent_and_survives_defaults():
    config = Config({"head_dim": None, "n_embd": 8}).with_defaults(head_dim=4, n_embd=2, eps=0.5)
    assert "head_dim" not in config
    assert config.integer("head_dim", default=None) is None
    assert config.integer("head_dim", "n_embd") == 8
    assert config.number("eps") == 0.5
    assert not config.section("rope_scaling").raw


@pytest.mark.parametrize("value", [0, -1, 2**31, 10**400, 1.5, True, "8", [8], math.inf, math.nan])
def test_a_bad_integer_is_refused_by_name(value):
    with pytest.raises(CheckpointError, match=r"text_config\.size is .*expected an integer"):
        Config({"text_config": {"size": value}}).text_config().integer("size", default=1)


@pytest.mark.parametrize("getter", ["integer", "number", "flag", "text", "items"])
def test_missing_and_mistyped_keys_are_named(getter):
    with pytest.raises(CheckpointError, match="no a or b"):
        getattr(Config({}), getter)("a", "b")
    with pytest.raises(CheckpointError, match="b is"):
        getattr(Config({"b": {}}), getter)("a", "b")


@pytest.mark.parametrize("infinity", ["Infinity", '{"__float__": "Infinity"}'])
def test_both_spellings_of_infinity_are_unbounded(tmp_path, infinity):
    (tmp_path / "config.json").write_text(f'{{"limit": [0.0, {infinity}], "top": {infinity}}}')
    config = Checkpoint.open(tmp_path).config
    assert config.items("limit") == [0.0, math.inf]
    assert config.number("top") == math.inf


def test_a_wrapper_decides_whether_embeddings_are_tied():
    inner = {"tie_word_embeddings": False}
    assert Config({"text_config": inner, "tie_word_embeddings": True}).text_config().flag(*inner)
    assert not Config({"text_config": inner}).text_config().flag(*inner)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding):
    (path := tmp_path / "config.json").write_bytes('{\r\n"name": "é"}'.encode(encoding))
    assert read_text(path) == '{\n"name": "é"}'


@pytest.mark.parametrize("content", [b"", b"[]", b'{"a": 1', b'{"a": 1, "a": 2}', b'{"\xe9": 1}'])
def test_malformed_json_names_its_file(tmp_path, content):
    (path := tmp_path / "config.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=r"config\.json"):
        read_json(path)
