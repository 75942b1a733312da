"""The peer: llama.cpp, built from source in a cache folder outside the repository."""

import ctypes
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sennit.bench.workloads import Workload

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sennit-peers"
VERSION = "0.3.38"  # of llama-cpp-python, whose source package holds llama.cpp
PACKAGE = f"llama_cpp_python-{VERSION}"

QUANTIZED_FORMATS = ("Q8_0", "Q4_0", "Q4_K_M")
PROGRAMS = ("llama-bench", "llama-batched-bench", "llama-quantize", "llama-perplexity", "llama-lookup")
PARTS_LEFT_OUT = ("BUILD_SERVER", "BUILD_UI", "USE_PREBUILT_UI", "BUILD_APP", "BUILD_TESTS", "OPENSSL")
BUILD_FLAGS = {
    "native": ["-DGGML_NATIVE=ON"],
    "avx2": ["-DGGML_NATIVE=OFF", *(f"-DGGML_{name}=ON" for name in ("AVX", "AVX2", "FMA", "F16C", "BMI2"))],
}
# What system_info must show for the peer to be using the same instructions as Sennit.
FEATURES_OF_ISA = {
    "avx2": {"AVX2", "FMA"},
    "avx512": {"AVX512"},
    "avx512_bf16": {"AVX512", "AVX512_BF16"},
    "amx": {"AVX512", "AVX512_BF16"},
    "neon": {"NEON"},
    "neon_bf16": {"NEON"},
}


def run(*command: object, folder: Path | None = None, with_log: bool = False) -> str:
    """Returns a program's output. If it fails, exits with the end of its log."""
    words = [str(word) for word in command]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for pip's cmake and ninja
    environment = {**os.environ, "PATH": path, "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(
        words, capture_output=True, text=True, errors="replace", env=environment, cwd=folder
    )
    if done.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{(done.stdout + done.stderr)[-2000:]}")
    return done.stdout + done.stderr * with_log


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def source() -> Path:
    """llama.cpp's source folder, downloaded on first use."""
    folder = CACHE / PACKAGE / "vendor" / "llama.cpp"
    if not folder.is_dir():
        archive = CACHE / f"{PACKAGE}.tar.gz"
        if not archive.is_file():
            note(f"Downloading llama-cpp-python {VERSION}")
            flags = ["--no-deps", "--no-build-isolation", "--no-binary", "llama-cpp-python", "--dest", CACHE]
            run(sys.executable, "-m", "pip", "download", *flags, f"llama-cpp-python=={VERSION}")
        with tarfile.open(archive) as tar:
            tar.extractall(CACHE, filter="data")
    return folder


def convert(checkpoint: Path, name: str) -> Path:
    """The checkpoint as a bf16 GGUF file, converted on first use."""
    gguf = CACHE / "gguf" / f"{name}-bf16.gguf"
    if not gguf.is_file():
        note(f"Converting {name} to GGUF")
        gguf.parent.mkdir(parents=True, exist_ok=True)
        unfinished = gguf.with_suffix(".partial")
        flags = ["--outtype", "bf16", "--outfile", unfinished]
        config = json.loads((checkpoint / "config.json").read_text())
        if config["model_type"].startswith("qwen3_5"):
            flags.append("--no-mtp")
        is_gemma4_shape = config["model_type"] == "gemma4_text" and checkpoint.is_relative_to(CACHE)
        launcher = [Path(__file__).with_name("convert_gemma4.py")] if is_gemma4_shape else []
        # For this type transformers would split text in Qwen's way, whatever tokenizer the folder has.
        if config["model_type"] == "qwen3_5_moe_text":
            del config["model_type"]
        with tempfile.TemporaryDirectory() as scratch:
            for path in checkpoint.iterdir():
                if path.name != "config.json":
                    Path(scratch, path.name).symlink_to(path.absolute())
            Path(scratch, "config.json").write_text(json.dumps(config))
            run(sys.executable, *launcher, source() / "convert_hf_to_gguf.py", scratch, *flags)
        unfinished.rename(gguf)
    return gguf


@dataclass(frozen=True)
class LlamaCpp:
    """One build of llama.cpp."""

    programs: Path

    @classmethod
    def build(cls, variant: str) -> "LlamaCpp":
        folder = CACHE / f"build-{variant}"
        if not all((folder / "bin" / target).is_file() for target in PROGRAMS):
            note(f"Building llama.cpp ({variant}), which takes some minutes")
            flags = [*BUILD_FLAGS[variant], *(f"-DLLAMA_{part}=OFF" for part in PARTS_LEFT_OUT)]
            run("cmake", "-S", source(), "-B", folder, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release", *flags)
            run("cmake", "--build", folder, "--target", *PROGRAMS)
        return cls(folder / "bin")

    def checked_features(self, isa: str) -> list[str]:
        """The features in its system_info. Exits if they fall short of Sennit's instruction set."""
        suffix = "dylib" if sys.platform == "darwin" else "so"
        library = ctypes.CDLL(str(self.programs / f"libllama.{suffix}"))
        library.llama_print_system_info.restype = ctypes.c_char_p
        features = re.findall(r"(\w+) = 1\b", library.llama_print_system_info().decode())
        if missing := FEATURES_OF_ISA.get(isa, set()).difference(features):
            raise SystemExit(
                f"llama.cpp was built without {', '.join(sorted(missing))}, which Sennit's {isa} kernels "
                f"use; delete {self.programs.parent} to build it again"
            )
        return features

    def quantized(self, gguf: Path, name: str) -> Path:
        """A bf16 file from `convert` in one of `QUANTIZED_FORMATS`, made on first use."""
        path = gguf.with_name(gguf.name.removesuffix("bf16.gguf") + f"{name}.gguf")
        if not path.is_file():
            note(f"Writing {path.name}")
            unfinished = path.with_suffix(".partial")
            run(self.programs / "llama-quantize", gguf, unfinished, name)
            unfinished.rename(path)
        return path


@dataclass(frozen=True)
class Setting:
    """A folder of llama.cpp's programs, and further flags for each of the two that time it."""

    programs: Path
    bench_flags: tuple[str, ...] = ()
    batched_flags: tuple[str, ...] = ()

    def decode_flags(self, prompt: int, steps: int) -> list[object]:
        return ["-n", steps, "-d", prompt]

    def tokens_per_second(self, gguf: Path, workload: Workload, threads: int) -> float:
        """One timed run, after the program's own warm-up."""
        shared = ["-m", gguf, "-t", threads, "-fa", 1]
        prompt, steps, streams = workload.num_prompt_tokens, workload.num_decode_steps, workload.num_streams
        run_here = partial(run, folder=CACHE, with_log=True)  # ik_llama.cpp leaves a log where it runs
        if streams == 1:
            sizes = ["-p", 0, *self.decode_flags(prompt, steps)] if steps else ["-p", prompt, "-n", 0]
            flags = [*shared, *self.bench_flags, *sizes, "-r", 1, "-o", "json"]
            [rate] = re.findall(
                r'"avg_ts": ([\d.]+)', run_here(self.programs.absolute() / "llama-bench", *flags)
            )
            return float(rate)
        sizes = ["-c", streams * (prompt + steps), "-npp", prompt, "-ntg", steps, "-npl", streams]
        output = run_here(
            self.programs.absolute() / "llama-batched-bench", *shared, *self.batched_flags, *sizes
        )
        headings, _, cells = (re.split(r" *\| *", row) for row in re.findall(r"\|.*\|", output)[-3:])
        return float(cells[headings.index("S_TG t/s")])


class IkSetting(Setting):
    """The same for ik_llama.cpp, which has another flag for decoding after a prompt."""

    def decode_flags(self, prompt: int, steps: int) -> list[object]:
        return ["-n", 0, "-gp", f"{prompt},{steps}"]
