"""Runs llama.cpp's converter on random checkpoints: converter.py SOURCE, with a JSON list of jobs as input.

It has a process of its own because llama.cpp brings its own version of the gguf package.
"""

import json
import sys
from pathlib import Path


def main():
    source = Path(sys.argv[1])
    sys.path[:1] = [str(source), str(source / "gguf-py")]
    import conversion
    import gguf
    from conversion.base import TextModel

    for folder, options in json.load(sys.stdin):
        folder = Path(folder)
        [architecture] = json.loads((folder / "config.json").read_text())["architectures"]
        model_class = conversion.get_model_class(architecture)
        # The tiny tokenizer is byte-level for every decoder, and has no checksum that the converter knows.
        if not options.pop("own_vocabulary", False):
            model_class.set_vocab = TextModel._set_vocab_gpt2
        TextModel.get_vocab_base_pre = model_class.get_vocab_base_pre = lambda *_: "smollm"
        model_class.no_mtp = not options.pop("mtp", False)
        model = model_class(folder, gguf.LlamaFileType.ALL_F32, folder / "model.gguf", eager=True, **options)
        if "num_expert_group" in model.hparams:  # Kimi's spelling, which the converter misses
            model.hparams["n_group"] = model.hparams["num_expert_group"]
        if inner := getattr(model, "impl", None):  # Mistral 3's wrapper hands everything on
            type(inner).set_vocab = TextModel._set_vocab_gpt2
        model.write()


if __name__ == "__main__":
    main()
