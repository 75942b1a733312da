"""Sennit and each setting of its peers take turns on a workload, and the fastest peer is the one that counts."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from benchmarks.llama_cpp import IkSetting, LlamaCpp, Setting, note
from benchmarks.timing import SETTLE_SECONDS

# A setting whose first two runs are below this share of the fastest peer's speed isn't run again. One run
# could have met a slow spell of the machine.
CONTENDING_SHARE = 0.85


def add_ik_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ik-llama", type=Path, metavar="FOLDER", help="with ik_llama.cpp's two bench programs"
    )


def peer_settings(peer: LlamaCpp, ik_programs: Path | None) -> dict[str, Setting]:
    settings = {
        "llama.cpp": Setting(peer.programs),
        "No repacking": Setting(peer.programs, ("--repack", "0"), ("--no-repack",)),
    }
    if ik_programs:
        settings["ik"] = IkSetting(ik_programs, ("-muge", "1"), ("-muge",))
        settings["ik, repacked"] = IkSetting(ik_programs, ("-rtr", "1", "-thp", "1"), ("-rtr", "-thp"))
    return settings


def take_turns(runs: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Tokens a second by column. A peer that can't run the file has none."""
    rates: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, timed_run in runs.items():
            time.sleep(SETTLE_SECONDS)
            try:
                rates[name].append(timed_run())
                note(f"{name}: {rates[name][-1]:.1f} tokens/s")
            except SystemExit as failure:
                note(str(failure))
        least = CONTENDING_SHARE * fastest_peer(rates)
        runs = {
            name: run
            for name, run in runs.items()
            if name == "Sennit" or len(rates[name]) == 1 or max(rates[name], default=0) >= least
        }
    return rates


def fastest_peer(rates: dict[str, list[float]]) -> float:
    return max(median(values) for name, values in rates.items() if values and name != "Sennit")
