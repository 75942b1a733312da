import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from sennit import _native, ops
from sennit.ops import chunk_gated_delta_rule, chunk_kda, prepare_chunk_indices
from sennit.ops.runtime import shared_pool
from tests.ops import twin
from tests.support.errors import refused

H, HV, K, V = 2, 4, 19, 37
PER_TOKEN = ("q", "k", "v", "g", "beta")
ALL_STATES = {"output_final_state": True, "return_intermediate_states": True}


@pytest.fixture(autouse=True)
def one_thread():
    ops.set_threads(1)
    yield
    ops.set_threads(None)


@pytest.fixture(params=[chunk_gated_delta_rule, chunk_kda], ids=["gdn", "kda"])
def op(request):
    return request.param


def inputs(op, lengths, *, packed=True, heads=H, value_dim=V):
    normal = np.random.default_rng(0).normal
    lead = (1, sum(lengths)) if packed else (len(lengths), lengths[0])
    arrays = {
        "q": normal(size=(*lead, heads, K)),
        "k": twin.unit(normal(size=(*lead, heads, K))),
        "v": normal(size=(*lead, HV, value_dim)),
        "g": -np.exp(normal(-3, 1, (*lead, HV, K) if op is chunk_kda else (*lead, HV))),
        "beta": twin.sigmoid(normal(size=(*lead, HV))),
        "initial_state": normal(size=(len(lengths), HV, K, value_dim)),
    }
    arrays = {name: array.astype(np.float32) for name, array in arrays.items()}
    return arrays | ({"cu_seqlens": np.cumsum([0, *lengths])} if packed else {})


def expected(arrays, lengths, scale=K**-0.5, chunk_size=64):
    q, *others = (np.concatenate(arrays[name]).astype(np.float64) for name in PER_TOKEN)
    outs, finals, entering = [], [], []
    for index, (start, end) in enumerate(pairwise(np.cumsum([0, *lengths]))):
        part = (x[start:end] for x in (q * scale, *others))
        out, states = twin.delta_rule(*part, arrays["initial_state"][index])
        outs.append(out), finals.append(states[-1]), entering.extend(states[:-1:chunk_size])
    shape = arrays["v"].shape
    entering = np.reshape(entering, (shape[0], -1, *finals[0].shape))
    return np.concatenate(outs).reshape(shape), np.array(finals), entering


def assert_results(results, wanted, error=1e-5):
    for result, reference in zip(results, wanted, strict=True):
        assert_allclose(
            np.asarray(result, np.float64), np.float64(reference), error, error, False, strict=True
        )


def assert_same(results, wanted):
    for result, reference in zip(results, wanted, strict=True):
        assert_array_equal(result, reference, strict=True)


@pytest.mark.parametrize(
    ("lengths", "packed", "value_dim"),
    [([0, 70, 1, 0, 128, 0], True, V), ([67, 67], False, 150), ([1, 1, 1], False, 16), ([0, 0], True, V)],
)
@pytest.mark.parametrize("has_initial", [True, False])
def test_results_follow_the_recurrence(isa, op, lengths, packed, value_dim, has_initial):
    arrays = inputs(op, lengths, packed=packed, value_dim=value_dim)
    arrays["initial_state"] *= has_initial
    for array in arrays.values():
        array.flags.writeable = False
    given = arrays if has_initial else arrays | {"initial_state": None}
    results = op(**given, scale=0.3, chunk_size=32, **ALL_STATES)
    assert_same(op(**given, scale=0.3, output_final_state=True), results[:2])
    assert_same(op(**given, scale=0.3), (results[0], None))
    assert_results(results, expected(arrays, lengths, 0.3, 32))


@pytest.mark.parametrize(
    ("op", "options"),
    [
        (chunk_gated_delta_rule, {}),
        (chunk_gated_delta_rule, {"allow_neg_eigval": True, "dt_bias": None}),
        (chunk_kda, {}),
        (chunk_kda, {"A_log": None}),
        (chunk_kda, {"lower_bound": -7}),
        (chunk_kda, {"lower_bound": -5, "safe_gate": True}),
    ],
)
def test_fused_steps_equal_their_formulas(isa, op, options):
    arrays, rng = inputs(op, [70]), np.random.default_rng(1)
    raw = {name: rng.normal(0, 2, arrays[name].shape).astype(np.float32) for name in PER_TOKEN}
    a_log, bias = rng.standard_normal(HV, np.float32), rng.standard_normal(raw["g"].shape[2:], np.float32)
    options = {"A_log": a_log, "dt_bias": bias.ravel()} | options
    flags = dict.fromkeys(
        ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True
    )
    results = op(**arrays | raw, **options, **flags, **ALL_STATES)

    q, k, v, g, beta = (np.float64(raw[name]) for name in PER_TOKEN)
    rate = 1 if options["A_log"] is None else np.exp(a_log).reshape(HV, *[1] * (g.ndim - 3))
    g += 0 if options["dt_bias"] is None else bias
    bound = options.get("lower_bound")
    g = bound * twin.sigmoid(rate * g) if bound else -rate * np.logaddexp(0, g)
    beta = twin.sigmoid(beta) * (2 if "allow_neg_eigval" in options else 1)
    assert_results(
        results, expected(arrays | {"q": twin.unit(q), "k": twin.unit(k), "v": v, "g": g, "beta": beta}, [70])
    )


def test_tensors_give_what_transformers_fallbacks_give(isa, op):
    from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    fallback = chunk_kimi_delta_attention if op is chunk_kda else torch_chunk_gated_delta_rule
    tensors = {
        name: torch.from_numpy(x) for name, x in inputs(op, [100, 100], packed=False, heads=HV).items()
    }
    qkv = [tensors.pop(name) for name in "qkv"]
    options = tensors | {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    torch.testing.assert_close(op(*qkv, **options), fallback(*qkv, **options), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)], ids=str)
def test_half_floats_are_rounded_once_in_arrays_and_tensors(isa, op, dtype):
    arrays = inputs(op, [70, 3])
    wide = {name: arrays[name].astype(dtype).astype(np.float32) for name in PER_TOKEN}
    out, final, entering = op(**arrays | wide, **ALL_STATES)
    narrow = {name: x.astype(dtype) for name, x in wide.items()}
    assert_same(op(**arrays | narrow, **ALL_STATES), (out.astype(dtype), final, entering.astype(dtype)))
    half = getattr(torch, dtype.name)
    tensors = op(**arrays | {name: torch.tensor(x).to(half) for name, x in wide.items()}, **ALL_STATES)
    wanted = torch.tensor(out).to(half), torch.tensor(final), torch.tensor(entering).to(half)
    torch.testing.assert_close(tensors, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("g", [np.log(1e-12), -1e-12, -1e30, -np.inf])
def test_extreme_decay_stays_finite_and_right(isa, op, g):
    arrays = inputs(op, [130])
    arrays["g"][:, 5:] = g
    assert_results(op(**arrays, **ALL_STATES), expected(arrays, [130]))


def test_packed_sequences_equal_solo_ones_on_any_threads(isa, op):
    arrays = inputs(op, [500, 700, 900])
    out, final = op(**arrays, output_final_state=True)
    ops.set_threads(3)
    assert shared_pool().threads == 3

    def compare(index):
        part = slice(*arrays["cu_seqlens"][index : index + 2])
        solo = op(
            *(arrays[name][:, part] for name in PER_TOKEN), None, arrays["initial_state"][[index]], True
        )
        assert_same(solo, (out[:, part], final[[index]]))

    with ThreadPoolExecutor(3) as callers:
        list(callers.map(compare, range(3)))


def test_states_can_be_value_first_and_inputs_are_left_alone(op):
    arrays = inputs(op, [70, 3])
    out, *states = op(**arrays, **ALL_STATES)
    assert_same(arrays.values(), inputs(op, [70, 3]).values())
    arrays["initial_state"] = arrays["initial_state"].swapaxes(2, 3).copy()
    assert_same(op(**arrays, state_v_first=True, **ALL_STATES), [out, *(x.swapaxes(-1, -2) for x in states)])
    assert_same(op(**arrays, state_v_first=True), (out, None))


@pytest.mark.parametrize(
    "restride",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
        lambda x: np.flip(np.flip(x, 1).copy(), 1),
        lambda x: np.concatenate([x, x], axis=2)[:, :, : x.shape[2]],
        lambda x: np.frombuffer(b" " + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    ],
)
def test_strides_and_alignment_change_nothing(op, restride):
    arrays = inputs(op, [9], packed=False)
    assert_same(op(**{name: restride(x) for name, x in arrays.items()}), op(**arrays))


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_derived_table_equals_a_given_one(op, kind, dtype):
    arrays = inputs(op, [70, 0, 130])
    bounds = kind(arrays["cu_seqlens"].astype(dtype))
    given = kind(np.array([[0, 0], [0, 1], [2, 0], [2, 1], [2, 2]], dtype))
    derived = prepare_chunk_indices(bounds, 64)
    assert type(derived) is type(given)
    assert_same([derived, prepare_chunk_indices(bounds[:1], 64)], [given, given[:0]])
    assert_same(op(**arrays, chunk_indices=given, **ALL_STATES), op(**arrays, **ALL_STATES))


def test_the_public_table_is_the_one_that_the_kernels_work_from():
    lengths = [1, 130, 1, 64, 65, 1]
    plan, batch = _native.Plan(_native.select_kernels(), sum(lengths)), _native.Batch()
    x, out = np.zeros((2, sum(lengths), 1), np.float32)
    plan.delta_rule(x, x, x, x, x, out, x, 0, 1, 1, 1.0)
    for length in lengths:
        batch.add_sequence([0] * length, 0, [[-1]])
    plan.run(shared_pool(), batch)
    assert batch.chunk_table() == prepare_chunk_indices(np.cumsum([0, *lengths]), 64).tolist()
    assert batch.num_chunk_tables == 1


def ones(*shape):
    return np.ones(shape, np.float32)


BAD = [
    ("q is .*expected a NumPy array", {"q": [1.0]}),
    ("q holds float64", {"q": np.ones((1, 73, H, K))}),
    ("q has shape", {"q": ones(73, H, K)}),
    ("q can't be read", {"q": torch.empty(1, 73, H, K, device="meta")}),
    ("no backward pass", {"q": torch.ones(1, 73, H, K, requires_grad=True)}),
    ("k has shape", {"k": ones(1, 72, H, K)}),
    ("v has shape", {"v": ones(1, 72, HV, V)}),
    ("v has 3 heads", {"v": ones(1, 73, 3, V)}),
    ("sizes above 0", {"v": ones(1, 73, HV, 0)}),
    ("g has shape", {"g": ones(1, 73, HV, 1)}),
    ("beta has shape", {"beta": ones(1, 73, H)}),
    ("scale is nan", {"scale": np.nan}),
    ("initial_state has shape", {"initial_state": ones(1, HV, K, V)}),
    ("initial_state has shape", {"state_v_first": True}),
    ("cu_seqlens holds float32", {"cu_seqlens": ones(3)}),
    ("start at 0", {"cu_seqlens": np.array([1, 70, 73])}),
    ("start at 0", {"cu_seqlens": np.array([], np.int32)}),
    ("never fall", {"cu_seqlens": np.array([0, 80, 73])}),
    ("1 row of 74", {"cu_seqlens": np.array([0, 70, 74])}),
    ("cu_seqlens_cpu is", {"cu_seqlens_cpu": np.array([0, 3, 73])}),
    ("cu_seqlens is None", {"cu_seqlens_cpu": np.array([0, 70, 73]), "cu_seqlens": None}),
    ("2 rows of chunk_indices", {"chunk_indices": np.array([[0, 0], [0, 1]])}),
    ("3 rows of chunk_indices", {"chunk_indices": np.array([[0, 0], [1, 0], [1, 1]])}),
    ("chunk_size is 48", {"chunk_size": 48}),
    ("allow_neg_eigval", {"allow_neg_eigval": True}),
    ("A_log has shape", {"use_gate_in_kernel": True, "A_log": ones(H)}),
    ("dt_bias has shape", {"use_gate_in_kernel": True, "A_log": ones(HV), "dt_bias": ones(1)}),
    ("cp_context", {"cp_context": 1}),
    ("use_graph", {"use_graph": True}),
]


def test_bad_input_is_refused(op):
    own = [("A_log is None", {"use_gate_in_kernel": True})]
    if op is chunk_kda:
        gate = {"use_gate_in_kernel": True, "safe_gate": True}
        own = [("lower_bound", gate | {"lower_bound": bound}) for bound in (None, -6, 0, 1)]
        own.append(("expected float32", {"initial_state": np.ones((2, HV, K, V), np.float16)}))
    for cause, change in BAD + own:
        with refused(cause):
            op(**inputs(op, [70, 3]) | change)


def test_limits_are_refused():
    with refused("the limit is 1024"):
        chunk_kda(*[ones(1, 1, 1, 1025)] * 4, ones(1, 1, 1))
    with refused("chunk_size is 0"):
        prepare_chunk_indices(np.array([0, 1]), 0)
    with refused("threads is 0"):
        ops.set_threads(0)


def test_arrays_need_no_torch():
    program = (
        "import sys, numpy, sennit.ops; x = numpy.ones((1, 1, 1, 1), 'f');"
        "print(sennit.ops.chunk_kda(x, x, x, x, x[0])[0].item(), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1.0 False\n"
