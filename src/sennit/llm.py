"""The public class."""

import numbers
import os
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Self

from sennit import validation as check
from sennit.checkpoint import Checkpoint
from sennit.engine.connectors import Connector, HiddenStatesParams
from sennit.engine.core import EngineCore, Stats
from sennit.engine.intake import Intake
from sennit.engine.loader import load_model
from sennit.engine.options import EngineOptions
from sennit.engine.outputs import Delta, RequestOutput
from sennit.engine.params import SamplingParams
from sennit.engine.proposers import Proposer
from sennit.engine.request import Prompt, Request
from sennit.engine.taps import TapPlanner
from sennit.engine.thread import EngineThread
from sennit.text import Tokenizer, end_token_ids

PromptLike = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True)
class Cost:
    """What one token needs at some context length."""

    weight_bytes: float
    sequence_bytes: float  # of cache
    flops: float  # without the output head
    head_flops: float


class LLM:
    """A loaded model. It can be called from several threads, whose requests then share steps."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        dtype: str = "auto",
        quantization: str | None = None,
        kv_cache_dtype: str = "auto",
        threads: int | None = None,
        cache_memory: int | str | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int = 64,
        max_num_batched_tokens: int = 512,
        enable_prefix_caching: bool = True,
        speculation: bool | Proposer = True,
        **other_options: Any,
    ) -> None:
        options = EngineOptions.parse(
            dtype=dtype,
            quantization=quantization,
            kv_cache_dtype=kv_cache_dtype,
            threads=threads,
            cache_memory=cache_memory,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            enable_prefix_caching=enable_prefix_caching,
            speculation=speculation,
            **other_options,
        )
        checkpoint = Checkpoint.open(model)
        stored = {} if options.load_format == "dummy" else checkpoint.tensors()
        with ThreadPoolExecutor(1) as executor:
            parsing = executor.submit(Tokenizer.load, checkpoint.folder)
            loaded = load_model(checkpoint.config, stored, options)
            tokenizer = parsing.result()

        self.vocab_size = loaded.decoder.vocab_size
        self.max_model_len = loaded.limits.max_model_len
        self.threads: int = loaded.runner.pool.threads
        self.dtype: str = loaded.weights.precision.weights.name
        self.quantization: str | None = loaded.weights.quantization
        end_tokens = frozenset(
            token for token in end_token_ids(checkpoint, tokenizer) if token < self.vocab_size
        )
        decoder = loaded.decoder
        self.num_layers, self.hidden_size = decoder.num_layers, decoder.hidden_size
        tap_planner = TapPlanner(
            loaded.cache.layout,
            loaded.limits.budget_bytes,
            options.max_num_batched_tokens,
            self.num_layers,
            self.hidden_size,
            self.dtype,
        )
        self._intake = Intake(
            tokenizer, end_tokens, checkpoint.generation_config, self.vocab_size, loaded.limits, tap_planner
        )
        self._work, self._layout = loaded.work, loaded.cache.layout
        self._engine = EngineThread(EngineCore(loaded))
        self._finalizer = weakref.finalize(self, self._engine.close)

    def generate(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """Continue one prompt or several, with no chat template. `use_tqdm` is accepted and has no effect."""
        return self._run([self._intake.prompt(prompt) for prompt in _as_batch(prompts)], sampling_params)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """Reply to one conversation or to several."""
        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        prompts = [
            self._intake.chat_prompt(
                conversation,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
            for conversation in (messages if is_batch else [messages])
        ]
        return self._run(prompts, sampling_params)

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
            parsed = self._intake.chat_prompt(prompt, tools=tools, chat_template_kwargs=chat_template_kwargs)
        elif tools or chat_template_kwargs:
            raise check.refuse("prompt", prompt, "messages, since tools and chat_template_kwargs need a chat")
        else:
            parsed = self._intake.prompt(prompt)
        deltas: SimpleQueue[Delta | None] = SimpleQueue()
        request = self._intake.request(parsed, sampling_params, deltas.put)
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

    def default_sampling_params(self, **overrides: Any) -> SamplingParams:
        """What a call without parameters uses: the model's generation_config, and no limit on length."""
        return self._intake.default_params(**overrides)

    def get_tokenizer(self) -> Tokenizer:
        return self._intake.need_tokenizer("get_tokenizer")

    def load_weights(self, weights: Mapping[str, Any] | Any) -> None:
        """Replace weights in place from a mapping or a PyTorch module, whose LoRA adapters are merged.

        All cached state is dropped. A bad update changes nothing.
        """
        self._engine.post(lambda core: core.load_weights(weights)).result()

    def stats(self) -> Stats:
        return self._engine.post(EngineCore.stats).result()

    def token_cost(self, context_length: int) -> Cost:
        work = self._work
        cache_bytes = sum(group.bytes_for(context_length) for group in self._layout.groups)
        return Cost(work.weight_bytes, cache_bytes, work.token_flops(context_length), work.head_flops)

    @contextmanager
    def profile(self) -> Iterator[dict[str, float]]:
        """Yields a dict that, after the block, holds the seconds spent in each kind of op."""
        stack = ExitStack()
        seconds = self._engine.post(lambda core: stack.enter_context(core.model.runner.profile())).result()
        try:
            yield seconds
        finally:
            self._engine.post(lambda _: stack.close()).result()

    def close(self) -> None:
        """Stop the threads and free the memory."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, prompts: list[Prompt], params: Params) -> list[RequestOutput]:
        each = params if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise check.refuse(
                "sampling_params", params, f"one SamplingParams, or one for each of {len(prompts)} prompts"
            )
        requests = [self._intake.request(*pair) for pair in zip(prompts, each, strict=True)]
        with self._submitted(requests):
            return [request.future.result() for request in requests]

    @contextmanager
    def _submitted(self, requests: list[Request]) -> Iterator[None]:
        """Whatever ends the block early, Ctrl-C included, aborts the requests."""
        try:
            self._engine.submit(requests)
            yield
        except BaseException:
            self._engine.abort(requests)
            raise


def _as_batch(prompts: Any) -> Sequence[Any]:
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    prompts = list(prompts) if isinstance(prompts, Iterator) else prompts
    is_batch = isinstance(prompts, list | tuple) and not (prompts and isinstance(prompts[0], numbers.Number))
    return prompts if is_batch else [prompts]
