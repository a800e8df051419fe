"""`ls.summary.histogram` against `tf.summary.histogram`, eagerly, each into a real event file."""

import argparse
import tempfile
import time

import numpy as np
import tensorflow as tf

import tb_layerstats as ls
from benchmarks import pairs

LARGE, SMALL = 10_000_000, 1_000
FUNCTIONS = {"ours": ls.summary.histogram, "stock": tf.summary.histogram}


def values(size):
    return tf.constant(np.random.default_rng(0).standard_normal(size, np.float32))


def seconds(name, data, calls):
    began = time.perf_counter()
    for step in range(calls):
        FUNCTIONS[name]("h", data, step=step)
    tf.summary.flush()
    return (time.perf_counter() - began) / calls


def compare(size, calls, rounds):
    data = values(size)
    times = [
        (seconds("stock", data, calls), seconds("ours", data, calls)) for _ in range(rounds + 1)
    ]
    stock, ours = np.median(times[1:], axis=0) * 1000
    ratios = pairs.spread([a / b for a, b in times[1:]], "{:.0f}")
    print(f"{size:,} values: {ours:.2f} ms against {stock:.1f} ms, {ratios} times faster")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--contestant", choices=FUNCTIONS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        tf.summary.create_file_writer(folder).as_default(),
    ):
        if args.contestant:
            data = values(LARGE)
            seconds(args.contestant, values(SMALL), 1)
            pairs.start()
            seconds(args.contestant, data, 1)
            return pairs.finish()
        compare(LARGE, 1, args.rounds)
        compare(SMALL, 50, args.rounds)
    ours, stock = pairs.race(__spec__.name, *(["--contestant", name] for name in FUNCTIONS))
    print(f"{LARGE:,} values: {ours['extra']:.0f} MB extra against {stock['extra']:,.0f} MB")


if __name__ == "__main__":
    main()
