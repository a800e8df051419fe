"""Watches whatever a PyTorch program trains. Little is imported until a model seems to train."""

import contextlib
from collections.abc import Iterator

from tb_layerstats.attach.session import Session
from tb_layerstats.attach.torch.finder import Finder
from tb_layerstats.attach.torch.trainers import following_trainers
from tb_layerstats.backends.torch.making import noting_lines


@contextlib.contextmanager
def attached(session: Session) -> Iterator[None]:
    with noting_lines(), Finder(session) as finder, following_trainers(session, finder):
        yield
