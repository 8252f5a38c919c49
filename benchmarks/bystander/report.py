"""Print results as Markdown, or as JSON."""

import json
import sys
from dataclasses import asdict

from harness.results import machine, markdown_row

_FIGURES = {
    "Longest wait, ms": "{0.longest_ms:,.1f}",
    "99%, ms": "{0.p99_ms:,.1f}",
    "Most CPU in a wait, ms": "{0.busy_ms:,.1f}",
    "Peak, MiB": "{0.peak_mib:,.0f}",
    "After, MiB": "{0.after_mib:,.0f}",
    "Limit, MiB": "{0.limit_mib:,}",
    "Took, s": "{0.took_s:,.1f}",
}


def _figure(template, result):
    try:
        return template.format(result)
    except TypeError:  # it is None
        return ""


def _row(result):
    verdict = [f"**{' '.join(failure.split())[:200]}**" for failure in result.failures] or ["ok"]
    notes = ["an alarm is up afterwards"] if result.alarm else []
    notes += ["no bounds apply"] if result.is_exempt else []
    figures = [_figure(template, result) for template in _FIGURES.values()]
    outcome = "; ".join(verdict + notes + result.remarks)
    return markdown_row([f"`{result.event}`", result.description, result.disk, *figures, outcome])


def print_progress(result):
    print(_row(result), file=sys.stderr, flush=True)


def print_table(results, scale):
    print(f"{results[0].broker}, at scale {scale:g}, on {machine()}.\n")
    print(markdown_row(["Event", "What happens", "Disk", *_FIGURES, "Result"]))
    print("|---" * 3 + "|--:" * len(_FIGURES) + "|---|")
    for result in results:
        print(_row(result))


def print_events(events, scale):
    print(markdown_row(["Event", "What happens", "Limit, MiB"]), "|---|---|--:|", sep="\n")
    for event in events:
        cells = [f"`{event.name}`", event.describe(scale), f"{event.limit_mib(scale):,}"]
        print(markdown_row(cells))


def as_json(results):
    return json.dumps([asdict(each) | {"failures": each.failures} for each in results], indent=2)
