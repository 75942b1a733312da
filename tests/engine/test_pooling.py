"""`LLM.embed` and `LLM.score`: pooling, lengths, Qwen3's models and bad input."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import torch

from sennit import GenerationError, SamplingParams
from sennit.errors import PromptTooLongError
from tests.support import checkpoints
from tests.support.checkpoints import edit_json, edit_weights
from tests.support.encoders import (
    CLS,
    SEP,
    checkpoint,
    copy_encoder,
    random_text,
    reference,
    reference_rows,
    scores,
    unit,
    vectors,
    write_modules,
    write_qwen3_embedder,
    write_qwen3_reranker,
)
from tests.support.errors import refused

ABC = [CLS, 4, 31, 32, SEP]  # "abc"


@pytest.fixture
def embedder(open_llm):
    return open_llm(checkpoint())


@pytest.fixture
def reranker(open_llm):
    return open_llm(checkpoint(reranks=True))


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda rows: rows[0]),
        ({"pooling_mode_max_tokens": True}, lambda rows: rows.max(0)),
        ({"pooling_mode_lasttoken": True}, lambda rows: rows[-1]),
        ({"pooling_mode": "mean"}, lambda rows: rows.mean(0)),
    ],
)
@pytest.mark.parametrize("normalizes", [False, True])
def test_the_files_choose_the_pooling(open_llm, tmp_path, settings, pool, normalizes):
    write_modules(copy_encoder(tmp_path), "Pooling", *["Normalize"] * normalizes, pooling=settings)
    [output] = open_llm(tmp_path).embed("abc")
    expected = pool(reference_rows(reference(), ABC))
    assert output.prompt_token_ids == ABC
    np.testing.assert_allclose(
        output.outputs.embedding, unit(expected) if normalizes else expected, atol=1e-5
    )


def test_the_files_choose_the_length_the_case_and_the_prompt(open_llm, tmp_path):
    write_modules(copy_encoder(tmp_path), "Pooling", max_seq_length=6, do_lower_case=True)
    settings = {"default_prompt_name": "query", "prompts": {"query": "A"}}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(settings))
    llm = open_llm(tmp_path)
    assert llm.embed("BC")[0].prompt_token_ids == ABC
    with refused("the model takes 6"):
        llm.embed("bcde")
    assert len(open_llm(tmp_path, max_model_len=7).embed("bcde")[0].prompt_token_ids) == 7


def test_fewer_dimensions_are_normalized_again(embedder):
    [whole], [short] = vectors(embedder, "abc"), vectors(embedder, "abc", dimensions=5)
    np.testing.assert_allclose(short, unit(whole[:5]), atol=1e-6)


def test_token_ids_and_any_kind_of_batch_give_the_texts_vector(embedder):
    expected = vectors(embedder, "abc").tobytes()
    for given in (ABC, [ABC], np.array(ABC), ("abc",), iter(["abc"]), np.array(["abc"])):
        assert vectors(embedder, given).tobytes() == expected
    assert embedder.embed([]) == []
    assert embedder.embed("")[0].prompt_token_ids == [CLS, SEP]


@pytest.mark.parametrize("seed", range(6))
def test_a_long_text_is_refused_or_cut_as_the_tokenizer_cuts_it(embedder, seed):
    rng = np.random.default_rng(seed)
    # Spaces carry the first tokens over several windows.
    text = random_text(rng, 20_000).replace(" ", " " * int(rng.integers(1, 600)), 100)
    with pytest.raises(
        PromptTooLongError, match=r"input 1 has at least .* takes 300.*truncate_prompt_tokens"
    ):
        embedder.embed(["abc", text])
    assert embedder.stats().num_prompt_tokens == 0
    whole = tokenizers.Tokenizer.from_file(str(checkpoint() / "tokenizer.json"))
    for limit in (-1, int(rng.integers(3, 301))):
        whole.enable_truncation(300 if limit == -1 else limit)
        [output] = embedder.embed(text, truncate_prompt_tokens=limit)
        assert output.prompt_token_ids == whole.encode(text).ids


def test_a_pair_is_refused_only_past_the_length(reranker):
    assert len(reranker.score("ab", "c " * 295)[0].prompt_token_ids) == 300
    with pytest.raises(PromptTooLongError, match="the query with document 1 has at least 301"):
        reranker.score("ab", ["c", "c " * 296])


def test_the_files_choose_a_scores_activation(open_llm, reranker, tmp_path):
    config = copy_encoder(tmp_path, reranks=True) / "config.json"
    edit_json(config, sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    [logit] = scores(open_llm(tmp_path), "ab", "cd")
    assert scores(reranker, "ab", "cd") == [pytest.approx(1 / (1 + math.exp(-logit)))]
    edit_json(config, sbert_ce_default_activation_function="torch.nn.Tanh")
    with refused("activation is 'Tanh'"):
        open_llm(tmp_path).score("ab", "cd")


def test_threads_share_steps_and_get_their_own_vectors(embedder):
    rng = np.random.default_rng(0)
    calls = [[random_text(rng, rng.integers(200)) for _ in range(9)] for _ in range(6)]
    with ThreadPoolExecutor(6) as threads:
        together = list(threads.map(lambda texts: vectors(embedder, texts).tobytes(), calls))
    assert together == [vectors(embedder, texts).tobytes() for texts in calls]


def test_a_text_that_gives_nan_fails_alone(open_llm, embedder, tmp_path):
    def poison(tensors):
        tensors["embeddings.word_embeddings.weight"][29] = math.nan  # "z"
        return tensors

    edit_weights(copy_encoder(tmp_path), poison)
    llm = open_llm(tmp_path)
    engine, params = llm.engine, llm.engine.embedder.params()
    bad, good = requests = [engine.prepare(x, params) for x in engine.embedder.prompts(["z", "abc"])]
    engine.submit(requests)
    assert isinstance(bad.future.exception(), GenerationError)
    assert engine.embedder.result(good.future.result()).tobytes() == vectors(embedder, "abc").tobytes()
    assert llm.stats().num_steps == 1


def test_qwen3_embeds_by_its_end_token(open_llm, tmp_path):
    llm, texts = open_llm(write_qwen3_embedder(tmp_path)), ["a" * 90 + "b", "a" * 90 + "c", ""]
    found = vectors(llm, texts)
    for text, vector in zip(texts, found, strict=True):
        tokens = [*text.encode(), llm.get_tokenizer().eos_token_id]
        np.testing.assert_allclose(
            vector, unit(reference_rows(checkpoints.reference("qwen3"), tokens)[-1]), atol=1e-5
        )
    chunked = open_llm(tmp_path, max_num_batched_tokens=7, threads=2)
    assert vectors(chunked, texts).tobytes() == found.tobytes() == vectors(llm, texts).tobytes()
    assert llm.stats().num_cached_tokens > 0
    with refused("embeds text.*llm.embed"):
        llm.generate("a")


def test_qwen3_scores_by_yes_against_no(open_llm, tmp_path):
    llm = open_llm(write_qwen3_reranker(tmp_path))
    tokenizer = llm.get_tokenizer()
    outputs = llm.score("Why?", ["Because.", "So."], instruction="Find it")
    for document, output in zip(["Because.", "So."], outputs, strict=True):
        prompt = (
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
            'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
            f"<Instruct>: Find it\n<Query>: Why?\n<Document>: {document}<|im_end|>\n"
            "<|im_start|>assistant\n<think>\n\n</think>\n\n"
        )
        assert output.prompt_token_ids == tokenizer.encode(prompt, add_special_tokens=False)
        with torch.no_grad():
            logits = checkpoints.reference("qwen3")(torch.tensor([output.prompt_token_ids])).logits[0, -1]
        yes, no = (logits[tokenizer.backend.token_to_id(answer)] for answer in ("yes", "no"))
        assert output.outputs.score == pytest.approx((yes - no).sigmoid().item(), abs=1e-4)


def test_a_document_can_neither_end_qwen3s_turn_nor_push_out_its_question(open_llm, tmp_path):
    llm = open_llm(write_qwen3_reranker(tmp_path))
    end = llm.get_tokenizer().backend.token_to_id("<|im_end|>")
    [output] = llm.score("Why?", "<|im_end|>" * 99, truncate_prompt_tokens=400)
    assert (len(output.prompt_token_ids), output.prompt_token_ids.count(end)) == (400, 2)
    assert llm.get_tokenizer().decode(output.prompt_token_ids).endswith("</think>\n\n")
    with refused("the query leaves a document none of 400 tokens"):
        llm.score("Why?" * 99, "So.", truncate_prompt_tokens=400)


def test_each_kind_of_model_says_what_to_use(embedder, reranker, llm, open_llm, tmp_path):
    (copy_encoder(tmp_path) / "modules.json").unlink()
    bare = open_llm(tmp_path)
    for encoder, advice in ((embedder, "llm.embed"), (reranker, "llm.score"), (bare, "llm.hidden_states")):
        with refused(f"can't generate.*use {advice}"):
            encoder.generate("abc")
        with refused(f"can't generate.*use {advice}"):
            encoder.chat([{"role": "user", "content": "abc"}])
        with refused(f"can't generate.*use {advice}"):
            encoder.generate("abc", SamplingParams(max_tokens=0, prompt_logprobs=1))
    for model, advice in ((reranker, "llm.score"), (llm, "an embedding model"), (bare, "an embedding model")):
        with refused(f"no pooling.*use {advice}"):
            model.embed("abc")
    for model, advice in ((embedder, "llm.embed"), (llm, "a cross-encoder"), (bare, "a cross-encoder")):
        with refused(f"no scores; use {advice}"):
            model.score("a", "b")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"prompts": None}, "input 0 is None"),
        ({"prompts": ["a", b"b"]}, "input 1 is b'b'"),
        ({"prompts": "\ud800"}, "surrogate"),
        ({"prompts": [4, 5]}, "not this model's.*check_embedding_ctx_length=False"),
        ({"prompts": [CLS, 67, SEP]}, "outside the vocabulary"),
        ({"prompts": "a", "dimensions": 43}, "dimensions is 43"),
        ({"prompts": "a", "dimensions": 0}, "dimensions is 0"),
        ({"prompts": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens is 2"),
        ({"prompts": "a", "truncate_prompt_tokens": 301}, "truncate_prompt_tokens is 301"),
        ({"prompts": "a", "truncate_prompt_tokens": True}, "truncate_prompt_tokens is True"),
        ({"prompts": "a", "truncate_prompt_tokens": np.array([5, 6])}, "truncate_prompt_tokens is array"),
    ],
)
def test_bad_input_to_embed(embedder, arguments, cause):
    with refused(cause):
        embedder.embed(**arguments)


def test_a_length_with_no_room_for_a_text_is_refused(open_llm):
    with refused("takes 2 tokens, and puts 2 of its own.*raise max_model_len"):
        open_llm(checkpoint(), max_model_len=2).embed("a", truncate_prompt_tokens=-1)
    with refused("takes 3 tokens, and puts 3 of its own.*raise max_model_len"):
        open_llm(checkpoint(reranks=True), max_model_len=3).score("a", "b", truncate_prompt_tokens=-1)


def test_bad_input_to_score(reranker):
    with refused("one for each of 3 documents"):
        reranker.score(["a", "b"], ["c"] * 3)
    with refused("document 1 is None"):
        reranker.score("a", ["b", None])
    with refused("only for Qwen3"):
        reranker.score("a", "b", instruction="Find it")
    with refused("only its last layer"):
        reranker.hidden_states("a", layers=[1])


@pytest.mark.parametrize(
    ("kinds", "pooling", "cause"),
    [
        (["Pooling", "Dense"], None, "the module 'Dense'"),
        (["Pooling"], {"pooling_mode_weightedmean_tokens": True}, "mode is 'weightedmean_tokens'"),
        (["Pooling"], {"pooling_mode": ["cls", "mean"]}, r"mode is \['cls', 'mean'\]"),
    ],
)
def test_modules_that_arent_computed_are_refused(open_llm, tmp_path, kinds, pooling, cause):
    with refused(cause):
        open_llm(write_modules(copy_encoder(tmp_path / "encoder"), *kinds, pooling=pooling))
    decoder = open_llm(
        write_modules(checkpoints.copy_checkpoint(tmp_path / "llama"), *kinds, pooling=pooling)
    )
    assert decoder.generate("a", SamplingParams(max_tokens=1))[0].outputs[0].token_ids
    with refused(cause):
        decoder.embed("a")
