"""/v1/embeddings and /v1/rerank"""

import uuid
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from pydantic import Field

from sennit.engine.engine import Engine
from sennit.engine.outputs import Delta, RequestOutput
from sennit.engine.params import SamplingParams
from sennit.engine.request import Prompt
from sennit.server.bodies import Body, GenerationBody, Item, Items
from sennit.server.call import Call
from sennit.server.prompts import as_batch
from sennit.server.settings import Settings
from sennit.server.wire import ApiError, Base64, Json, Lazy, blaming

_Some = Annotated[list[Item], Field(min_length=1, fail_fast=True)]


class _PoolingBody(Body):
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # -1 is the model's length


class EmbeddingBody(_PoolingBody):
    input: str | _Some[str] | _Some[int] | _Some[Items[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    add_special_tokens: Literal[True] = True

    @property
    def inputs(self) -> list[str | list[int]]:
        return as_batch(self.input)


class _Document(Body):
    text: str


class RerankBody(_PoolingBody):
    """Jina's and Cohere's fields, as vLLM and llama-server take them."""

    query: str
    documents: _Some[str | _Document]
    top_n: int = Field(0, ge=0)  # 0 is all
    return_documents: bool = True
    instruction: str | None = None


class _PoolingCall(Call):
    """It has a request for each text, and never streams."""

    def __init__(
        self, engine: Engine, settings: Settings, field: str, given: Iterable[Prompt], params: SamplingParams
    ) -> None:
        super().__init__(engine, settings, GenerationBody.parse({}), None)
        with blaming(field, "prompt"):
            self._add_requests(self._collect(given), params, repeats_prompt=False)

    def _outputs(self) -> list[RequestOutput]:
        return [self.result(request) for request in self.requests]

    def _reply(self, id_prefix: str, **fields: object) -> Lazy:
        num_tokens = sum(request.num_prompt_tokens for request in self.requests)
        return Lazy(
            id=f"{id_prefix}-{uuid.uuid4().hex}",
            model=self._settings.model_name,
            **fields,
            usage={"prompt_tokens": num_tokens, "total_tokens": num_tokens},
        )

    def events(self, position: int, delta: Delta) -> bytes:
        return b""

    def closing(self, error: ApiError | None) -> bytes:
        return b""


class EmbeddingCall(_PoolingCall):
    def __init__(self, engine: Engine, settings: Settings, body: EmbeddingBody) -> None:
        params = engine.embedder.params(body.dimensions)
        prompts = engine.embedder.prompts(body.inputs, body.truncate_prompt_tokens)
        super().__init__(engine, settings, "input", prompts, params)
        self._dimensions, self._is_base64 = body.dimensions, body.encoding_format == "base64"
        self.num_reply_bytes = 4 * engine.hidden_size * len(self.requests)

    def lazy_response(self) -> Lazy:
        def items(outputs: list[RequestOutput]) -> Iterator[Lazy]:
            for index, output in enumerate(outputs):
                vector = self._engine.embedder.result(output, self._dimensions).astype("<f4")
                embedding = Base64(memoryview(vector.tobytes())) if self._is_base64 else vector.tolist()
                yield Lazy(object="embedding", index=index, embedding=embedding)

        return self._reply("embd", object="list", data=items(self._outputs()))


class RerankCall(_PoolingCall):
    def __init__(self, engine: Engine, settings: Settings, body: RerankBody) -> None:
        params = engine.reranker.params()
        texts = [x if isinstance(x, str) else x.text for x in body.documents]
        pairs = ((body.query, text) for text in texts)
        prompts = engine.reranker.prompts(pairs, body.truncate_prompt_tokens, body.instruction)
        super().__init__(engine, settings, "documents", prompts, params)
        self._top_n, self._texts = body.top_n or None, texts if body.return_documents else None

    def lazy_response(self) -> Lazy:
        scores = list(map(self._engine.reranker.result, self._outputs()))

        def item(index: int) -> Json:
            document = {} if self._texts is None else {"document": {"text": self._texts[index]}}
            return {"index": index, "relevance_score": scores[index], **document}

        order = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
        return self._reply("rerank", results=map(item, order[: self._top_n]))
