"""The public class."""

import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from sennit import validation as check
from sennit.cache.static import StaticCache
from sennit.checkpoint import Config
from sennit.checkpoint.live import Module, gpu_of, is_module, live_tensors, unwrap
from sennit.engine.prompts import PromptChecks
from sennit.engine.request import make_sampler
from sennit.errors import GenerationError, InvalidArgumentError
from sennit.load.loader import LoadedModel, load_model
from sennit.options import EngineOptions
from sennit.program.limits import MAX_STEP_TOKENS
from sennit.rollout.batches import PaddedPrompts, deepspeed_types, read_sampling
from sennit.rollout.waves import Completion, RolloutStats, Waves
from sennit.text import end_token_ids


class Rollout:
    """Samples from a packed copy of a transformers module's weights, which `sync_weights` refreshes.

    It has the methods of DeepSpeed's `RolloutEngine`. The options are those of `LLM`, and the device is by
    default the module's.
    """

    name = "sennit"

    def __init__(self, model: Module, tokenizer: Any, *, seed: int | None = None, **options: Any) -> None:
        if is_module(model) and (gpu := gpu_of(model)):
            options = {"device": gpu, **options}
        parsed = parse_options(options)
        if not is_module(model) or not hasattr(unwrap(model), "config"):
            raise check.refuse("model", model, "a transformers model, or a PEFT or DeepSpeed wrapper of one")
        if not (hasattr(tokenizer, "pad_token_id") and hasattr(tokenizer, "eos_token_id")):
            raise check.refuse("tokenizer", tokenizer, "one with pad_token_id and eos_token_id")
        self.seed = secrets.randbits(64) if seed is None else check.integer("seed", seed, 0, 2**64 - 1)
        self.num_calls = 0  # that returned samples; set it to repeat a call or to resume a run
        self.step: int | None = None  # as given to the latest sync
        self.stats = RolloutStats()  # of the latest call
        self._module, self._tokenizer = model, tokenizer
        self._lock = threading.Lock()
        self._is_half_synced = False
        self._model: LoadedModel | None = _load(model, parsed)
        self.dtype: str = self._model.weights.precision.weights.name
        self.max_model_len = self._model.limits.max_model_len
        if (deepspeed := deepspeed_types()) is not None:
            deepspeed.RolloutEngine.register(Rollout)

    def generate(self, request: Any, sampling: Any) -> Any:
        """From a `RolloutRequest` and a `SamplingConfig`, DeepSpeed's or Sennit's, to a `RolloutBatch`."""
        padded, tokenizer = PaddedPrompts(request), self._tokenizer
        pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        if pad_id is None:
            raise InvalidArgumentError(
                "the tokenizer has neither a pad_token_id nor an eos_token_id; set one"
            )
        return padded.batch(self.complete(padded.prompts, sampling), pad_id)

    def complete(self, prompts: Sequence[Sequence[int]], sampling: Any) -> list[Completion]:
        """The same as `generate`, on lists of token ids with no padding."""
        params, max_rows = read_sampling(sampling)
        max_new_tokens = int(sampling.max_new_tokens)
        seed = check.integer("seed", self.seed, 0, 2**64 - 1)
        with self._open() as model:
            rows = [row for row in _check_prompts(prompts, max_new_tokens, model) for _ in range(params.n)]
            waves = Waves(model, rows, max_new_tokens, min(max_rows or len(rows), model.options.max_num_seqs))
            if self._is_half_synced:
                self._sync(model)
            end_tokens = self._end_tokens(model.decoder.vocab_size)
            first_index = check.integer("num_calls", self.num_calls, 0, 2**32 - 1) << 32
            completions = waves.run(
                lambda row: make_sampler(
                    params,
                    rows[row],
                    num_prompt_tokens=len(rows[row]),
                    seed=seed,
                    sample_index=first_index + row,
                    end_tokens=end_tokens,
                )
            )
            self.num_calls += 1
            self.stats = waves.stats
            return completions

    def sync_weights(self, step: int | None = None) -> None:
        """Read the module's weights again, with its LoRA adapters merged. A bad update changes nothing."""
        with self._open() as model:
            self._sync(model)
            self.step = step

    @property
    def cache_bytes(self) -> int:
        """The memory that the cache has committed now."""
        return 0 if self._model is None else self._model.cache.budget.committed_bytes

    def release_cache(self) -> None:
        """Give the cache's memory back to the system. The next call takes what it needs again."""
        with self._open() as model:
            StaticCache(model.cache).release()

    def shutdown(self) -> None:
        """Stop the threads, free the memory and let go of the module."""
        with self._lock:
            self._model = self._module = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    @contextmanager
    def _open(self) -> Iterator[LoadedModel]:
        with self._lock:
            if self._model is None:
                raise GenerationError("this Rollout has been shut down; create another")
            yield self._model

    def _sync(self, model: LoadedModel) -> None:
        tensors = model.checked_update(self._module)
        self._is_half_synced = True  # Ctrl-C can land between two tensors
        model.update(tensors)
        self._is_half_synced = False

    def _end_tokens(self, vocab_size: int) -> frozenset[int]:
        """Read at each call, since trainers add to them after the model is built."""
        listed = getattr(getattr(unwrap(self._module), "generation_config", None), "eos_token_id", None)
        return end_token_ids({"the model's generation_config": listed}, self._tokenizer, vocab_size)


def parse_options(options: dict[str, Any]) -> EngineOptions:
    for name in ("speculation", "draft_model", "prefix_cache_dir", "adapter"):
        if options.get(name):
            raise check.refuse(name, options[name], "none in a rollout; leave it out")
    return EngineOptions.parse(**{"max_num_seqs": MAX_STEP_TOKENS, **options, "speculation": False})


def _load(module: Module, options: EngineOptions) -> LoadedModel:
    # With "auto" the tensors' types choose the engine's, so adapters must not widen them.
    tensors = live_tensors(module, widen=options.dtype != "auto")
    # The module knows better than its config, which names the class that was saved and may still say "tied"
    # after an adapter on the embedding or the head has parted the two.
    config = unwrap(module).config.to_dict() | {"architectures": None}
    if head := next((source for name, source in tensors.items() if name.endswith("lm_head.weight")), None):
        config["tie_word_embeddings"] = sum(source is head for source in tensors.values()) > 1
    model = load_model(Config(config), tensors, options)
    model.weights.check_values(model.decoder.canonical(tensors), "expected finite weights")
    return model


def _check_prompts(prompts: Any, max_new_tokens: int, model: LoadedModel) -> list[list[int]]:
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if not isinstance(prompts, list | tuple) or not prompts:
        raise check.refuse("prompts", prompts, "a list of at least one prompt")
    checks, checked = PromptChecks(model.decoder.vocab_size, model.limits), []
    for index, prompt in enumerate(prompts):
        name = f"prompt {index}"
        tokens = checks.token_ids(prompt, name)
        checks.require_room(
            len(tokens),
            max_new_tokens,
            f"max_new_tokens={max_new_tokens}",
            name,
            "shorten it or lower max_new_tokens",
        )
        checked.append(tokens)
    return checked
