"""A benchmark's results as a table for people."""

from collections.abc import Iterator
from typing import Any

from rnnx.runtime.terminal.table import format_table


def display_name(result: dict[str, Any]) -> str:
    return str(result["name"]) if result["peer"] else f"rnnx {result['name']}"


def format_report(report: dict[str, Any]) -> str:
    results, gpu = report["results"], report["gpu"]
    peers = list(dict.fromkeys(peer for result in results for peer in result["speedup"]))
    times = {f"p{p} ms": f"p{p}_ms" for p in (50, 95, 99)}
    times |= {"device-only p50 ms": "device_p50_ms"} if gpu else {}
    rows = [["batch", "", *times, "rows/s", *(f"vs {peer}" for peer in peers), "setting"]]
    for result in results:
        ratios = {} if result["peer"] else result["speedup"]
        rows.append(
            [
                str(result["batch"]),
                display_name(result),
                *("" if result[key] is None else f"{result[key]:.3f}" for key in times.values()),
                f"{result['rows_per_second']:,.0f}",
                *(f"{ratios[p]:.2f}x" if p in ratios else "" for p in peers),
                result["setting"],
            ]
        )
    machine = {name: value for name, value in report["machine"].items() if name != "processor"}
    lines = [
        "{model}, {precision}, on {processor} with {threads} thread(s)".format(**report),
        *([f"{gpu}; times are host to host unless marked"] if gpu else []),
        "{workload}, {mean_length:.1f} steps on average".format(**report),
        "; ".join(f"{name} {version}" for name, version in machine.items()),
        *(f"rnnx {name} is left out: {why}" for name, why in report["absent_engines"].items()),
        *(f"{peer} is left out: {why}" for peer, why in report["absent_peers"].items()),
    ]
    verdicts = list(_beside_onnx_runtime(report))
    verdicts += [
        "batch {batch}: rnnx {name} is {speedup_over_fastest:.2f}x the fastest fp32 peer, "
        "{fastest_fp32_peer}".format(**result)
        for result in results
        if result["fastest_fp32_peer"] and not result["peer"] and len(peers) > 1
    ]
    verdicts += [
        "end to end, tokenizing included: rnnx {name} labels {sentences_per_second:,.0f} sentences "
        "a second, and {file_sentences_per_second:,.0f} from a file to JSON".format(**result)
        for result in report["end_to_end"]
    ]
    verdicts += [
        "batch {batch}: the fastest engine is {name}, at {speedup_over_next:.2f}x the speed of "
        "{next}".format(**fastest)
        for fastest in report["fastest_engines"]
        if fastest["next"]
    ]
    sections = [lines, [format_table(rows)], _precisions(report["precisions"]), verdicts]
    return "\n\n".join("\n".join(section) for section in sections if section)


def _beside_onnx_runtime(report: dict[str, Any]) -> Iterator[str]:
    """Says how each engine compares with plain ONNX Runtime, and where the graphs' time goes."""
    peer = report["plain_onnx_runtime"]
    for plain in (result for result in report["results"] if result["name"] == peer):
        size = plain["batch"]
        for result in report["results"]:
            if result["batch"] == size and not result["peer"]:
                yield (
                    f"batch {size}: rnnx {result['name']} takes {result['mean_ms']:.3f} ms and "
                    f"plain ONNX Runtime {plain['mean_ms']:.3f} ms on model.onnx, a speed of "
                    f"{result['speedup'][peer]:.2f}x"
                )
        shares = [share for share in report["layer_shares"] if share["batch"] == size]
        parts = [
            f"{share['recurrent']:.0%} of the time in {share['graph']}"
            + (f" (and loops {share['loops']:.0%})" if share["loops"] else "")
            for share in shares
        ]
        if parts:
            yield f"batch {size}: recurrent layers take {', and '.join(parts)}"


def _precisions(measured: dict[str, Any] | None) -> list[str]:
    if not measured:
        return []

    def error(result: dict[str, Any], key: str) -> str:
        if result[key] is None:
            return ""
        return f"{result[key]:.1%} differ" if result["discrete"] else f"{result[key]:.1e}"

    rows = [["precision", "engine", "arithmetic", "output", "on references", "on rows", ""]]
    rows += [
        [
            *(result[key] for key in ("precision", "engine", "arithmetic", "output")),
            *(error(result, key) for key in ("error_on_references", "error_on_rows")),
            "" if result["within_tolerance"] else "past export's tolerance",
        ]
        for result in measured["results"]
    ]
    return [
        "Each precision's largest error on the CPU: against the original model on the bundle's "
        f"{len(measured['references'])} references,\nand against fp32 on {measured['rows']} of the "
        "timed rows. An export's gate also runs longer rows.",
        format_table(rows),
        *(f"{precision} is not measured: {why}" for precision, why in measured["absent"].items()),
    ]
