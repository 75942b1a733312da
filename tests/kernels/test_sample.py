import numpy as np
import pytest

from sennit._native import Batch, Plan, Sampler
from tests.kernels.rig import assert_close, assert_same_bits, batch_of, buffer, pool_of, read, zeros

PROMPT, REPLY = [0, 1, 1], [1, 2, 2, 2, 5]


def run_head(kernels, logits, batch, threads=1):
    """Row i of `logits` belongs to token i of the batch. The head takes 7 outputs at a time."""
    plan, gathered = Plan(kernels, len(logits)), zeros(7, logits.shape[1])
    plan.begin_head(7)
    plan.gather_outputs(logits, gathered)
    plan.sample(gathered)
    plan.run(pool_of(threads), batch)
    return batch.output_tokens()


def draw(kernels, logits, samplers, threads=1, **outputs):
    """Each sampler's next token after PROMPT and REPLY."""
    batch = Batch()
    for sampler in samplers:
        batch_of(PROMPT + REPLY).sample(sampler)  # shows it the history
        batch.add_sequence(REPLY[-1:], len(PROMPT + REPLY) - 1, [])
        batch.sample(sampler, **outputs)
    return run_head(kernels, buffer(np.tile(logits, (len(samplers), 1))), batch, threads)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def distribution(logits, temperature, min_p=0, top_k=0, top_p=1, min_tokens=0, end_tokens=(), **settings):
    """The logprobs that a sampler with these settings draws from."""
    logits = logits.astype(np.float64)
    logits[settings.get("bias_tokens", [])] += settings.get("bias_values", 0)
    if len(REPLY) < min_tokens:
        logits[end_tokens] = -np.inf
    seen, counts = np.unique(PROMPT + REPLY), np.bincount(REPLY, minlength=len(logits))
    logits[seen] /= settings.get("repetition_penalty", 1) ** np.sign(logits[seen])
    logits -= settings.get("frequency_penalty", 0) * counts + settings.get("presence_penalty", 0) * (
        counts > 0
    )
    logits /= temperature
    logits[np.exp(logits - logits.max()) < min_p] = -np.inf
    if top_k:
        logits[logits < np.sort(logits)[-top_k]] = -np.inf
    if top_p < 1:
        descending = np.sort(logits)[::-1]
        logits[
            logits < descending[np.searchsorted(np.exp(log_softmax(descending)).cumsum(), top_p)]
        ] = -np.inf
    return log_softmax(logits)


SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_k": 1},
    {"temperature": 2.0, "top_k": 9},
    {"temperature": 1.0, "top_p": 0.7},
    {"temperature": 1.0, "top_p": 1e-6},
    {"temperature": 0.8, "min_p": 0.05},
    {"temperature": 1.3, "min_p": 0.01, "top_k": 12, "top_p": 0.9},
    {"temperature": 1.0, "repetition_penalty": 1.7, "presence_penalty": 0.4, "frequency_penalty": -0.3},
    {"temperature": 1.0, "bias_tokens": [2, 7], "bias_values": [3.0, -np.inf], "repetition_penalty": 2.0},
    {"temperature": 1.0, "min_tokens": 5, "end_tokens": [3, 4]},
    {"temperature": 1.0, "min_tokens": 6, "end_tokens": [3, 4]},
]


@pytest.mark.parametrize("vocab_size", [13, 4099])
@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: "-".join(settings))
def test_filters_and_penalties_give_the_defined_distribution(kernels, rng, settings, vocab_size):
    logits = rng.normal(0, 2, vocab_size).astype(np.float32)
    outputs = {"logprobs": zeros(1, 1 + vocab_size), "ids": zeros(1, 2, np.int32)}
    for processed, expected in [(True, distribution(logits, **settings)), (False, distribution(logits, 1))]:
        [token] = draw(
            kernels, logits, [Sampler(PROMPT, processed_logprobs=processed, **settings)], **outputs
        )
        assert_close(outputs["logprobs"][0], [expected[token], *expected])


@pytest.mark.parametrize("key", ["seed", "sample_index", "position"])
@pytest.mark.parametrize("filters", [{}, {"top_k": 20, "top_p": 0.9}], ids=["all", "filtered"])
def test_draws_follow_the_distribution(kernels, rng, key, filters):
    logits, count = rng.normal(0, 2, 601).astype(np.float32), 4000
    if key == "position":
        batch = batch_of([0] * count)
        batch.sample(Sampler([0], 1.0, **filters), count)
        tokens = run_head(kernels, buffer(np.tile(logits, (count, 1))), batch)
    else:
        tokens = draw(kernels, logits, [Sampler(PROMPT, 1.0, **filters, **{key: i}) for i in range(count)])
    probabilities = np.exp(distribution(logits, 1.0, **filters))
    assert probabilities[tokens].all()
    distance = np.abs((np.bincount(tokens, minlength=601) / count - probabilities).cumsum()).max()
    assert distance < 1.95 / count**0.5  # Kolmogorov's bound at the 0.1% level


def test_a_draw_is_the_same_whatever_the_batch_and_threads(kernels, rng):
    logits = rng.normal(size=777)
    samplers = [Sampler(PROMPT, 1.0, top_p=0.9, seed=seed) for seed in range(20)]
    alone = [draw(kernels, logits, [sampler])[0] for sampler in samplers]
    assert draw(kernels, logits, samplers, threads=3) == alone
    assert len(set(alone)) > 10


@pytest.mark.parametrize("settings", [{"temperature": 0.0}, *SETTINGS], ids=str)
def test_threads_that_share_a_row_give_the_bits_of_one(kernels, rng, settings):
    logits = 3 * rng.normal(size=20_003)
    logits[5000:9000] = -np.inf

    def result(threads, processed):
        logprobs, ids = np.empty(6, np.float32), np.empty(7, np.int32)
        sampler = Sampler(PROMPT, seed=7, processed_logprobs=processed, **settings)
        draw(kernels, logits, [sampler], threads, logprobs=logprobs, ids=ids)
        return logprobs.tobytes(), ids.tolist()

    for processed in (False, True):
        assert result(3, processed) == result(1, processed)


def test_greedy_takes_the_first_of_the_best_allowed_tokens(kernels):
    logits = np.full(70, -5.0)
    logits[[9, 40, 69]] = -1
    assert draw(kernels, logits, [Sampler(PROMPT)]) == [9]
    for words, expected in [
        ([1, 1 << 8, -1], 40),
        ([0, 0, -1], 69),
        ([0, -(2**31), 0], 63),
        ([0, 0, 0], None),
    ]:
        assert draw(kernels, logits, [Sampler(PROMPT)], allowed=np.array(words, np.int32)) == [expected]


@pytest.mark.parametrize("temperature", [1e-45, 1e-38, 1e-30, 1e-5])
def test_a_tiny_temperature_is_greedy(kernels, rng, temperature):
    logits = rng.normal(0, 10, 50)
    assert draw(kernels, logits, [Sampler(PROMPT, temperature)]) == [logits.argmax()]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_broken_logits_give_no_token(kernels, temperature, value):
    for place in (0, 17, 36):
        assert draw(kernels, np.where(np.arange(37) == place, value, 0), [Sampler(PROMPT, temperature)]) == [
            None
        ]


@pytest.mark.parametrize("vocab_size", [5, 1031])
def test_scoring_reports_logprob_rank_and_top_tokens(kernels, rng, vocab_size):
    logits = buffer(rng.normal(0, 3, (20, vocab_size)).round())  # with ties
    targets = rng.integers(vocab_size, size=(17, 1))
    results = []
    for threads in (1, 3):
        batch, logprobs, ids = batch_of([0] * 20), zeros(17, 6), zeros(17, 7, np.int32)
        batch.score(3, targets.ravel().tolist(), logprobs, ids)
        run_head(kernels, logits, batch, threads)
        results.append(logprobs)
    expected = log_softmax(read(logits[3:]))
    top = np.argsort(-expected, kind="stable")[:, :5]
    ranks = 1 + (expected > np.take_along_axis(expected, targets, 1)).sum(1, keepdims=True)
    np.testing.assert_array_equal(ids, np.hstack([targets, ranks, top]))
    assert_close(logprobs, np.take_along_axis(expected, np.hstack([targets, top]), 1))
    assert_same_bits(*results)
