"""Trained encoders, against sentence-transformers."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.encoders import reference_rows, scores, vectors

pytestmark = pytest.mark.slow

PROSE = Path(__file__).with_name("prose.txt").read_text()
TEXTS = [
    *(
        "",
        " ",
        "a",
        "  Spaces\taround, and\n\nwithin.  ",
        "Ça coûte 12,50 €. Grüße aus Köln!",
        "東京は日本の首都です。",
    ),
    *("Ｆｕｌｌ ｗｉｄｔｈ \u200b\u00a0 ﬁ 🙂", "[SEP] or </s>, <mask> and <pad>", "x" * 150),  # noqa: RUF001
    *(PROSE[:300], PROSE[300:1200], PROSE * 4),
]


@pytest.mark.parametrize(
    "model",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_vectors_are_those_of_sentence_transformers(open_llm, model, record_property):
    from sentence_transformers import SentenceTransformer

    llm = open_llm(model)
    found = vectors(llm, TEXTS, truncate_prompt_tokens=-1)
    error = np.abs(found - SentenceTransformer(model, device="cpu").encode(TEXTS, batch_size=1)).max()
    record_property("largest_error", float(error))
    assert error <= 1e-4
    assert vectors(llm, TEXTS[4]).tobytes() == found[4].tobytes()


def test_scores_are_those_of_sentence_transformers(open_llm, record_property):
    from sentence_transformers import CrossEncoder

    model, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What is the capital of Japan?"
    found = scores(open_llm(model), query, TEXTS, truncate_prompt_tokens=-1)
    expected = CrossEncoder(model, device="cpu").predict([(query, text) for text in TEXTS], batch_size=1)
    record_property("largest_error", error := float(np.abs(found - expected).max()))
    assert error <= 1e-4


@pytest.mark.parametrize("model", ["FacebookAI/xlm-roberta-base", "FacebookAI/roberta-base"])
def test_a_robertas_tokens_and_rows_are_those_of_transformers(open_llm, model, record_property):
    from transformers import AutoModel, AutoTokenizer

    llm, prompts = open_llm(model), AutoTokenizer.from_pretrained(model)(TEXTS).input_ids
    assert [llm.get_tokenizer().encode(text) for text in TEXTS] == prompts
    theirs, prompts = AutoModel.from_pretrained(model), prompts[3:10]
    pairs = zip(llm.hidden_states(prompts), prompts, strict=True)
    error = max(np.abs(rows[:, 0] - reference_rows(theirs, prompt)).max() for rows, prompt in pairs)
    record_property("largest_error", float(error))
    assert error <= 1e-3
