"""The time and memory that `read`, `export` and `check` take on large logs.

Each runs in a new process, on generated logs. At the default size, the exported CSV takes 15 GB of
the temporary folder, and "read-all", which is left out by default, 14 GB of memory.
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path

import numpy as np
from tensorboard.compat.proto import event_pb2

from benchmarks import pairs
from tb_layerstats import cli
from tb_layerstats.storage import codec
from tb_layerstats.storage.event_file import frame
from tb_layerstats.storage.metadata import RECORD_TAG
from tb_layerstats.storage.record import RUN, Column, Layer, Moment, Record, Tensor
from tb_layerstats.storage.table import read

WEIGHT = {
    **dict.fromkeys(["weight_norm", "weight_mean", "weight_std", "average_norm"], 1.0),
    **dict.fromkeys(["grad_mean_norm", "grad_std_norm", "grad_snr", "grad_norm"], 0.1),
    **dict.fromkeys(["grad_abs_mean", "grad_std", "update_ratio"], 0.002),
    **dict.fromkeys(["zero_rows", "weight_nonfinite", "grad_nonfinite"], 0.0),
}
ACTIVATION = {
    **dict.fromkeys(["activation_mean", "activation_std", "info_xt", "info_ty"], 1.0),
    **dict.fromkeys(["info_xt_at_ceiling", "info_ty_at_ceiling", "activation_nonfinite"], 0.0),
    "dead_fraction": 0.1,
}


def write_logs(folder, runs, depth, records):
    layers = [Layer(f"block{i // 10}/dense_{i}", "Dense", "relu") for i in range(depth)]
    rows = {RUN: {"window": 32, "probe_size": 1024, "learning_rate": 1e-3, "logs/loss": 1.0}}
    for layer in layers:
        rows[Tensor(layer.name, "kernel", "weight", (64, 64), True)] = {**WEIGHT, "unit_spread": 1}
        rows[Tensor(layer.name, "bias", "weight", (64,), True)] = WEIGHT
        rows[Tensor(layer.name, "output", "activation", (64,))] = ACTIVATION
    typical, rng = Record.build(Moment(0), layers, rows), np.random.default_rng(0)
    for run in range(runs):
        (folder / f"run{run}").mkdir(parents=True)
        with (folder / f"run{run}" / "events.out.tfevents.0").open("wb") as file:
            for epoch in range(records):
                columns = {
                    name: Column(rows, values * rng.uniform(0.8, 1.2, len(values)))
                    for name, (rows, values) in typical.columns.items()
                }
                record = Record(Moment(100 * epoch, epoch), typical.layout, columns)
                event = event_pb2.Event(step=record.moment.step)
                value = event.summary.value.add(tag=RECORD_TAG)
                value.tensor.string_val.append(codec.encode(record))
                file.write(frame(event.SerializeToString()))


def command(*arguments):
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        status = cli.main(list(map(str, arguments)))
    if status != cli.CLEAN:
        raise SystemExit(f"{arguments[0]} ended with status {status}: {err.getvalue()}")


def export(logs, suffix, *flags):
    output = Path(logs).with_suffix(suffix)
    command("export", logs, "-o", output, *flags)
    size = output.stat().st_size
    output.unlink()
    return size


def table(logs, **patterns):
    return sum(column.nbytes for column in read(logs, **patterns).values())


WORK = {
    "read-series": lambda logs: table(logs, layers="*/dense_0/kernel", statistics="grad_snr"),
    "read-layer": lambda logs: table(logs, layers="*/dense_0"),
    "read-statistic": lambda logs: table(logs, statistics="grad_snr"),
    "read-run": lambda logs: table(logs, runs="run0"),
    "read-all": table,
    "export-statistic": lambda logs: export(logs, ".csv", "--statistics", "grad_snr"),
    "export-json": lambda logs: export(logs, ".json", "--runs", "run0"),
    "export-all": lambda logs: export(logs, ".csv"),
    "check": lambda logs: command("check", logs),
}
"""Each returns the bytes of its result."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--layers", type=int, default=200)
    parser.add_argument("--records", type=int, default=3000)
    default = [name for name in WORK if name != "read-all"]
    parser.add_argument("--work", nargs="+", default=default, choices=WORK)
    parser.add_argument("--contestant", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contestant:
        name, logs = args.contestant
        pairs.start()
        return pairs.finish(size=WORK[name](logs))
    with tempfile.TemporaryDirectory() as scratch:
        logs = Path(scratch, "logs")
        write_logs(logs, args.runs, args.layers, args.records)
        print(f"{args.runs} runs × {args.layers} layers × {args.records:,} records")
        for name in args.work:
            [result] = pairs.race(__spec__.name, ["--contestant", name, logs])
            gives = f" for a result of {result['size'] / 1e6:,.0f} MB" if result["size"] else ""
            peak = f"a peak of {result['peak']:,.0f} MB"
            print(f"  {name}: {result['seconds']:.0f} s and {peak}{gives}", flush=True)


if __name__ == "__main__":
    main()
