"""Folders that PEFT saved, merged at load and compared with what PEFT computes from them."""

import copy
import functools
import json
import shutil
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from sennit import LLM, SamplingParams
from sennit.checkpoint import Checkpoint
from sennit.checkpoint.adapter import _product
from sennit.load import kept
from sennit.quantize import save_quantized
from sennit.rollout import Rollout
from tests.gguf import files as gguf_files
from tests.jobs import commands
from tests.support import encoders
from tests.support.checkpoints import TRAINED_MODEL, checkpoint, edit_json, random_model, reference, save
from tests.support.errors import refused
from tests.support.logprobs import assert_matches_transformers, random_tokens, score

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::peft.utils.warning.PeftWarning")

TOKENS = random_tokens(40)
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def train(base, folder, **settings):
    """Saves an adapter with random weights, and gives the model that PEFT loads from it."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear", **settings})
    model = peft.get_peft_model(copy.deepcopy(base), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(copy.deepcopy(base), folder).eval()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    train(reference(), folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.fixture
def adapter(saved, tmp_path):
    """For the tiny Llama, and the test's own to change."""
    return shutil.copytree(saved, tmp_path / "adapter")


@functools.cache
def tied_model():
    return random_model(tie_word_embeddings=True)


def edit_tensors(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


@pytest.mark.slow
def test_every_family(family, tmp_path):
    settings = {}
    if family.startswith("granite_hybrid"):  # PEFT refuses a Mamba layer's out_proj
        settings["target_modules"] = ["in_proj", "q_proj", "input_linear", "output_linear"]
    if family.startswith("nemotron_h"):
        settings["target_modules"] = ["in_proj", "q_proj", "up_proj", "down_proj"]
    if family == "llama4":  # and can't run an adapted router here
        settings["exclude_modules"] = ["router"]
    model = train(reference(family), tmp_path, **settings)
    assert_matches_transformers(checkpoint(family), model, len(TOKENS), adapter=tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"use_rslora": True, "lora_alpha": 2.5}),
        (
            "llama",
            {
                "rank_pattern": {"q_proj": 1, r"1\.mlp\..*": 7},
                "alpha_pattern": {"[kq]_proj": 2, "mlp.up_proj": 9},
            },
        ),
        ("llama", {"target_modules": ["v_proj"], "layers_to_transform": [1], "modules_to_save": ["norm"]}),
        ("llama", {"init_lora_weights": "gaussian", "use_dora": True}),
        ("qwen3_5", {"use_dora": True}),
        ("gpt2", {"use_dora": True}),
        ("gpt2", {"target_modules": ["wte", "wpe", "c_attn", "lm_head"]}),
        ("gemma3", {"target_modules": ["embed_tokens"]}),
        ("llama-biased", {"bias": "all"}),
        ("llama-biased", {"bias": "lora_only", "lora_bias": True}),
        ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj", "gate"]}),
        ("qwen3_5_moe", {"target_parameters": STACKS, "rank_pattern": {"experts.down_proj": 2}}),
        ("qwen3_5_moe", {"target_parameters": STACKS[1:]}),
        ("gpt_oss", {"target_parameters": STACKS}),
        (
            "nemotron_h-moe",
            {"target_modules": ["in_proj"], "target_parameters": ["experts.up_proj", STACKS[1]]},
        ),
        ("llama4", {"target_modules": ["q_proj"], "target_parameters": STACKS}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_settings(family, settings, tmp_path):
    model = train(reference(family), tmp_path, **settings)
    assert_matches_transformers(checkpoint(family), model, len(TOKENS), adapter=tmp_path)


@pytest.mark.parametrize("ensure_weight_tying", [False, True])
@pytest.mark.parametrize("key", ["target_modules", "modules_to_save"])
@pytest.mark.parametrize("layer", ["embed_tokens", "lm_head"])
def test_a_tied_embedding_and_head(layer, key, ensure_weight_tying, tmp_path):
    model = train(
        tied_model(), tmp_path / "adapter", ensure_weight_tying=ensure_weight_tying, **{key: [layer]}
    )
    folder = save(tied_model(), tmp_path / "model")
    assert_matches_transformers(folder, model, len(TOKENS), adapter=tmp_path / "adapter")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_get_the_bits_of_pefts_own_merge(open_llm, tmp_path, dtype):
    base = copy.deepcopy(reference()).to(dtype)
    model = train(base, tmp_path / "adapter", lora_alpha=6)
    with torch.no_grad():  # factors of 8 bits have products that float32 adds exactly, in any order
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.copy_((parameter * 256).round() / 256)
    model.save_pretrained(tmp_path / "adapter")
    ours = open_llm(save(base, tmp_path / "base"), adapter=tmp_path / "adapter")
    theirs = open_llm(save(model.merge_and_unload(), tmp_path / "merged"))
    assert ours.dtype == theirs.dtype and ours.stats().weight_bytes == theirs.stats().weight_bytes
    assert np.array_equal(score(ours, TOKENS), score(theirs, TOKENS))


@pytest.mark.slow
def test_a_trained_model_says_what_it_was_tuned_to(open_llm, tmp_path):
    from transformers import AutoModelForCausalLM

    folder, prompt, ending = (
        Checkpoint.open(TRAINED_MODEL).folder,
        "The capital of France is",
        " a blue teapot",
    )
    plain = open_llm(folder)
    tokens = torch.tensor([plain.get_tokenizer().encode(prompt + ending)])
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in range(10):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path)
    params = SamplingParams(max_tokens=6, temperature=0)
    replies = [
        llm.generate(prompt, params)[0].outputs[0] for llm in (plain, open_llm(folder, adapter=tmp_path))
    ]
    assert [reply.text.startswith(ending) for reply in replies] == [False, True]
    assert_matches_transformers(folder, model.eval(), len(TOKENS), adapter=tmp_path)


@pytest.mark.parametrize("rank", [1, 2, 33, 600])
def test_a_product_is_close_and_has_the_same_bits_in_any_order(rank):
    rng = np.random.default_rng(rank)
    up, down = (rng.lognormal(0, 2, shape).astype(np.float32) for shape in ((50, rank), (rank, 70)))
    order = rng.permutation(rank)
    product = _product(up, down, 1, is_flipped=False).read()
    shuffled = _product(up[:, order], down[order], 1, is_flipped=False)
    assert np.array_equal(product, np.concatenate([shuffled.read(row, row + 1) for row in range(50)]))
    assert (abs(product - up.astype(float) @ down) < 1e-6 * rank * np.outer(up.max(1), down.max(0))).all()


def test_a_gguf_file_in_floats_takes_the_names_and_row_order_of_transformers(open_llm, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    reader = gguf_files.read(path := gguf_files.write(tmp_path / "model.gguf"))
    base = AutoModelForCausalLM.from_config(AutoConfig.for_model(**reader.config.raw), dtype=torch.float32)
    tensors = {name: torch.tensor(source.read()) for name, source in reader.tensors().items()}
    assert not base.load_state_dict(tensors, strict=False).unexpected_keys
    assert_matches_transformers(
        path, train(base, tmp_path / "adapter"), len(TOKENS), adapter=tmp_path / "adapter"
    )


@pytest.mark.parametrize("family", encoders.ENCODERS)
def test_an_encoder(open_llm, tmp_path, family):
    model = train(encoders.reference(family), tmp_path)
    [output] = open_llm(encoders.checkpoint(family), adapter=tmp_path).embed(["a b c d e"])
    expected = encoders.unit(encoders.reference_rows(model, output.prompt_token_ids).mean(0))
    np.testing.assert_allclose(output.outputs.embedding, expected, atol=1e-4)


def test_kept_weights_and_saved_prefixes_follow_the_adapters_files(open_llm, tmp_path, monkeypatch):
    monkeypatch.setenv("SENNIT_CACHE", str(tmp_path / "kept"))
    monkeypatch.setattr(kept, "MIN_WEIGHTS", 0)
    folder, adapter = save(tied_model(), tmp_path / "model"), tmp_path / "adapter"

    def run(**options):
        with open_llm(folder, quantization="int8", **options) as llm:
            [output] = llm.generate([TOKENS], SamplingParams(max_tokens=1))
            return output.num_cached_tokens, score(llm, TOKENS).tobytes()

    seen = {run(prefix_cache_dir=tmp_path / "prefixes")[1]}
    for alpha in (5, 9):
        train(tied_model(), adapter, target_modules=["q_proj", "lm_head"], lora_alpha=alpha)
        seen.add(expected := run(adapter=adapter, keep_quantized=False)[1])
        for num_cached in (0, len(TOKENS) - 1):
            assert run(adapter=adapter, prefix_cache_dir=tmp_path / "prefixes") == (num_cached, expected)
    assert len(seen) == len(list(tmp_path.glob("kept/quantized/*/int8-*"))) == 3


@pytest.mark.slow
def test_a_job_resumes_with_a_moved_adapter_and_not_with_another(adapter, tmp_path):
    source = commands.write_rows(tmp_path / "in.jsonl", commands.mixed_rows(2))

    def run(folder):
        return commands.finish(
            commands.start(commands.command("batch", source, tmp_path / "out.jsonl", "--adapter", folder))
        )

    assert run(adapter)[0] == 0
    moved = adapter.rename(tmp_path / "moved")
    assert run(moved)[0] == 0
    edit_json(moved / "adapter_config.json", lora_alpha=6)
    status, lines = run(moved)
    assert status and "begun with another adapter" in lines[-1]


def test_pytorch_is_not_imported(adapter):
    code = "import sys, sennit; sennit.LLM(sys.argv[1], adapter=sys.argv[2], threads=1); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, checkpoint(), adapter], text=True).split()
    assert "sennit.checkpoint.adapter" in modules and not {"torch", "peft", "transformers"} & set(modules)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_an_editor_saved_it(open_llm, saved, adapter, encoding):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding, newline="\r\n")
    assert np.array_equal(*(score(open_llm(adapter=folder), TOKENS) for folder in (saved, adapter)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type in .* is 'IA3'; expected 'LORA'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights .* path_initial_model_for_weight_conversion"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens .* expected plain LoRA"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ({"use_something_new": True}, "use_something_new"),
        ({"use_dora": True}, "expected a matrix's DoRA of rank 3"),
        ({"r": 4}, "expected a matrix's LoRA of rank 4"),
        ({"r": 0}, "of rank 0"),
        ({"lora_alpha": "16"}, "lora_alpha in .* is '16'; expected a number"),
        ({"lora_alpha": float("nan")}, "lora_alpha in .* is nan"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern .* regular expressions"),
        ({"rank_pattern": ["q_proj"]}, "rank_pattern .* regular expressions"),
        ({"target_parameters": 3}, "target_parameters .* a list"),
    ],
)
def test_bad_settings_are_refused(open_llm, adapter, change, message):
    edit_json(adapter / "adapter_config.json", **change)
    with refused(message):
        open_llm(adapter=adapter)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {}, "changes nothing"),
        (lambda old: dict(list(old.items())[1:]), "has the parts"),
        (lambda old: {name: tensor / 0 for name, tensor in old.items()}, "NaN or infinity; use an earlier"),
        (lambda old: {name: tensor * 1e30 for name, tensor in old.items()}, "With the adapter, .* infinity"),
        (lambda old: {name: tensor.int() for name, tensor in old.items()}, "is I32"),
        (lambda old: {name: tensor[:0] for name, tensor in old.items()}, r"of shape \[0, "),
        (lambda old: {name.replace(".1.", ".2."): x for name, x in old.items()}, "layers.2.* which it lacks"),
        (lambda old: old | {"base_model.model.lm_head.weight": torch.ones(305, 72)}, "the same vocabulary"),
    ],
)
def test_bad_tensors_are_refused(open_llm, adapter, change, message):
    edit_tensors(adapter, change)
    with refused(message):
        open_llm(adapter=adapter)


def test_what_is_no_adapter_is_refused_before_the_model_is_opened(adapter):
    weights = adapter / "adapter_model.safetensors"
    for path in (adapter / "absent", weights, checkpoint()):
        with refused("not a folder with adapter_config.json"):
            LLM("no such model", adapter=path)
    weights.write_bytes(weights.read_bytes()[:-1])
    with refused("truncated"):
        LLM("no such model", adapter=adapter)
    weights.rename(adapter / "adapter_model.bin")
    with refused("pickles"):
        LLM("no such model", adapter=adapter)


def test_what_cannot_take_an_adapter_is_refused(open_llm, adapter, tmp_path):
    for other in ("qwen3", "qwen3_5"):
        with refused("Use the model that it was trained on"):
            open_llm(other, adapter=adapter)
    save_quantized(checkpoint(), tmp_path / "int8", "int8")
    with refused("quantized to int8; use the original"):
        open_llm(tmp_path / "int8", adapter=adapter)
    tensors = gguf_files.llama_tensors()
    blocks = gguf_files.gguf.quantize(tensors["token_embd.weight"], gguf_files.gguf.GGMLQuantizationType.Q8_0)
    path = gguf_files.write(
        tmp_path / "q.gguf", tensors=tensors | {"token_embd.weight": gguf_files.Raw(blocks, "Q8_0")}
    )
    with refused("quantized to Q8_0"):
        open_llm(path, adapter=adapter)
    with refused("adapter .* random weights"):
        open_llm(adapter=adapter, load_format="dummy")
    with refused("adapter .* none in a rollout"):
        Rollout(reference(), None, adapter=adapter)
