"""A benchmark's results as a table for people."""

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
    verdicts = [
        "batch {batch}: rnnx {name} is {speedup_over_fastest:.2f}x the fastest fp32 peer, "
        "{fastest_fp32_peer}".format(**result)
        for result in results
        if result["fastest_fp32_peer"] and not result["peer"]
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
    return "\n".join([*lines, "", format_table(rows), "", *verdicts]).rstrip()
