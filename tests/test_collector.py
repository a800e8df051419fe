import gc

import pytest

from tb_layerstats.collector import young_collections_only


def test_no_older_generation_is_collected_and_the_thresholds_come_back():
    before, generations = gc.get_threshold(), []
    with pytest.raises(KeyError), young_collections_only(), young_collections_only():
        gc.callbacks.append(note := lambda _, about: generations.append(about["generation"]))
        kept = [[] for _ in range(100_000)]
        gc.callbacks.remove(note)
        raise KeyError(len(kept))
    assert set(generations[2:]) == {0} and gc.get_threshold() == before
