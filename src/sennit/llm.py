"""The public class."""

import inspect
import itertools
import numbers
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import groupby
from queue import SimpleQueue
from typing import Any, Concatenate, ParamSpec, Self

from sennit import validation as check
from sennit.chat import Conversation, Turn
from sennit.engine.connectors import Connector, HiddenStatesParams
from sennit.engine.core import Stats
from sennit.engine.engine import Cost, Engine
from sennit.engine.outputs import Delta, EmbeddingOutput, PoolingRequestOutput, RequestOutput, ScoringOutput
from sennit.engine.params import SamplingParams
from sennit.engine.request import Prompt, Request
from sennit.load.progress import show_progress
from sennit.options import EngineOptions
from sennit.text import Tokenizer

_P = ParamSpec("_P")
PromptLike = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(kw_only=True)
class _Arguments(EngineOptions):
    model: str | os.PathLike[str] = field(kw_only=False)


def _taking(arguments: Callable[_P, object]) -> Callable[[Any], Callable[Concatenate[Any, _P], None]]:
    """Shows a method's parameters as those of `arguments`, to type checkers and to help()."""

    def decorate(method: Any) -> Any:
        method.__signature__ = inspect.signature(arguments.__init__)
        return method

    return decorate


class LLM:
    """A loaded model. It can be called from several threads, whose requests then share steps."""

    @_taking(_Arguments)
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self.engine = engine = Engine(model, EngineOptions.parse(**options))
        self.vocab_size = engine.vocab_size
        self.num_layers = engine.num_layers
        self.hidden_size = engine.hidden_size
        self.max_model_len = engine.max_model_len
        self.threads = engine.threads
        self.dtype = engine.dtype
        self.quantization = engine.quantization

    def generate(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """Continue one prompt or several, with no chat template. `use_tqdm` shows progress on a terminal."""
        parsed = [self.engine.intake.prompt(prompt) for prompt in _as_batch(prompts)]
        return self._run(parsed, _for_each(sampling_params, len(parsed)), shows_progress=use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """Reply to one conversation or to several. A sample's `message` has its reasoning, content and calls."""
        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        shared = Conversation(
            messages=messages,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        turns = [
            Turn(self.engine.intake, replace(shared, messages=history))
            for history in (messages if is_batch else [messages])
        ]
        given = _for_each(sampling_params, len(turns))
        params = [turn.sampling_params(each) for turn, each in zip(turns, given, strict=True)]
        with turns[0].blaming_tools():
            outputs = self._run([turn.prompt for turn in turns], params, shows_progress=use_tqdm)
        for turn, each, output in zip(turns, given, outputs, strict=True):
            for sample in output.outputs:
                sample.message = turn.message(sample, each)
        return outputs

    def stream(
        self,
        prompt: PromptLike | Messages,
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Delta, None, None]:
        """Yield the reply to a prompt or a conversation as it grows. Closing the generator aborts it."""
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            conversation = Conversation(
                messages=prompt, tools=tools, chat_template_kwargs=chat_template_kwargs
            )
            turn = Turn(self.engine.intake, conversation)
            parsed, sampling_params = turn.prompt, turn.sampling_params(sampling_params)
        elif tools or chat_template_kwargs:
            raise check.refuse("prompt", prompt, "messages, since tools and chat_template_kwargs need a chat")
        else:
            parsed = self.engine.intake.prompt(prompt)
        deltas: SimpleQueue[Delta | None] = SimpleQueue()
        request = self.engine.prepare(parsed, sampling_params, deltas.put)
        request.future.add_done_callback(lambda _: deltas.put(None))

        def follow() -> Generator[Delta, None, None]:
            with self._submitted([request]):
                yield from iter(deltas.get, None)
                request.future.result()

        return follow()

    def hidden_states(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        layers: Sequence[int | str] = (-1,),
        *,
        pooling: str | None = None,
        connector: Connector | None = None,
    ) -> list[Any]:
        """For each prompt a float32 array [tokens, layers, hidden], or what `connector` makes of the rows."""
        wanted = HiddenStatesParams(layers=layers, pooling=pooling, connector=connector)
        outputs = self.generate(prompts, SamplingParams(max_tokens=0, hidden_states=wanted))
        return [output.outputs[0].hidden_states for output in outputs]

    def embed(
        self,
        prompts: str | Sequence[int] | Sequence[str | Sequence[int]],
        *,
        truncate_prompt_tokens: int | None = None,
        dimensions: int | None = None,
        use_tqdm: bool = False,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """A vector for each text. One that is too long is refused, unless `truncate_prompt_tokens` is set.

        That is a number of tokens, or -1 for the model's length. `dimensions` keeps a vector's first values.
        """
        embedder = self.engine.embedder
        params = embedder.params(dimensions)
        parsed = list(embedder.prompts(_as_batch(prompts), truncate_prompt_tokens))
        outputs = self._run(parsed, [params] * len(parsed), shows_progress=use_tqdm)
        return [
            PoolingRequestOutput(
                x.request_id, x.prompt_token_ids, EmbeddingOutput(embedder.result(x, dimensions).tolist())
            )
            for x in outputs
        ]

    def score(
        self,
        query: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        truncate_prompt_tokens: int | None = None,
        instruction: str | None = None,
        use_tqdm: bool = False,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """How well each document answers the query, or its own query if there is a list of them."""
        reranker, queries, texts = self.engine.reranker, _as_batch(query), _as_batch(documents)
        params = reranker.params()
        if len(queries) not in (1, len(texts)):
            raise check.refuse("query", query, f"one text, or one for each of {len(texts)} documents")
        pairs = zip(itertools.cycle(queries), texts)
        parsed = list(reranker.prompts(pairs, truncate_prompt_tokens, instruction))
        outputs = self._run(parsed, [params] * len(parsed), shows_progress=use_tqdm)
        return [
            PoolingRequestOutput(x.request_id, x.prompt_token_ids, ScoringOutput(reranker.result(x)))
            for x in outputs
        ]

    def default_sampling_params(self, **overrides: Any) -> SamplingParams:
        """What a call without parameters uses: the model's generation_config, and no limit on length."""
        return self.engine.intake.default_params(**overrides)

    def get_tokenizer(self) -> Tokenizer:
        return self.engine.intake.need_tokenizer("get_tokenizer")

    def load_weights(self, weights: Mapping[str, Any] | Any) -> None:
        """Replace weights in place from a mapping or a PyTorch module, whose LoRA adapters are merged.

        All cached state is dropped. A bad update changes nothing.
        """
        self.engine.load_weights(weights).result()

    def stats(self) -> Stats:
        return self.engine.stats().result()

    def token_cost(self, context_length: int) -> Cost:
        return self.engine.token_cost(context_length)

    def profile(self) -> AbstractContextManager[dict[str, float]]:
        """Yields a dict that, after the block, holds the seconds spent in each kind of op."""
        return self.engine.profile()

    def close(self) -> None:
        """Stop the threads and free the memory."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self, prompts: list[Prompt], params: Sequence[SamplingParams | None], *, shows_progress: bool
    ) -> list[RequestOutput]:
        requests: list[Request] = []
        # Neighbours with the same parameters share the work of checking them.
        for _, pairs in groupby(zip(prompts, params, strict=True), lambda pair: id(pair[1])):
            neighbours, shared = zip(*pairs, strict=True)
            requests += self.engine.intake.requests(neighbours, shared[0])
        progress = show_progress("Prompts") if shows_progress else nullcontext()
        with self._submitted(requests), progress as draw:
            outputs = []
            for request in requests:
                outputs.append(request.future.result())
                if draw is not None:
                    draw(len(outputs), len(requests))
            return outputs

    @contextmanager
    def _submitted(self, requests: list[Request]) -> Iterator[None]:
        """Whatever ends the block early, Ctrl-C included, aborts the requests."""
        try:
            self.engine.submit(requests)
            yield
        except BaseException:
            self.engine.abort(requests)
            raise


def _for_each(params: Any, num_prompts: int) -> Sequence[SamplingParams | None]:
    if not isinstance(params, list | tuple):
        return [params] * num_prompts
    if len(params) != num_prompts:
        raise check.refuse(
            "sampling_params", params, f"one SamplingParams, or one for each of {num_prompts} prompts"
        )
    return params


def _as_batch(prompts: Any) -> Sequence[Any]:
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    prompts = list(prompts) if isinstance(prompts, Iterator) else prompts
    is_batch = isinstance(prompts, list | tuple) and not (prompts and isinstance(prompts[0], numbers.Number))
    return prompts if is_batch else [prompts]
