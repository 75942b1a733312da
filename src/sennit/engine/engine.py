"""The one object that `LLM`, the server and the jobs drive."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from sennit.engine.core import EngineCore, Stats
from sennit.engine.encoding import EncoderCore, EncoderTapPlanner
from sennit.engine.grammars import Grammars
from sennit.engine.intake import Intake
from sennit.engine.outputs import Delta
from sennit.engine.params import SamplingParams
from sennit.engine.pooling import Embedder, Reranker, refusal_to_generate
from sennit.engine.prompts import PromptChecks
from sennit.engine.queue import Share
from sennit.engine.request import Prompt, Request
from sennit.engine.taps import TapPlanner
from sennit.engine.thread import EngineThread
from sennit.errors import GenerationError
from sennit.load.opening import open_and_load
from sennit.models.encoder import Encoder
from sennit.options import EngineOptions
from sennit.program.protocols import Backend
from sennit.text import end_token_ids


@dataclass(frozen=True)
class Cost:
    """What one token needs at some context length."""

    weight_bytes: float
    sequence_bytes: float  # of cache
    flops: float  # without the output head
    head_flops: float


class Engine:
    """A loaded model, and the thread that steps it. Any thread may call any method.

    `prepare` does all the checking, on the caller's thread, and changes nothing. Once a request has been
    submitted its future always settles: with the output, with the request's own error, with `failure`, or
    cancelled by `abort`. The engine closes when the last reference to it goes.
    """

    def __init__(self, model: str | os.PathLike[str], options: EngineOptions) -> None:
        checkpoint, loaded, tokenizer = open_and_load(model, options)
        decoder, layout = loaded.decoder, loaded.cache.layout
        self.vocab_size = decoder.vocab_size
        self.num_layers = decoder.num_layers
        self.hidden_size = decoder.hidden_size
        self.max_model_len = loaded.limits.max_model_len
        self.threads = loaded.backend.threads
        self.kernels = loaded.backend.name
        self.has_drafter = loaded.drafter is not None
        self.dtype = loaded.weights.precision.weights.name
        self.quantization = loaded.weights.quantization
        end_tokens = end_token_ids(checkpoint.end_token_settings(), tokenizer, self.vocab_size)
        is_encoder = isinstance(decoder, Encoder)
        self.intake = Intake(
            tokenizer=tokenizer,
            end_tokens=end_tokens,
            grammars=Grammars(
                self.vocab_size, end_tokens, max(loaded.weights.num_bytes, loaded.cache.budget.limit_bytes)
            ),
            generation_config=checkpoint.generation_config,
            checks=PromptChecks(self.vocab_size, loaded.limits),
            refusal_to_generate=refusal_to_generate(loaded),
            tap_planner=(EncoderTapPlanner if is_encoder else TapPlanner)(
                layout=layout,
                tracks=tuple(tap.track for tap in decoder.taps),
                num_layers=self.num_layers,
                budget_bytes=loaded.limits.budget_bytes,
                step_tokens=options.max_num_batched_tokens,
                hidden_size=self.hidden_size,
                dtype=self.dtype,
            ),
        )
        self.embedder, self.reranker = Embedder(loaded, self.intake), Reranker(loaded, self.intake)
        self._work, self._layout = loaded.work, layout
        self._thread = EngineThread((EncoderCore if is_encoder else EngineCore)(loaded))
        self._finalizer = weakref.finalize(self, self._thread.close)

    @property
    def failure(self) -> GenerationError | None:
        """Why the engine takes no more work: it was closed, or it stopped after an internal error."""
        return self._thread.failure

    def prepare(
        self, prompt: Prompt, params: SamplingParams | None, on_delta: Callable[[Delta], object] | None = None
    ) -> Request:
        """A request for a prompt from `intake`. Without `params` it has the model's defaults."""
        return self.intake.request(prompt, params, on_delta)

    def resolve_layers(self, layers: Any) -> tuple[int | str, ...]:
        """Checks layers to tap, and returns them without negative ids."""
        return self.intake.tap_planner.resolve(layers)

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue requests as one share of the engine. If it can't take them, their futures say why."""
        share = Share(requests)

        def add(core: EngineCore) -> None:
            for request in requests:
                core.add(request, share)

        def pass_on_failure(added: Future[None]) -> None:
            for request in requests if added.exception() else ():
                request.fail(added.exception())

        self._thread.post(add).add_done_callback(pass_on_failure)

    def abort(self, requests: Iterable[Request]) -> Future[None]:
        """Stop those that are unfinished, before the next step."""
        unfinished = [request for request in requests if not request.future.done()]

        def abort_all(core: EngineCore) -> None:
            for request in unfinished:
                core.abort(request)

        return self._thread.post(abort_all)

    def stats(self) -> Future[Stats]:
        return self._thread.post(EngineCore.stats)

    def backend(self) -> Future[Backend]:
        return self._thread.post(lambda core: core.model.backend)

    def end_of_step(self) -> Future[None]:
        """Done once the step that is running, if any, has delivered all its deltas."""
        return self._thread.post(lambda _: None)

    def load_weights(self, weights: Any) -> Future[None]:
        return self._thread.post(lambda core: core.load_weights(weights))

    def token_cost(self, context_length: int) -> Cost:
        work = self._work
        cache_bytes = sum(group.bytes_for(context_length) for group in self._layout.groups)
        return Cost(work.weight_bytes, cache_bytes, work.token_flops(context_length), work.head_flops)

    @contextmanager
    def profile(self) -> Iterator[dict[str, float]]:
        stack = ExitStack()
        started = self._thread.post(lambda core: stack.enter_context(core.model.executors["main"].profile()))
        seconds = started.result()
        try:
            yield seconds
        finally:
            self._thread.post(lambda _: stack.close()).result()

    def close(self) -> None:
        """Fail what is unfinished, stop the threads and free the memory."""
        self._finalizer()
        self.intake.grammars.clear()
