"""Encoders with random weights, against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from sennit.info import describe
from sennit.quantize import save_quantized
from tests.support.checkpoints import edit_json, edit_weights
from tests.support.encoders import (
    CLS,
    ENCODERS,
    PAD,
    SEP,
    checkpoint,
    copy_encoder,
    random_text,
    reference,
    reference_rows,
    scores,
    vectors,
    write_first_nomic,
)
from tests.support.errors import refused
from tests.support.logprobs import TOLERANCE


def some_texts(*lengths):
    rng = np.random.default_rng(0)
    return [random_text(rng, length) for length in lengths]


@pytest.mark.parametrize("family", ENCODERS)
def test_rows_match_transformers(open_llm, family, isa):
    llm, rng = open_llm(checkpoint(family)), np.random.default_rng(0)
    prompts = [rng.integers(67, size=length).tolist() for length in (llm.max_model_len, 1, 33)]
    prompts.append([CLS, 9, PAD, PAD, 8, SEP])  # RoBERTa gives the padding token a position of its own
    for prompt, rows in zip(prompts, llm.hidden_states(prompts), strict=True):
        expected = reference_rows(reference(family), prompt)
        np.testing.assert_allclose(rows[:, 0], expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("family", ENCODERS)
@pytest.mark.parametrize("truncate", [None, 20, 21])
def test_scores_match_transformers(open_llm, family, truncate):
    folder = checkpoint(family, reranks=True)
    queries, documents = some_texts(4, 30, 12, 40, 25), some_texts(50, 3, 12, 41, 25)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    pairs = tokenizer(
        queries, documents, padding=True, truncation=bool(truncate), max_length=truncate, return_tensors="pt"
    )
    if reference(family).config.type_vocab_size == 1:
        del pairs["token_type_ids"]
    with torch.no_grad():
        expected = reference(family, reranks=True)(**pairs).logits[:, 0].sigmoid()
    found = scores(open_llm(folder), queries, documents, truncate_prompt_tokens=truncate)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", ["bert", "nomic_bert"])
@pytest.mark.parametrize(
    "formats", [{}, {"dtype": "bfloat16"}, {"dtype": "float16"}, {"quantization": "int8"}], ids=str
)
def test_a_vectors_bits_depend_on_nothing_else(open_llm, family, formats, isa):
    texts = some_texts(298, 0, 1, 30, 31, 254, 255, 7, 97)
    one_thread = open_llm(checkpoint(family), **formats)
    alone = np.vstack([vectors(one_thread, text) for text in texts])
    assert one_thread.stats().num_steps == len(texts)
    np.testing.assert_allclose(alone, vectors(open_llm(checkpoint(family)), texts), atol=0.03)
    for options in ({"threads": 3, "max_num_batched_tokens": 2048}, {"max_num_batched_tokens": 64}):
        llm = open_llm(checkpoint(family), **formats, **options)
        assert vectors(llm, texts[::-1])[::-1].tobytes() == alone.tobytes()
        assert llm.stats().num_steps < len(texts)
        assert llm.stats().num_computed_tokens == one_thread.stats().num_prompt_tokens  # so none is padding


def test_nomics_own_spelling_gives_the_same_vectors(open_llm, tmp_path):
    """Its published checkpoints are older than transformers' class."""
    folder = write_first_nomic(tmp_path)
    texts = some_texts(40, 3)
    assert (
        vectors(open_llm(folder), texts).tobytes()
        == vectors(open_llm(checkpoint("nomic_bert")), texts).tobytes()
    )


def test_old_names_and_a_pretraining_head_change_nothing(open_llm, tmp_path):
    def respell(tensors):
        old = {
            "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
            for name, tensor in tensors.items()
        }
        return old | {"cls.predictions.bias": torch.ones(67), "bert.embeddings.position_ids": torch.arange(9)}

    edit_weights(copy_encoder(tmp_path), respell)
    assert vectors(open_llm(tmp_path), "abc").tobytes() == vectors(open_llm(checkpoint()), "abc").tobytes()


@pytest.mark.parametrize("reranks", [False, True])
def test_a_saved_quantized_encoder_gives_the_bits_of_one_quantized_at_load(open_llm, tmp_path, reranks):
    folder, texts = checkpoint(reranks=reranks), some_texts(40, 3)
    save_quantized(folder, tmp_path / "saved", "int8", threads=1)
    saved, at_load = (
        scores(llm, "abc", texts) if reranks else vectors(llm, texts).tolist()
        for llm in (open_llm(tmp_path / "saved"), open_llm(folder, quantization="int8"))
    )
    assert saved == at_load


def test_new_weights_reach_the_tables_and_the_classifier(open_llm, tmp_path):
    names = ["bert.embeddings.position_embeddings.weight", "bert.pooler.dense.weight", "classifier.weight"]
    changed = {name: -reference(reranks=True).state_dict()[name] for name in names}
    edit_weights(copy_encoder(tmp_path, reranks=True), lambda tensors: tensors | changed)
    llm = open_llm(checkpoint(reranks=True))
    before = scores(llm, "ab", "cd")
    llm.load_weights(changed)
    assert before != scores(llm, "ab", "cd") == scores(open_llm(tmp_path), "ab", "cd")


def test_an_encoder_has_no_cache():
    facts = describe(checkpoint("xlm-roberta"))
    assert (facts["cache_groups"], facts["bytes_per_token"], facts["max_model_len"]) == ([], 0, 298)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type is 'relative_key'"),
        ("bert", {"is_decoder": True}, "is_decoder is True"),
        ("bert", {"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ("bert", {"architectures": ["BertForTokenClassification"]}, "embeds or reranks"),
        ("bert", {"id2label": {"0": "no", "1": "yes"}}, "2 labels"),
        ("nomic_bert", {"prenorm": True}, "prenorm is True"),
        ("nomic_bert", {"moe_every_n_layers": 2}, "moe_every_n_layers is 2"),
    ],
)
def test_a_setting_that_isnt_computed_is_refused(open_llm, tmp_path, family, changes, cause):
    edit_json(copy_encoder(tmp_path, family, reranks=True) / "config.json", **changes)
    with refused(cause):
        open_llm(tmp_path)
