"""The `rollout_func` of TRL's GRPOTrainer."""

from dataclasses import replace
from functools import partial
from typing import Any

from sennit import validation as check
from sennit.errors import InvalidArgumentError
from sennit.rollout.batches import SamplingConfig
from sennit.rollout.rollout import Rollout, parse_options

_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_CALLS_PER_STEP = 256  # call numbers set aside for a step; more calls than that run on into the next step's


class TrlRolloutFunc:
    """Builds its `Rollout` from the trainer at the first call, and syncs it when the weights may have changed."""

    def __init__(self, seed: int | None, options: dict[str, Any]) -> None:
        self.rollout: Rollout | None = None
        self._seed, self._options = seed, options
        self._model: Any = None
        self._state: Any = None  # each `train()` makes another, and may have loaded other weights
        self._versions: list[int] = []

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """One completion for each entry, since TRL has already repeated each prompt for its group."""
        # The trainer's own method, so that templates, tools and special tokens are as in its other modes.
        prompt_ids, images, _ = trainer._tokenize_prompts(prompts)
        if trainer.tools:
            # TRL asks this function for the first turn only, and samples the turns after a tool's result itself.
            trainer._generate_single_turn = partial(self._next_turn, trainer)
        token_ids, logprobs = self._sample(trainer, prompt_ids, images, is_first_turn=True)
        return {"prompt_ids": prompt_ids, "completion_ids": token_ids, "logprobs": logprobs}

    def _next_turn(
        self, trainer: Any, prompt_ids: list[list[int]], images: Any, *_: Any, **__: Any
    ) -> tuple[list[Any], list[Any], None]:
        """In place of the trainer's own method, which gives no logprobs. The last item is a sampling mask."""
        return *self._sample(trainer, prompt_ids, images, is_first_turn=False), None

    def _sample(
        self, trainer: Any, prompt_ids: list[list[int]], images: Any, *, is_first_turn: bool
    ) -> tuple[list[Any], list[Any]]:
        if images and any(images):
            raise InvalidArgumentError("a prompt holds an image; Sennit samples from text only")
        if not prompt_ids:
            return [], []
        rollout = self._synced(trainer)
        room = max(rollout.max_model_len - max(map(len, prompt_ids)), 1)
        settings = _read_settings(trainer, room)
        if not is_first_turn:  # earlier turns have used up part of the completion's length
            settings = replace(settings, max_new_tokens=min(settings.max_new_tokens, room))
        completions = rollout.complete(prompt_ids, settings)
        rollout.release_cache()  # the backward pass needs the memory more
        return [each.token_ids for each in completions], [each.logprobs for each in completions]

    def _synced(self, trainer: Any) -> Rollout:
        step = trainer.state.global_step
        # PyTorch counts writes in place. They come without a step when the best checkpoint is loaded.
        versions = [parameter._version for parameter in trainer.model.parameters()]
        if self.rollout is None or trainer.model is not self._model:
            tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
            seed = trainer.args.seed if self._seed is None else self._seed
            # A group can span processes, whose rows are all numbered from 0.
            seed = (seed + (trainer.accelerator.process_index << 32)) % 2**64
            self.rollout = Rollout(trainer.model, tokenizer, seed=seed, **self._options)
            self.rollout.step = step
        elif step != self.rollout.step or trainer.state is not self._state or versions != self._versions:
            self.rollout.sync_weights(step)
        # A run that resumes must not draw the random numbers of its first steps again.
        self.rollout.num_calls = max(self.rollout.num_calls, step * _CALLS_PER_STEP)
        self._model, self._state, self._versions = trainer.model, trainer.state, versions
        return self.rollout


def trl_rollout_func(*, seed: int | None = None, **options: Any) -> TrlRolloutFunc:
    """For `GRPOTrainer(rollout_func=...)`. The options are `Rollout`'s, and the seed defaults to the trainer's."""
    parse_options(options)  # refuse a bad one now, and not at the first step
    return TrlRolloutFunc(None if seed is None else check.integer("seed", seed, 0, 2**64 - 1), options)


def _read_settings(trainer: Any, room: int) -> SamplingConfig:
    settings = {name: getattr(trainer, name) for name in _SETTINGS}
    settings["max_new_tokens"] = trainer.max_completion_length
    for name, value in (trainer.args.generation_kwargs or {}).items():
        if name not in settings:
            raise InvalidArgumentError(
                f"generation_kwargs has {name!r}, which Sennit's rollouts lack; use {', '.join(settings)}"
            )
        settings[name] = value
    return replace(
        SamplingConfig(room), **{name: value for name, value in settings.items() if value is not None}
    )
