"""Embedding and reranking. Each text, or pair of texts, is a request whose output becomes a vector or a score."""

import functools
import math
import numbers
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from sennit import validation as check
from sennit.engine.connectors import NORMED, ArrayConnector, HiddenStatesParams, Rows
from sennit.engine.framing import Frame, YesOrNo, cut_longest_first, leading_tokens
from sennit.engine.intake import Intake
from sennit.engine.outputs import RequestOutput
from sennit.engine.params import SamplingParams
from sennit.engine.request import Prompt
from sennit.errors import CheckpointError, InvalidArgumentError, PromptTooLongError
from sennit.load.loader import LoadedModel
from sennit.models.encoder import Classifier, Encoder
from sennit.text.windows import WindowEncoder

_EMBED, _SCORE = "llm.embed or /v1/embeddings", "llm.score or /v1/rerank"
# Lifts the two answers above all other tokens, and leaves their difference as it is.
_ANSWER_BIAS = 100.0


def refusal_to_generate(model: LoadedModel) -> str | None:
    """Why the model can't generate, if it can't."""
    is_encoder, embeds = isinstance(model.decoder, Encoder), model.pooling.mode is not None
    if embeds and "lm_head.weight" not in model.weights.shapes:
        return f"the model embeds text, and can't generate any; use {_EMBED}"
    if model.pooling.yes_minus_no:
        return f"the file holds a reranker, and can't generate text; use {_SCORE}"
    if is_encoder:
        return f"the model is an encoder, and can't generate text; use {_SCORE if _classifier(model) else 'llm.hidden_states'}"
    return None


def _classifier(model: LoadedModel) -> Classifier | None:
    return model.decoder.classifier if isinstance(model.decoder, Encoder) else None


def _pooled(mode: str) -> SamplingParams:
    wanted = HiddenStatesParams(layers=[NORMED], connector=ArrayConnector(mode))
    return SamplingParams(max_tokens=0, detokenize=False, hidden_states=wanted)


class _Task:
    """Threads may share one. Submit `prompts` with `params`, and give each output to `result`."""

    def __init__(self, model: LoadedModel, intake: Intake) -> None:
        self._intake, self._pooling = intake, model.pooling
        trained = model.options.max_model_len or model.pooling.max_length
        self._max_length = min(trained or math.inf, intake.max_model_len)
        self._is_encoder, self._classifier = isinstance(model.decoder, Encoder), _classifier(model)

    def _limit(self, truncate: Any, frame: Frame, max_length: float) -> int:
        """The most tokens of a prompt. -1 asks to truncate at the model's length."""
        if max_length <= frame.num_tokens:  # truncating would leave every text the same
            raise InvalidArgumentError(
                f"the model takes {max_length} tokens, and puts {frame.num_tokens} of its own around a text; "
                "raise max_model_len"
            )
        if truncate is None or (isinstance(truncate, numbers.Integral) and int(truncate) == -1):
            return int(max_length)
        return check.integer("truncate_prompt_tokens", truncate, frame.num_tokens + 1, int(max_length))

    def _tokens(self, text: str, limit: int) -> list[int]:
        return leading_tokens(self._windows, text.lower() if self._pooling.lowercase else text, limit)

    @functools.cached_property
    def _windows(self) -> WindowEncoder:
        return WindowEncoder(self._intake.need_tokenizer("a text").backend)

    @staticmethod
    def _too_long(name: str, length: int, limit: int) -> PromptTooLongError:
        return PromptTooLongError(
            f"{name} has at least {length} tokens; the model takes {limit}, so shorten it, "
            "or set truncate_prompt_tokens to -1 to cut off its end"
        )


class Embedder(_Task):
    def __init__(self, model: LoadedModel, intake: Intake) -> None:
        super().__init__(model, intake)
        self.width = min(self._pooling.width or math.inf, model.decoder.hidden_size)

    @property
    def is_available(self) -> bool:
        return self._pooling.mode is not None

    def params(self, dimensions: Any = None) -> SamplingParams:
        """Refuses a model that gives no vectors, or none of this size."""
        if self._pooling.problem is not None:
            raise CheckpointError(self._pooling.problem)
        if self._pooling.mode is None:
            advice = (
                _SCORE
                if self._classifier or self._pooling.yes_minus_no
                else "an embedding model, or llm.hidden_states with pooling='mean'"
            )
            raise InvalidArgumentError(
                f"the model has no pooling (sentence-transformers' modules.json), so it gives no vectors; use {advice}",
                "model",
            )
        if dimensions is not None:
            check.integer("dimensions", dimensions, 1, int(self.width))
        return _pooled(self._pooling.mode)

    def prompts(self, inputs: Iterable[Any], truncate: Any = None) -> Iterator[Prompt]:
        """Each input is a text, or token ids with the model's special tokens in place."""
        frame = self._frame
        limit = self._limit(truncate, frame, self._max_length)
        room = limit - frame.num_tokens
        for index, given in enumerate(inputs):
            name, is_text = f"input {index}", isinstance(given, str)
            tokens = (
                self._tokens(self._pooling.prompt + given, limit) if is_text else self._unframed(given, name)
            )
            if len(tokens) > room and truncate is None:
                raise self._too_long(name, len(tokens) + frame.num_tokens, limit)
            token_ids = self._intake.checks.token_ids(frame.around(tokens[:room]).token_ids, name)
            yield Prompt(token_ids, given if is_text else None)

    def result(self, output: RequestOutput, dimensions: int | None = None) -> Rows:
        vector: Rows = output.outputs[0].hidden_states[0, :dimensions]
        if self._pooling.normalize:
            vector = vector / max(math.sqrt(np.square(vector, dtype=np.float64).sum()), 1e-12)
        return vector[: int(self.width)]

    @functools.cached_property
    def _frame(self) -> Frame:
        tokenizer = self._intake.tokenizer
        return Frame([[], []], [0] * 3) if tokenizer is None else Frame.of(tokenizer.backend, 1)

    def _unframed(self, given: Any, name: str) -> list[int]:
        """Ids of another tokenizer would give a vector that means nothing, and the frame tells them apart."""
        tokens, (before, after) = given.tolist() if hasattr(given, "tolist") else given, self._frame.edges
        if not isinstance(tokens, list | tuple):
            raise check.refuse(name, given, "text or a list of token ids")
        end = len(tokens) - len(after)
        if end < len(before) or [*tokens[: len(before)], *tokens[end:]] != before + after:
            raise InvalidArgumentError(
                f"{name} is token ids, but not this model's, which begin with {before} and end with {after}; "
                "send text (in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False)"
            )
        return list(tokens[len(before) : end])


class Reranker(_Task):
    """An encoder with a classifier, or a Qwen3 that is asked whether the document answers the query."""

    def __init__(self, model: LoadedModel, intake: Intake) -> None:
        super().__init__(model, intake)
        self._config = model.decoder.config
        self._num_types = model.decoder.num_types if isinstance(model.decoder, Encoder) else 1

    def params(self) -> SamplingParams:
        """Refuses a model that gives no scores."""
        if self._pooling.problem is not None:
            raise CheckpointError(self._pooling.problem)
        self._has_sigmoid()
        if self._classifier is not None:
            return _pooled("first")
        answers = self._question.answers
        if self._pooling.yes_minus_no:
            return _pooled("last")
        return SamplingParams(
            max_tokens=1,
            temperature=1.0,
            seed=0,
            logprobs=2,
            logprobs_mode="processed_logprobs",
            logit_bias=dict.fromkeys(answers, _ANSWER_BIAS),
            detokenize=False,
        )

    def prompts(
        self, pairs: Iterable[tuple[Any, Any]], truncate: Any = None, instruction: Any = None
    ) -> Iterator[Prompt]:
        if not isinstance(instruction, str | None) or (instruction and self._is_encoder):
            raise check.refuse("instruction", instruction, "text, and only for Qwen3's rerankers")
        frame = self._pair_frame if self._is_encoder else self._question.frame
        # A language model needs room for its answer.
        limit = self._limit(truncate, frame, self._max_length - (not self._is_encoder))
        room = limit - frame.num_tokens
        query_tokens = functools.lru_cache(1)(lambda query: self._tokens(self._pooling.prompt + query, limit))
        for index, (query, document) in enumerate(pairs):
            for name, text in (("query", query), (f"document {index}", document)):
                if not isinstance(text, str):
                    raise check.refuse(name, text, "text")
            if self._is_encoder:
                texts = [query_tokens(query), self._tokens(document, limit)]
                kept = cut_longest_first(texts[0], texts[1], room)
                prompt = frame.around(*kept)
            else:
                lead = YesOrNo.lead(query, instruction or self._pooling.prompt)
                texts = [leading_tokens(self._question.windows, f"{lead} {document}", limit)]
                if len(texts[0]) > room and len(leading_tokens(self._question.windows, lead, room)) >= room:
                    raise PromptTooLongError(
                        f"the query leaves a document none of {limit} tokens; shorten it"
                    )
                prompt = frame.around(texts[0][:room])
            if (length := sum(map(len, texts))) > room and truncate is None:
                raise self._too_long(f"the query with document {index}", length + frame.num_tokens, limit)
            yield replace(prompt, token_ids=self._intake.checks.token_ids(prompt.token_ids))

    def result(self, output: RequestOutput) -> float:
        [sample] = output.outputs
        if self._classifier is not None:
            logit = self._classifier(sample.hidden_states[0])
        elif self._pooling.yes_minus_no:
            logit = float((sample.hidden_states[0] * self._pooling.yes_minus_no).sum())
        else:
            assert sample.logprobs is not None
            yes, no = (sample.logprobs[0].get(answer) for answer in self._question.answers)
            # An answer is absent only if other tokens are e^100 times as likely.
            logit = (yes.logprob if yes else -_ANSWER_BIAS) - (no.logprob if no else -_ANSWER_BIAS)
        return math.exp(-np.logaddexp(0, -logit)) if self._has_sigmoid() else logit

    def _has_sigmoid(self) -> bool:
        config = self._config
        name = (
            self._pooling.activation
            or config.section("sentence_transformers").text("activation_fn", default=None)
            or config.text("sbert_ce_default_activation_function", default="Sigmoid")
        ).rpartition(".")[2]
        if name not in ("Sigmoid", "Identity"):
            raise CheckpointError(
                f"the score's activation is {name!r:.60}; Sennit supports Sigmoid and Identity"
            )
        return name == "Sigmoid"

    @functools.cached_property
    def _pair_frame(self) -> Frame:
        frame = Frame.of(self._intake.need_tokenizer("reranking").backend, 2)
        # transformers passes no types to a model that has only one.
        return frame if max(frame.types) < self._num_types else replace(frame, types=[0] * len(frame.types))

    @functools.cached_property
    def _question(self) -> YesOrNo:
        pooling = self._pooling
        if self._config.model_type == "qwen3" and pooling.mode is None:
            tokenizer = self._intake.need_tokenizer("reranking")
            question = YesOrNo(tokenizer.backend)
            # Files that name two answers also say what to ask, in their template.
            is_asked = pooling.answers == question.answers and YesOrNo.QUESTION in (
                tokenizer.chat_template or ""
            )
            if len(question.answers) == 2 and (pooling.answers is None or is_asked):
                return question
        advice = _EMBED if pooling.mode else "a cross-encoder or one of Qwen3's rerankers"
        raise InvalidArgumentError(
            f"the model is no reranker that Sennit knows, so it gives no scores; use {advice}", "model"
        )
