"""One of several PyTorch processes, each of which trains on its share of every batch."""

import sys

import torch

import tb_layerstats as ls
from tests.backends.keras.models import X, Y, assert_same_state, fit, reset, stack
from tests.support import quiet

folder, (rank, count) = sys.argv[1], map(int, sys.argv[2:])
if count > 1:
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=count)


def train(*callbacks):
    reset()
    model, share = stack(), {"x": X[rank::count], "y": Y[rank::count]}
    fit(model, *callbacks, **share, batch_size=16 // count, validation_data=(X, Y))
    return model


with quiet():
    model = train(ls.LayerStats(f"{folder}/{count}", data=(X, Y)))
assert_same_state(model, train())
