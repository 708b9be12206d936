"""asyncpool against its peers: the same work, loop and limits, each run in a fresh process."""

from bench.contenders import CONTENDERS
from bench.harness import measure, median, print_table

BASE = "TaskGroup + Semaphore"
SUBMIT, MAP = "asyncpool submit", "asyncpool map"
LIMITED = [name for name in CONTENDERS if name not in (SUBMIT, MAP, "one consumer")]


def works(scale):
    """Title, workload, its arguments, the contenders, and how many runs to take the median of."""
    short, many = int(200_000 * scale), int(1_000_000 * scale)
    large, few = [SUBMIT, *LIMITED], [SUBMIT, BASE]
    return [
        ("Short jobs", "sleepers", (short, 1000, 0), list(CONTENDERS), 3),
        ("Short jobs with a timeout", "sleepers", (short, 1000, 0, 60), large, 3),
        ("Short jobs, 8 workers", "sleepers", (short // 2, 8, 0), few, 3),
        ("Short jobs, 1 worker", "sleepers", (short // 4, 1, 0), few, 3),
        ("One-second jobs", "sleepers", (many, many // 5, 1), large, 1),
        ("All at once", "all_at_once", (many,), large, 1),
        ("Cancel and close", "cancel_all", (many,), few, 1),
    ]


def compare(scale, compiled):
    """Print a table for each work, and return the ratios that the chart shows."""
    ratios = {}
    for title, workload, args, names, repeats in works(scale):
        entrants = [(name, name, {}) for name in names]
        if compiled:
            ours = [name for name in names if name in (SUBMIT, MAP)]
            built = [(f"{name}, compiled", name, {"package": compiled}) for name in ours]
            entrants[len(ours) : len(ours)] = built
        results = {}
        for label, name, options in entrants:
            for collector in ("default", "tuned", "paced")[: 3 if name in (SUBMIT, MAP) else 2]:
                target = f"workloads:{workload}"
                runs = [
                    measure(target, name, *args, collector=collector, **options)
                    for _ in range(repeats)
                ]
                results[label, collector] = median(runs)
        header = ["", "default collector", "tuned collector", "`asyncpool.run`"]
        rows = [[label, *cells(results, label)] for label, _, _ in entrants]
        print_table(title, header, rows)
        ratios[title] = {
            label: results[label, "paced"]["seconds"] / results[BASE, "tuned"]["seconds"]
            for label in (SUBMIT, f"{SUBMIT}, compiled")
            if results.get((label, "paced")) and results[BASE, "tuned"]
        }
    return ratios


def cells(results, label):
    for collector, against in ("default", "default"), ("tuned", "tuned"), ("paced", "tuned"):
        run, base = results.get((label, collector), ""), results[BASE, against]
        if not run:
            yield "over 60 s" if run is None else ""
            continue
        ratio = f" ({run['seconds'] / base['seconds']:.2f}x)" if base else ""
        stall = f", stall {run['stall']:.2f} s" if "stall" in run else ""
        yield f"{run['seconds']:.2f} s{ratio}, {run['megabytes']:,.0f} MB{stall}"
