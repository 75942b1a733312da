"""/v1/completions"""

from sennit.engine.connectors import HiddenStatesParams
from sennit.engine.engine import Engine
from sennit.engine.outputs import Delta, LogprobRow
from sennit.engine.request import Prompt, Request
from sennit.server.bodies import CompletionBody
from sennit.server.choices import ChoicesCall
from sennit.server.logprobs import Offsets, legacy_logprobs, ranked_logprobs
from sennit.server.prompts import as_batch, completion_prompt
from sennit.server.settings import Settings
from sennit.server.wire import Json


class CompletionCall(ChoicesCall):
    _ID_PREFIX = "cmpl"
    _OBJECT = _CHUNK_OBJECT = "text_completion"
    _body: CompletionBody

    def __init__(
        self, engine: Engine, settings: Settings, body: CompletionBody, taps: HiddenStatesParams | None
    ) -> None:
        super().__init__(engine, settings, body, taps)
        self._offsets: dict[int, Offsets] = {}  # of the choices that have begun
        self._num_top = (body.n_probs or None) if body.logprobs is None else body.logprobs
        counts = [x for x in (body.prompt_logprobs, self._num_top if body.echo else None) if x is not None]
        params = self._params(
            max_tokens=body.max_tokens, logprobs=self._num_top, prompt_logprobs=max(counts, default=None)
        )
        prompts = self._collect(
            completion_prompt(engine.intake, body, given) for given in as_batch(body.prompt)
        )
        self._add_requests(prompts, params, repeats_prompt=body.echo or body.return_token_ids)

    def _choice(self, index: int, request: Request, delta: Delta) -> Json | None:
        body, prompt = self._body, request.prompt
        if is_first := index not in self._offsets:
            self._offsets[index] = Offsets(self._engine.intake.tokenizer, body.skip_special_tokens)
        echoes = is_first and body.echo
        echo = self._text_of(prompt) if echoes else ""
        choice = {"index": index, "text": echo + delta.text, "logprobs": None, **self._ending(request, delta)}
        choice |= dict.fromkeys(("prompt_logprobs", "prompt_token_ids", "token_ids"))  # vLLM always has them
        if self._num_top is not None:
            tokens: list[int] = []
            rows: list[LogprobRow | None] = []
            offsets: list[int] = []
            if echoes:
                tokens, rows = prompt.token_ids, request.output.prompt_logprobs or []
                offsets = self._offsets[index].of_prompt(tokens, echo)
            choice["logprobs"] = legacy_logprobs(
                self._speller,
                tokens + delta.token_ids,
                [*rows, *(delta.logprobs or ())],
                offsets + self._offsets[index].of_reply(delta.token_ids),
            )
        elif not (choice["text"] or delta.finish_reason or body.return_token_ids):
            return None
        if body.return_token_ids:
            choice["prompt_token_ids"] = prompt.token_ids if is_first else None
            choice["token_ids"] = delta.token_ids
        if body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = ranked_logprobs(request.output.prompt_logprobs or [])
        return choice

    def _text_of(self, prompt: Prompt) -> str:
        tokenizer = self._engine.intake.tokenizer
        if prompt.text is not None or tokenizer is None:
            return prompt.text or ""
        return tokenizer.decode(prompt.token_ids, skip_special_tokens=False)
