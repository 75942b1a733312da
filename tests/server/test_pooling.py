"""/v1/embeddings and /v1/rerank, on real server processes."""

import numpy as np
import pytest

from tests.server.harness import CHAT, COMPLETIONS, HELLO, MODEL, Server, error_of
from tests.support.encoders import CLS, SEP, checkpoint, random_text, scores, vectors

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
TEXTS = ["abc", "", "de fgh " * 40, "ijk"]
LONG = "a " * 400


@pytest.fixture(scope="module")
def embedder():
    with Server(checkpoint(), "--max-queued-sequences=400") as server:
        yield server


@pytest.fixture(scope="module")
def reranker():
    with Server(checkpoint(reranks=True)) as server:
        yield server


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 5}], ids=str)
def test_the_openai_client_gets_the_librarys_bits(embedder, open_llm, options):
    """Left to itself, the client asks for base64."""
    reply = embedder.client.embeddings.create(model=MODEL, input=TEXTS, **options)
    expected = vectors(open_llm(checkpoint()), TEXTS, dimensions=options.get("dimensions"))
    assert [(item.index, item.embedding) for item in reply.data] == list(enumerate(expected.tolist()))
    assert (reply.object, reply.model, reply.usage.total_tokens) == ("list", MODEL, 214)


def test_every_form_of_input_gives_the_same_vector(embedder):
    ids = [CLS, 4, 31, 32, SEP]
    replies = [
        embedder.post(EMBEDDINGS, input=given).json()["data"] for given in ("abc", ["abc"], ids, [ids])
    ]
    assert replies == [replies[0]] * 4


def test_a_call_of_many_texts_comes_back_in_order(embedder, open_llm):
    rng = np.random.default_rng(0)
    texts = [random_text(rng, rng.integers(30)) for _ in range(400)]
    data = embedder.post(EMBEDDINGS, input=texts).json()["data"]
    assert [item["embedding"] for item in data] == vectors(open_llm(checkpoint()), texts).tolist()


def test_a_call_whose_client_leaves_is_not_computed(embedder):
    before = embedder.metrics()["num_computed_tokens_total"]
    with embedder.paused():
        with embedder.send(EMBEDDINGS, input=TEXTS):
            embedder.wait_for_metrics(num_waiting=len(TEXTS))
        assert embedder.wait_for_metrics(num_waiting=0)["num_computed_tokens_total"] == before


def test_documents_come_back_best_first(reranker, open_llm):
    expected = scores(open_llm(checkpoint(reranks=True)), "why", TEXTS)
    results = [
        {"index": index, "relevance_score": expected[index], "document": {"text": TEXTS[index]}}
        for index in np.argsort(expected)[::-1].tolist()
    ]
    assert reranker.post(RERANK, query="why", documents=TEXTS, top_n=9).json()["results"] == results
    documents = [{"text": text} for text in TEXTS]
    best = reranker.post(RERANK, query="why", documents=documents, top_n=1, return_documents=False).json()
    assert best["results"] == [{"index": results[0]["index"], "relevance_score": max(expected)}]


def test_a_long_text_is_refused_unless_it_may_be_cut(embedder, reranker):
    for server, path, body in (
        (embedder, EMBEDDINGS, {"input": LONG}),
        (reranker, RERANK, {"query": "why", "documents": [LONG]}),
    ):
        error = error_of(server.post(path, **body))
        assert (error["code"], error["param"]) == ("context_length_exceeded", list(body)[-1])
        assert server.post(path, **body, truncate_prompt_tokens=-1).json()["usage"]["total_tokens"] == 300


@pytest.mark.parametrize(
    ("path", "body", "param", "cause"),
    [
        (EMBEDDINGS, {}, "input", "missing"),
        (EMBEDDINGS, {"input": []}, "input", "at least 1"),
        (EMBEDDINGS, {"input": ["a"] * 401}, "input", "limit of 400"),
        (EMBEDDINGS, {"input": [[9, 9]]}, "input", "check_embedding_ctx_length"),
        (EMBEDDINGS, {"input": "a", "dimensions": 43}, "dimensions", "1 to 42"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "int8"}, "encoding_format", "base64"),
        (EMBEDDINGS, {"input": "a", "stream": True}, "stream", "doesn't support"),
        (EMBEDDINGS, {"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "3 to 300"),
        (RERANK, {"query": "a", "documents": ["b"]}, "model", "use llm.embed or /v1/embeddings"),
        (RERANK, {"query": "a", "documents": []}, "documents", "at least 1"),
        (RERANK, {"query": "a", "documents": ["b"], "top_n": -1}, "top_n", "0"),
        (COMPLETIONS, {"prompt": "a"}, "model", "use llm.embed or /v1/embeddings"),
        (CHAT, {"messages": HELLO}, "model", "use llm.embed or /v1/embeddings"),
    ],
)
def test_bad_requests_name_their_field(embedder, path, body, param, cause):
    error = error_of(embedder.post(path, **body))
    assert error["param"] == param
    assert cause in error["message"]


@pytest.mark.slow
def test_langchain_finds_a_document_with_a_trained_model():
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import OpenAIEmbeddings
    from openai import DefaultHttpxClient

    texts = ["Whales sing in the sea.", "Paris is the capital of France.", "Bread needs yeast."]
    with Server("sentence-transformers/all-MiniLM-L6-v2") as server:
        embeddings = OpenAIEmbeddings(
            model=MODEL,
            base_url=f"{server.url}/v1",
            api_key="none",
            check_embedding_ctx_length=False,
            http_client=DefaultHttpxClient(trust_env=False),
        )
        direct = [item["embedding"] for item in server.post(EMBEDDINGS, input=texts).json()["data"]]
        assert embeddings.embed_documents(texts) == direct
        store = InMemoryVectorStore.from_texts(texts, embeddings)
        assert store.similarity_search("Which city governs the French?", k=1)[0].page_content == texts[1]
