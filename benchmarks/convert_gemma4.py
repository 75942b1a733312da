"""llama.cpp's converter, for a Gemma 4 shape with another model's tokenizer: convert_gemma4.py CONVERTER ARGUMENTS."""

import runpy
import sys
from pathlib import Path


def main() -> None:
    del sys.argv[0]
    source = Path(sys.argv[0]).parent
    sys.path[:1] = [str(source), str(source / "gguf-py")]
    from conversion.gemma import Gemma4Model

    Gemma4Model.set_vocab = Gemma4Model._set_vocab_gpt2
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
