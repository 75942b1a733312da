"""`sennit bench`"""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from sennit.bench.workloads import ALL_WORKLOADS, select_workloads
from sennit.cli.options import EngineFlags, Json, Model

if TYPE_CHECKING:
    from sennit.bench.report import Report


def bench(
    model: Model,
    engine: EngineFlags,
    workloads: Annotated[str, typer.Option(help="Names, separated by commas.")] = ALL_WORKLOADS,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs of each workload.")] = 3,
    profile: Annotated[
        bool, typer.Option("--profile", help="Also show the time per op, and estimates for many threads.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Measure speed against this machine's limits.

    Prefix caching and speculation are always off, and 16-streams sets its own step limits.
    """
    selected = select_workloads(workloads)
    from sennit.bench.report import run_benchmark

    report = run_benchmark(model, engine.options(), selected, repeats=repeats, profile=profile)
    if as_json:
        print(json.dumps(asdict(report), indent=2))
    else:
        _print_report(report)


def _print_report(report: "Report") -> None:
    form = report.quantization or report.dtype
    print(f"{report.model} in {form}: {report.threads} threads of {report.cpu}, {report.isa}\n")
    rows = [
        [
            name,
            f"{result.tokens_per_second:,.1f}",
            f"{result.bandwidth_share:.0%} of {result.read_bandwidth / 1e9:.1f} GB/s",
            f"{result.tokens_per_second * result.flops_per_token / 1e9:,.0f} GOP/s"
            if result.peak_flops is None
            else f"{result.compute_share:.0%} of {result.peak_flops / 1e9:,.0f} GFLOP/s",
            "" if result.python_share is None else f"{result.python_share:.1%}",
        ]
        for name, result in report.results.items()
    ]
    _print_table(["Workload", "Tokens/s", "Read bandwidth", "Compute", "In Python"], rows)
    for name, reason in report.skipped.items():
        print(f"Skipped {name}: it {reason}.")
    for name, result in report.results.items():
        if result.op_seconds:
            total = sum(result.op_seconds.values())
            rows = [[op, f"{t * 1e3:,.2f}", f"{t / total:.1%}"] for op, t in result.op_seconds.items()]
            print()
            _print_table([f"Op in {name}", "ms", "Share"], rows)
        for each in result.estimates:
            phases = f"{each.phases_per_step:,.0f} phases"
            print(
                f"On {each.threads} threads: {phases}, and {each.efficiency:.0%} efficient apart from bandwidth."
            )


def _print_table(headings: list[str], rows: list[list[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(headings[0]), *(Column(heading, justify="right") for heading in headings[1:])]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False).print(table)
