"""Timing of single ops, side by side."""

import argparse
import statistics
import time

from sennit import machine

# Both sides' threads spin for a while after a call, which would take cores from the other's turn.
SETTLE_SECONDS = 0.3


def parse_arguments(description, rounds, repeats):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--rounds", type=int, default=rounds, help="turns for each side")
    parser.add_argument("--repeats", type=int, default=repeats, help="timed calls in a turn")
    arguments = parser.parse_args()
    if min(vars(arguments).values()) < 1:
        parser.error("--threads, --rounds and --repeats must be at least 1")
    return arguments


def median_milliseconds(calls, rounds, repeats):
    """The calls take turns, and each turn starts with a call that isn't timed."""
    samples = [[] for _ in calls]
    for _ in range(rounds):
        for call, seconds in zip(calls, samples, strict=True):
            time.sleep(SETTLE_SECONDS)
            call()
            for _ in range(repeats):
                started = time.perf_counter()
                call()
                seconds.append(time.perf_counter() - started)
    return [1000 * statistics.median(seconds) for seconds in samples]
