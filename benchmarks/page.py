"""Runs benchmarks one at a time, writes their figures into docs/benchmarks.md, and redraws docs/speed.svg.

The page's prose is written by hand. Figures lie between `<!-- section NAME -->` and `<!-- end -->`, in one
block for each instruction set, which starts with `<!-- isa NAME -->`.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import chart
from benchmarks.llama_cpp import note
from benchmarks.turns import add_ik_flag
from sennit import machine
from sennit.bench.report import cpu_name

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "benchmarks.md"


@dataclass(frozen=True)
class Section:
    command: str  # what follows `python -m`
    rounds_flag: str | None = "--rounds"
    ik_llama: Path | None = None


FAMILY_FILES = ("gemma4-e2b-7-layers:Q4_K_M", "gpt-oss-20b-4-layers:MXFP4_MOE", "lfm2-1.2b-8-layers:Q4_K_M")
SECTIONS = {
    "gguf": Section("benchmarks.compare_gguf"),
    "families": Section(f"benchmarks.compare_gguf {' '.join(FAMILY_FILES)} --workloads prefill,decode"),
    "hybrids": Section("benchmarks.compare granite-4.0-h-350m kimi-linear-small --workloads prefill,decode"),
    "gguf-start-up": Section("benchmarks.gguf_startup"),
    "gguf-quality": Section("benchmarks.gguf_quality", rounds_flag=None),
    "peers": Section("benchmarks.peers"),
    "steps": Section("benchmarks.steps"),
    "many-threads": Section("benchmarks.many_threads", rounds_flag=None),
    "quality": Section("benchmarks.quality", rounds_flag=None),
    "speculation": Section("benchmarks.speculation"),
    "drafting": Section("benchmarks.drafting"),
    "mtp": Section("benchmarks.mtp"),
    "server": Section("benchmarks.server"),
    "hidden-states": Section("benchmarks.hidden_states"),
    "embeddings": Section("benchmarks.embeddings"),
    "rollouts": Section("benchmarks.rollout"),
    "onnx": Section("benchmarks.onnx_decoder"),
    "attention": Section("benchmarks.attention"),
    "delta-rule": Section("benchmarks.delta_rule"),
    "restart": Section("benchmarks.restart"),
    "start-up": Section("benchmarks.startup", rounds_flag="--repeats"),
}

# Virtual machines hide the product's name, but not CPUID's family and model.
GENERATIONS = {
    "Zen 2": (0x17, range(0x30, 0xB0)),
    "Zen 3": (0x19, [*range(0x10), *range(0x20, 0x60)]),
    "Zen 4": (0x19, [*range(0x10, 0x20), *range(0x60, 0xB0)]),
    "Zen 5": (0x1A, [*range(0x50), *range(0x60, 0x80)]),
    "Skylake or Cascade Lake": (6, [0x55]),
    "Ice Lake": (6, [0x6A, 0x6C]),
    "Sapphire Rapids": (6, [0x8F]),
    "Emerald Rapids": (6, [0xCF]),
    "Granite Rapids": (6, [0xAD, 0xAE]),
}


def hardware() -> str:
    cpu, cpuinfo = cpu_name(), Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    if match := re.search(r"^cpu family\s*: (\d+)\nmodel\s*: (\d+)", text, re.M):
        family, model = map(int, match.groups())
        names = (name for name, (known, models) in GENERATIONS.items() if known == family and model in models)
        cpu += f" ({next(names, f'family {family}, model {model}')})"
    return f"{cpu}, {machine.default_threads()} threads"


def find_section(text: str, name: str) -> re.Match[str]:
    start, end = f"<!-- section {name} -->", "<!-- end -->"
    # The body stops at another section's start, so that a lost end marker can't cost that section.
    match = re.search(rf"{re.escape(start)}\n((?:(?!<!-- section ).)*?){end}", text, re.S)
    if match is None:
        raise SystemExit(f"error: the page has no section {name}; add the lines {start} and {end}")
    return match


def read_blocks(text: str, name: str) -> dict[str, str]:
    """A section's figures, by instruction set."""
    _, *parts = re.split(r"<!-- isa (\w+) -->", find_section(text, name)[1])
    return {isa: block.strip() for isa, block in zip(parts[::2], parts[1::2], strict=True)}


def with_block(text: str, name: str, isa: str, block: str) -> str:
    blocks = read_blocks(text, name) | {isa: block}
    body = "".join(f"<!-- isa {key} -->\n{value}\n\n" for key, value in blocks.items())
    start, end = find_section(text, name).span(1)
    return text[:start] + body + text[end:]


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text)
    partial.replace(path)


def measure(section: Section, rounds: int | None) -> str | None:
    """A section's new block, or None if its benchmark fails. The benchmark's progress stays on stderr."""
    words = ["-m", *shlex.split(section.command)]
    if rounds and section.rounds_flag:
        words += [section.rounds_flag, str(rounds)]
    command = f"python {shlex.join(words)}"
    if section.ik_llama:
        words += ["--ik-llama", str(section.ik_llama.absolute())]
        command += " --ik-llama FOLDER"
    note(f"Running {command}")
    environment = os.environ | {"DS_ACCELERATOR": "cpu"}  # or DeepSpeed prints a warning among the figures
    done = subprocess.run(
        [sys.executable, *words], stdout=subprocess.PIPE, text=True, cwd=ROOT, env=environment
    )
    print(done.stdout, flush=True)
    figures = re.sub(r"^Hardware: .*\n", "", done.stdout, flags=re.M).strip()  # the block has its own line
    if done.returncode or not figures:
        note(
            f"{command} "
            + (f"failed with status {done.returncode}" if done.returncode else "printed nothing")
        )
        return None
    return f"**{hardware()}, `{machine.isa()}`**\n\n`{command}`\n\n{figures}"


def update(page: Path, sections: dict[str, Section], rounds: int | None) -> list[str]:
    """Rewrites each section as soon as it is measured, and returns the names of those that failed."""
    for name in sections:
        find_section(page.read_text(), name)
    failed = []
    for name, section in sections.items():
        if block := measure(section, rounds):
            # The page is read only now, so that edits made during the run survive.
            write_atomically(page, with_block(page.read_text(), name, machine.isa(), block))
        else:
            failed.append(name)
    return failed


def short_hardware(block: str) -> str:
    """A block's hardware, with only the CPU's maker and generation if that is known."""
    return re.sub(r"^(\w+).* \((.+)\),", r"\1 \2,", re.match(r"\*\*(.+), `", block)[1])


def draw_chart(text: str) -> str:
    return chart.draw(
        [
            chart.Row(file, short_hardware(block), records)
            for block in read_blocks(text, "gguf").values()
            for file, records in chart.read_table(block).items()
            if file.endswith("Q4_K_M") and "against" not in file
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"default: {', '.join(SECTIONS)}")
    parser.add_argument("--rounds", type=int, help="turns for each side; by default each benchmark's own")
    add_ik_flag(parser)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        sys.exit(f"error: unknown section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        sys.exit(f"error: --rounds is {arguments.rounds}; expected at least 1")

    if not arguments.ik_llama:
        note(
            "warning: without --ik-llama the new tables leave out ik_llama.cpp, which is often the fastest peer"
        )
    sections = SECTIONS | {
        name: replace(section, ik_llama=arguments.ik_llama)
        for name, section in SECTIONS.items()
        if section.command.startswith("benchmarks.compare")
    }
    failed = update(PAGE, {name: sections[name] for name in arguments.sections or SECTIONS}, arguments.rounds)
    write_atomically(PAGE.with_name("speed.svg"), draw_chart(PAGE.read_text()))
    if failed:
        sys.exit(f"error: these sections failed and keep their old figures: {' '.join(failed)}")


if __name__ == "__main__":
    main()
