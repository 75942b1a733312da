"""Embedding and reranking models as llama.cpp's own converter writes them, against their safetensors."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import llama_cpp
from tests.gguf import files
from tests.support.checkpoints import edit_json
from tests.support.encoders import (
    COMMON,
    copy_encoder,
    scores,
    vectors,
    write_first_nomic,
    write_modules,
    write_qwen3_embedder,
    write_qwen3_reranker,
)
from tests.support.errors import refused

TEXTS = ["the quick brown fox", "Über ABC, déjà vu", "", "abcde " * 40]


def _nomic(folder):
    """The converter reads sizes through transformers' class, which knows only the newer keys."""
    edit_json(write_first_nomic(folder) / "config.json", **COMMON)


def _qwen3_embedder(folder):
    edit_json(write_qwen3_embedder(folder) / "config.json", tie_word_embeddings=True)
    edit_json(folder / "tokenizer_config.json", add_eos_token=True, add_bos_token=False)


def _qwen3_reranker(folder):
    (write_qwen3_reranker(folder) / "README.md").write_text(
        "# Qwen3-Reranker"
    )  # by which the converter knows


def _xlm_roberta(folder, reranks):
    """With a small Unigram vocabulary that is trained here."""
    import sentencepiece
    from transformers import XLMRobertaTokenizer

    for path in copy_encoder(folder, "xlm-roberta", reranks).glob("tokenizer*"):
        path.unlink()
    with (folder / "sentencepiece.bpe.model").open("wb") as file:
        prose = Path(__file__).parents[1].joinpath("models/prose.txt").read_text().lower().splitlines()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(prose), model_writer=file, vocab_size=65, minloglevel=2
        )
    XLMRobertaTokenizer.from_pretrained(folder).save_pretrained(folder)


CASES = {
    "bert": copy_encoder,
    "bert-first": lambda folder: write_modules(
        copy_encoder(folder), "Pooling", "Normalize", pooling={"pooling_mode_cls_token": True}
    ),
    "nomic": _nomic,
    "xlm-roberta": lambda folder: _xlm_roberta(folder, reranks=False),
    "qwen3": _qwen3_embedder,
    "xlm-roberta-reranker": lambda folder: _xlm_roberta(folder, reranks=True),
    "qwen3-reranker": _qwen3_reranker,
    "bert-reranker": lambda folder: copy_encoder(folder, reranks=True),
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """For each case its folder, and its GGUF file."""
    root, jobs = tmp_path_factory.mktemp("encoders"), []
    for index, (name, write) in enumerate(CASES.items()):
        write(folder := root / str(index))
        jobs.append(
            [str(shutil.copytree(folder, root / f"{index}-gguf")), {"own_vocabulary": "qwen3" not in name}]
        )
    script = Path(__file__).with_name("converter.py")
    subprocess.run(
        [sys.executable, script, llama_cpp.source()], input=json.dumps(jobs), text=True, check=True
    )
    return {name: (root / str(index), root / f"{index}-gguf/model.gguf") for index, name in enumerate(CASES)}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if "reranker" not in name])
def test_vectors_are_those_of_the_original(open_llm, converted, name):
    original, file = map(open_llm, converted[name])
    assert [x.prompt_token_ids for x in file.embed(TEXTS)] == [
        x.prompt_token_ids for x in original.embed(TEXTS)
    ]
    np.testing.assert_allclose(vectors(file, TEXTS), vectors(original, TEXTS), rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["xlm-roberta-reranker", "qwen3-reranker"])
def test_scores_are_those_of_the_original(open_llm, converted, name):
    original, file = map(open_llm, converted[name])
    np.testing.assert_allclose(
        scores(file, "a fox", TEXTS), scores(original, "a fox", TEXTS), rtol=0, atol=1e-5
    )
    with refused("can't generate.*llm.score"):
        file.generate("a")


@pytest.mark.slow
def test_a_reranker_that_lost_its_pooler_is_refused(open_llm, converted):
    with refused("without its pooler"):
        open_llm(converted["bert-reranker"][1])


@pytest.mark.slow
@pytest.mark.parametrize(("stored", "least_cosine"), [("f32", 0.999999), ("q8_0", 0.998)])
def test_a_trained_model_keeps_its_vectors(open_llm, tmp_path, record_property, stored, least_cosine):
    from huggingface_hub import snapshot_download

    model, path = "sentence-transformers/all-MiniLM-L6-v2", tmp_path / "model.gguf"
    folder = snapshot_download(model, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    script = llama_cpp.source() / "convert_hf_to_gguf.py"
    llama_cpp.run(sys.executable, script, folder, f"--outtype={stored}", f"--outfile={path}")
    similarity = (vectors(open_llm(path), TEXTS) * vectors(open_llm(model), TEXTS)).sum(axis=1).min()
    record_property("least_cosine", float(similarity))
    assert similarity > least_cosine


def test_pooling_type_makes_a_decoder_embed(open_llm, tmp_path):
    llm = open_llm(files.write(tmp_path / "mean.gguf", keys={"pooling_type": 1}))
    [mean] = llm.hidden_states("abc", ["norm"], pooling="mean")[0]
    np.testing.assert_allclose(vectors(llm, "abc")[0], mean / np.linalg.norm(mean), atol=1e-6)
    with refused("pooling_type' is 9"):
        open_llm(files.write(tmp_path / "unknown.gguf", keys={"pooling_type": 9}))
