"""A model that is found, and not given to `watch`."""

import torch
from torch.nn import functional as F

from tb_layerstats.attach.session import Session
from tb_layerstats.attach.torch import attached
from tests.backends.torch import loops
from tests.gpu import promises
from tests.support import Table, quiet


def program(watch, machine):
    model, scaler = loops.mlp(), torch.amp.GradScaler("cuda", 64.0)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    watch(model.to(machine.device))
    for x, y in machine.batches():
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
    return machine.truth(model)


def test_it_has_the_numbers_of_watch_and_after_the_first_step_its_waits(tmp_path):
    watched = promises.run(program, "cuda", tmp_path / "watched")
    with quiet(), attached(Session(str(tmp_path), promises.OPTIONS)):
        found = promises.run(program, "cuda")
    loops.assert_identical(found.model, watched.model)
    assert found.random_states == watched.random_states
    promises.assert_same_numbers(Table(tmp_path / "run"), watched.table)
    waits = [[step["waits"] for step in each.machine.steps[1:]] for each in (found, watched)]
    assert waits[0] == waits[1]
