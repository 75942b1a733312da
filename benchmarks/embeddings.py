"""Times embedding in float32, from texts to vectors, beside sentence-transformers and onnxruntime."""

import argparse
import functools
import os
import tempfile
import time
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
import sentence_transformers
import tokenizers
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks.llama_cpp import note
from benchmarks.timing import median_milliseconds
from sennit import LLM, machine

MODEL, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
SHORTEST, LONGEST = 10, 250  # tokens, with the two special ones
BATCH_SIZES = (1, 8, 32)
TOLERANCE = 1e-4


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--texts", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3, help="turns for each engine")
    arguments = parser.parse_args()
    if min(vars(arguments).values()) < 1:
        parser.error("--threads, --texts and --rounds must be at least 1")
    return arguments


def make_texts(tokenizer, count):
    """Stretches of English prose, whose lengths are spread evenly and shuffled."""
    prose, rng = Path(__file__).with_name("prose.txt").read_text(), np.random.default_rng(0)
    whole = tokenizer.encode(prose, add_special_tokens=False)
    offsets, words = whole.offsets, whole.word_ids
    starts = [index for index in range(1, len(words) - LONGEST) if words[index] != words[index - 1]]
    lengths = rng.permutation(np.linspace(SHORTEST, LONGEST, count).round().astype(int)) - 2
    firsts = rng.choice(starts, count)
    return [
        prose[offsets[first][0] : offsets[first + n - 1][1]] for first, n in zip(firsts, lengths, strict=True)
    ]


def embed_with_onnxruntime(session, tokenizer, texts, batch_size):
    """Batches hold texts of nearly one length, so there is little padding."""
    rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    order, vectors = np.argsort([len(row) for row in rows]), [None] * len(rows)
    for first in range(0, len(rows), batch_size):
        batch = order[first : first + batch_size]
        lengths = np.array([len(rows[index]) for index in batch])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate([rows[index] for index in batch])
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        [hidden] = session.run(
            ["last_hidden_state"], {name: x.astype(np.int64) for name, x in inputs.items()}
        )
        for index, length, states in zip(batch, lengths, hidden, strict=True):
            total = states[:length].sum(axis=0)
            vectors[index] = total / np.linalg.norm(total)
    return vectors


def onnxruntime_settings(tokenizer, threads):
    options, settings = onnxruntime.SessionOptions(), {}
    options.intra_op_num_threads = threads
    exported = hf_hub_download(EXPORT, "onnx/model.onnx")
    with tempfile.TemporaryDirectory() as scratch:
        optimize_model(exported, "bert", opt_level=0).save_model_to_file(fused := f"{scratch}/fused.onnx")
        for name, path in (("as exported", exported), ("fused attention", fused)):
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            for size in BATCH_SIZES:
                embed = functools.partial(embed_with_onnxruntime, session, tokenizer, batch_size=size)
                settings[f"{name}, batches of {size}"] = embed
    return settings


def sentence_transformers_settings():
    model = sentence_transformers.SentenceTransformer(MODEL, device="cpu")
    return {f"batches of {size}": functools.partial(model.encode, batch_size=size) for size in BATCH_SIZES}


def fastest(settings, texts, expected):
    """The name of the setting that takes the least time. Each must give Sennit's vectors."""
    seconds = {}
    for name, embed in settings.items():
        embed(texts[:8])
        started = time.perf_counter()
        vectors = embed(texts)
        seconds[name] = time.perf_counter() - started
        note(f"{name}: {seconds[name]:.2f} s")
        if (error := np.abs(np.array(vectors) - expected).max()) > TOLERANCE:
            raise SystemExit(f"with {name}, a peer's vectors differ from Sennit's by {error:.1e}")
    return min(seconds, key=seconds.get)


def main():
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    os.environ["RAYON_NUM_THREADS"] = str(arguments.threads)  # the tokenizer's
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    texts = make_texts(tokenizer, arguments.texts)
    peers = {
        f"sentence-transformers {sentence_transformers.__version__}": sentence_transformers_settings(),
        f"onnxruntime {onnxruntime.__version__}": onnxruntime_settings(tokenizer, arguments.threads),
    }
    with LLM(MODEL, dtype="float32", threads=arguments.threads) as llm:
        outputs = llm.embed(texts)
        expected = np.array([output.outputs.embedding for output in outputs])
        calls = {("Sennit", "defaults"): llm.embed}
        for peer, settings in peers.items():
            best = fastest(settings, texts, expected)
            calls[peer, best] = settings[best]
        times = median_milliseconds(
            [functools.partial(x, texts) for x in calls.values()], arguments.rounds, 1
        )
    lengths = [len(output.prompt_token_ids) for output in outputs]
    print(f"{len(texts)} texts of {min(lengths)} to {max(lengths)} tokens, {sum(lengths):,} in all. ", end="")
    print(f"Medians of {arguments.rounds} runs.\n")
    print("| Engine | Its fastest setting | Texts a second | Sennit's ratio |\n|---|---|--:|--:|")
    for (engine, setting), milliseconds in zip(calls, times, strict=True):
        ratio = "" if engine == "Sennit" else f"{milliseconds / times[0]:.2f}"
        print(f"| {engine} | {setting} | {1000 * len(texts) / milliseconds:.1f} | {ratio} |")


if __name__ == "__main__":
    main()
