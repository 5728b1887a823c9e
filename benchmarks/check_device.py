"""`make check-device`: is this machine right, and how fast is it? The output is Markdown."""

import sys

from benchmarks.cases import BREAKOUT, EBQL, PENDULUM, SAC, TQC, deep, meta_chain
from benchmarks.harness import heading, machine, ours, python, rate_text, row, speed, table

SECONDS = 8  # of training, for each rate
LONG = 10**6  # steps; a run is stopped long before them


def rates() -> None:
    title = f"Steps a second, summed over seeds, in the first {SECONDS} s of training"
    table(title, "work", "seeds", "ours", "baseline", "baseline's", "ratio", "compile s")
    on_cpu = machine()["backend"] == "cpu"
    tables, networks = (1_024, 2) if on_cpu else (262_144, 128)
    plain = speed("plain_vmap", 10, tables, 3_000).rate
    # The other baselines were recorded once, with 128 seeds for rejax and 1 for sb3-contrib.
    cases = [
        ("tabular EBQL of 10", meta_chain(EBQL, tables, steps=LONG), "plain vmap, here", plain),
        ("DQN, Breakout", deep(BREAKOUT, {}, networks, LONG), "rejax on an H100", 55_000),
        ("SAC 2×256", deep(PENDULUM, SAC, networks, LONG), "rejax on an H100", 45_000),
        ("TQC 5×(3×512)", deep(PENDULUM, TQC, 1, LONG), "sb3-contrib on an H100", 41),
    ]
    for work, document, baseline, rate in cases:
        us = ours(document, seconds=SECONDS)
        cells = rate_text(us.rate), baseline, rate_text(rate), f"{us.rate / rate:.2f}×"
        row(work, f"{document['seeds']:,}", *cells, f"{us.compile:.1f}")


if __name__ == "__main__":
    print(heading(), flush=True)
    lines = python("benchmarks.known_values").output.splitlines()
    print("\n".join(line for line in lines if line[:1] in ("", "#", "|")), flush=True)
    rates()
    if any("WRONG" in line for line in lines):
        sys.exit("\nSome readings are wrong. Do not publish figures from this machine.")
    print("\nAll readings are right.")
