"""Trains a model in each kind of child process, each for another number of steps."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import small


def train(steps):
    return small.train(steps, steps)


if __name__ == "__main__":
    if "auto" in sys.argv:
        import tb_layerstats as ls

        ls.auto(trace=False)
    os.chdir("/")
    fork, spawn = map(multiprocessing.get_context, ["fork", "spawn"])
    train(3)
    for child in fork.Process(target=train, args=[4]), spawn.Process(target=train, args=[5]):
        child.start()
        child.join()
    with fork.Pool(2) as pool:
        pool.map(train, [6, 7, 8], chunksize=1)
    with ProcessPoolExecutor(1, fork) as executor:
        executor.submit(train, 9).result()
    if not os.fork():
        train(10)
        os._exit(0)
    os.wait()
