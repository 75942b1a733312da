import copy
from types import SimpleNamespace

import pytest

from sennit.rollout import Rollout, trl_rollout_func
from tests.support.checkpoints import checkpoint, random_model, reference
from tests.support.errors import refused
from tests.support.rollouts import assert_logprobs_match

TEXTS = ["Count to ten.", "Why?"]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]


@pytest.fixture
def make_trainer(tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    def mean_token(completion_ids, **_):
        return [sum(ids) / len(ids) for ids in completion_ids]

    def make(rollout_func, prompts=TEXTS, peft_config=None, **settings):
        arguments = GRPOConfig(
            str(tmp_path),
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            max_steps=3,
            learning_rate=0.01,
            per_device_train_batch_size=8,
            num_generations=4,
            max_completion_length=6,
            temperature=0.9,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **settings,
        )
        return GRPOTrainer(
            copy.deepcopy(reference()),
            mean_token,
            arguments,
            Dataset.from_dict({"prompt": prompts}),
            processing_class=AutoTokenizer.from_pretrained(checkpoint()),
            peft_config=peft_config,
            rollout_func=rollout_func,
        )

    return make


@pytest.mark.parametrize("with_lora", [False, True], ids=["text", "chat and LoRA"])
def test_grpo_trains_on_samples_from_its_current_weights(with_lora, make_trainer):
    from peft import LoraConfig

    func, calls = trl_rollout_func(threads=1), []

    def checked(prompts, trainer):
        output = func(prompts, trainer)
        for row in zip(output["prompt_ids"], output["completion_ids"], output["logprobs"], strict=True):
            assert_logprobs_match(trainer.model, *row, temperature=0.9)
        calls.append((prompts, output))
        return output

    adapter = LoraConfig(target_modules="all-linear") if with_lora else None
    trainer = make_trainer(checked, CHATS if with_lora else TEXTS, adapter)
    trainer.train()
    assert (len(calls), func.rollout.step, func.rollout.cache_bytes) == (3, 2, 0)
    prompts, output = calls[-1]
    assert prompts == [prompts[0]] * 4 + [prompts[4]] * 4
    assert len({tuple(ids) for ids in output["completion_ids"]}) == 8
    assert func.rollout.stats.num_prefill_tokens == sum(len(ids) - 1 for ids in output["prompt_ids"][::4])
    assert trainer.processing_class.decode(output["prompt_ids"][0]).endswith("assistant\n") == with_lora
    with pytest.raises(AssertionError):  # so stale weights would have shown
        assert_logprobs_match(reference(), *(rows[0] for rows in output.values()), temperature=0.9)


def test_it_syncs_only_when_the_step_changes(make_trainer, monkeypatch):
    func, steps = trl_rollout_func(threads=1), []
    trainer, sync = make_trainer(func), Rollout.sync_weights
    monkeypatch.setattr(Rollout, "sync_weights", lambda self, step: (steps.append(step), sync(self, step)))
    for step in (0, 0, 1, 1, 0):
        trainer.state.global_step = step
        func(TEXTS, trainer)
    assert steps == [1, 0]
    trainer.state = copy.copy(trainer.state)  # as when training starts from a checkpoint
    func(TEXTS, trainer)
    assert steps == [1, 0, 0]


def test_weights_that_are_loaded_without_a_step_are_synced(make_trainer):
    trainer = make_trainer(func := trl_rollout_func(threads=1))
    func(TEXTS, trainer)
    trainer.model.load_state_dict(random_model(seed=1).state_dict())  # as load_best_model_at_end does
    output = func(TEXTS, trainer)
    assert_logprobs_match(trainer.model, *(rows[0] for rows in output.values()), temperature=0.9)


def test_a_resumed_run_draws_what_an_unbroken_one_does(make_trainer):
    trainer = make_trainer(unbroken := trl_rollout_func(threads=1))
    first, _ = (unbroken(TEXTS, trainer) for _ in range(2))
    trainer.state.global_step = 1
    assert first != unbroken(TEXTS, trainer) == trl_rollout_func(threads=1)(TEXTS, trainer)


def test_the_trainers_seed_repeats_and_its_processes_differ(make_trainer):
    trainer = make_trainer(trl_rollout_func())
    first, again = (trl_rollout_func(threads=1)(TEXTS, trainer) for _ in range(2))
    trainer.accelerator = SimpleNamespace(process_index=1)
    assert again == first != trl_rollout_func(threads=1)(TEXTS, trainer)


def test_generation_kwargs_apply_or_are_refused(make_trainer):
    func = trl_rollout_func(threads=1)
    trainer = make_trainer(func, generation_kwargs={"max_new_tokens": 2, "min_p": 1.0})
    assert func(TEXTS, trainer)["logprobs"] == [[0, 0], [0, 0]]
    trainer.args.generation_kwargs = {"num_beams": 2}
    with refused("generation_kwargs has 'num_beams'"):
        func(TEXTS, trainer)
    with refused("use cache_memory"):
        trl_rollout_func(gpu_memory_utilization=0.3)


def test_turns_after_a_tools_result_are_sampled_with_logprobs(make_trainer, monkeypatch):
    from trl.trainer import grpo_trainer

    def add(a: int) -> int:
        """Adds one.

        Args:
            a: A number.
        """
        return a + 1

    func, turns = trl_rollout_func(threads=1), []
    trainer, complete = make_trainer(func, CHATS), Rollout.complete
    # The tiny model calls no tool by itself, so each of its first turns is read as a call.
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    trainer.tools, trainer._tokenizer.response_schema = [add], {}
    trainer.max_completion_length, trainer.args.generation_kwargs = 100, {"max_new_tokens": 3}
    trainer._sync_tool_dicts, trainer._async_tool_dicts = [{"add": add}] * 8, [{}] * 8

    def parse(*_, **__):
        return {"role": "assistant", "content": "", **({"tool_calls": [call]} if len(turns) % 2 else {})}

    def watched(self, prompt_ids, settings):
        turns.append((prompt_ids, completions := complete(self, prompt_ids, settings)))
        assert_logprobs_match(
            trainer.model, prompt_ids[0], completions[0].token_ids, completions[0].logprobs, temperature=0.9
        )
        return completions

    monkeypatch.setattr(grpo_trainer, "parse_response", parse)
    monkeypatch.setattr(trainer, "_get_tool_suffix_ids", lambda *_, **__: list(b" = 2"))
    monkeypatch.setattr(Rollout, "complete", watched)
    trainer.train()
    assert len(turns) == 6 and all(
        bytes(ids[-4:]) == b" = 2" for prompts, _ in turns[1::2] for ids in prompts
    )
