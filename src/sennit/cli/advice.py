"""What to use in place of a command or a flag that Sennit doesn't have."""

import difflib
from collections.abc import Collection

from sennit.cli.options import SamplingFlags
from sennit.options import ADVICE

# llama.cpp's, vLLM's and Ollama's names, under Sennit's. Those of `ADVICE` are left out.
_RENAMED = {
    "max-model-len": "c ctx-size num-ctx context-length",
    "threads": "t tb tp pp threads-batch num-thread",
    "max-tokens": "n n-predict predict num-predict max-new-tokens",
    "max-num-seqs": "np parallel num-parallel",
    "max-num-batched-tokens": "b ub batch-size ubatch-size num-batch",
    "kv-cache-dtype": "ctk ctv cache-type-k cache-type-v kv-cache-type",
    "cache-memory": "cram cache-ram",
    "prefix-cache-dir": "prompt-cache slot-save-path",
    "device": "dev",
    "draft-model": "md hfd model-draft hf-repo-draft speculative-model",
    "adapter": "lora enable-lora lora-modules",
    "chat-template": "chat-template-file",
    "temperature": "temp",
    "repetition-penalty": "repeat-penalty",
    "seed": "s",
    "stop": "r reverse-prompt",
    "system": "sys system-prompt",
    "quantization": "q quantize",
    "served-model-name": "a alias",
    "allowed-origins": "origins",
    "log-level": "v verbose lv verbosity log-disable uvicorn-log-level disable-log-requests disable-log-stats",
}
_NEEDLESS = (
    "fa flash-attn jinja mlock no-mmap cb cont-batching metrics embedding embeddings reranking rerank numa "
    "enable-auto-tool-choice tool-call-parser reasoning-parser reasoning-format task runner i cnv interactive "
    "conversation threads-http keepalive no-context-shift tokenizer-mode max-lora-rank max-logprobs"
)
_ABSENT = {
    "Sennit offloads no layers; leave it out": "ngl gpu-layers n-gpu-layers num-gpu n-cpu-moe",
    "Sennit has no TLS; put a proxy in front": "ssl-keyfile ssl-certfile ssl-key-file ssl-cert-file",
    "Sennit runs on text only; leave it out": "mmproj limit-mm-per-prompt",
    "Sennit has no such sampler; leave it out": "mirostat dry-multiplier xtc-probability typical repeat-last-n",
    "Sennit chooses how many tokens to draft; leave it out": "draft draft-max draft-min num-speculative-tokens",
    "put the key in the variable SENNIT_API_KEY": "api-key-file",
    "redirect standard error": "log-file",
    "set the variable HF_HOME": "download-dir",
    "run `sennit --version`": "version",
}
_OTHERS = {
    **dict.fromkeys(
        ("m", "model", "hf", "hf-repo", "hf-file", "model-path"), "give the model as the first argument"
    ),
    **dict.fromkeys(("p", "prompt"), "give the prompt after the model, to `sennit generate`"),
    **dict.fromkeys(("f", "file"), "pipe the file to `sennit generate MODEL -`"),
    **{name: advice for advice, names in _ABSENT.items() for name in names.split()},
    **dict.fromkeys(_NEEDLESS.split(), "Sennit needs no such setting; leave it out"),
}
_OF_ONE_COMMAND = {"workloads": ("p", "n"), "prompt-column": ("prompt",)}  # bench's, and the jobs'
_OURS = {theirs: ours for ours, names in _RENAMED.items() for theirs in names.split()}
# Ollama's and vLLM's.
OTHER_COMMANDS = {
    "run": "use `sennit chat MODEL`",
    "pull": "any command downloads the model that it is given, as in `sennit chat org/repository:Q4_K_M`",
    "show": "use `sennit info MODEL`",
    "create": "give any command the GGUF file itself, with flags for a Modelfile's settings",
    **dict.fromkeys(("list", "ls"), "use `hf cache ls`, since models are kept in Hugging Face's cache"),
    "rm": "use `hf cache rm`, since models are kept in Hugging Face's cache",
    **dict.fromkeys(
        ("ps", "stop"), "a model is loaded only while its own `sennit serve` or `sennit chat` runs"
    ),
    "complete": "use `sennit generate MODEL PROMPT`",
    "run-batch": "use `sennit batch MODEL FILE --out RESULTS`",
}


def advise(name: str, known: Collection[str], prefix: str) -> str:
    """`name` is as it was typed. `known` are the command's long flags without dashes, to write after `prefix`."""
    bare = (
        name.lstrip("-").partition(".")[0].replace("_", "-").lower()
    )  # vLLM has --speculative-config.method
    if not name.startswith("--"):
        bare = bare.rstrip("0123456789")  # as in -c4096
    for ours, names in _OF_ONE_COMMAND.items():
        if bare in names and ours in known:
            return f"use {prefix}{ours}"
    if (ours := _OURS.get(bare, bare)) in known:
        return f"use {prefix}{ours}"
    if "port" in known and ours.replace("-", "_") in SamplingFlags.__annotations__:
        return f"each request sets its own {ours.replace('-', '_')}"
    if ours in _RENAMED:
        return f"Sennit's name is {ours.replace('-', '_')}, which this command doesn't take as a flag"
    if advice := _OTHERS.get(bare) or ADVICE.get(bare.replace("-", "_")):
        words = advice.partition(", such as")[0].split()
        return " ".join(
            prefix + flag if (flag := word.replace("_", "-")) in known else word for word in words
        )
    if close := difflib.get_close_matches(bare, known, 1):
        return f"did you mean {prefix}{close[0]}?"
    return "--help lists the flags"
