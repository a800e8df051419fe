"""What Keras's names say about its layers and variables.

The Keras back end states these things in its records. A record that names no framework is Keras's
and states none of them, so `upgrade` works them out in the same way. No other reader may
draw conclusions from a framework's names.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable

from tb_layerstats.stats.catalog import LOGS
from tb_layerstats.storage.record import Layer, Layout, Record, Tensor

FRAMEWORK = "keras"
OLD_BUILT_INS = frozenset(
    """
    weight_norm weight_mean weight_std weight_nonfinite average_norm zero_rows unit_spread
    update_ratio grad_mean_norm grad_std_norm grad_snr grad_norm grad_abs_mean grad_std
    grad_nonfinite first_nonfinite_step activation_mean activation_std activation_nonfinite
    dead_fraction saturated_fraction training_mean info_xt info_ty info_xt_at_ceiling
    info_ty_at_ceiling average_precision val_average_precision grad_global_norm window probe_size
    label_entropy learning_rate noise_scale
    """.split()  # noqa: SIM905
)
"""The built-in statistics of a record that names no framework. Any other in it is the user's."""


def described_layer(layer: Layer) -> Layer:
    families = {
        "batch_norm": "BatchNorm" in layer.kind,
        "gated_cell": layer.kind in ("LSTMCell", "GRUCell"),
        "simple_rnn": "RNN" in layer.kind,
        "query_or_key": layer.name.endswith(("/query", "/key")),
    }
    return layer._replace(family=_first_true(families))


def described_weight(tensor: Tensor, kind: str) -> Tensor:
    """`kind` is the class name of the variable's layer."""
    name, is_matrix = tensor.name, len(tensor.shape) > 1
    purposes = {
        "bias": name.endswith(("bias", "beta")),
        "scale": name.endswith(("gamma", "alpha", "scale")),
        "embedding": is_matrix and "Embedding" in kind,
        "recurrent": name.endswith("recurrent_kernel"),
        "matrix": name.endswith("kernel"),
        "state": name.startswith("moving_"),
    }
    return tensor._replace(purpose=_first_true(purposes), is_main=name == "kernel")


def origin(tensor: Tensor, kind: str, std: float) -> str:
    """Keras starts a bias at a constant, except for an LSTM's, and training makes it vary."""
    if tensor.purpose != "bias" or math.prod(tensor.shape) <= 1 or "LSTM" in kind:
        return ""
    return "trained" if float(std) > 1e-7 else "fresh"


def layer_keys(framework: str, layers: Iterable[Layer]) -> dict[str, str]:
    """Maps each layer's name to a key that is the same in another run of the same model.

    Keras's numbers become positions: `dense_3` and `dense_9` are both `dense@0` if each is its
    model's first Dense. A name that the user chose stays. The class of an enclosing layer is not
    recorded, so those always go by position.
    """
    if framework != FRAMEWORK:
        return {layer.name: layer.name for layer in layers}
    seen: dict[str, dict[str, int]] = {}
    keys = {}
    for layer in layers:
        path = re.sub(r"#\d+\Z", "", layer.name)
        key, parts = "", path.split("/")
        for depth, part in enumerate(parts, 1):
            stem = re.sub(r"_\d+\Z", "", part)
            if depth == len(parts) and _squashed(stem) != _squashed(layer.kind):
                key += f"/{part}"
            else:
                members = seen.setdefault(f"{key}/{stem}", {})
                key += f"/{stem}@{members.setdefault(part, len(members))}"
        keys[layer.name] = key[1:] + layer.name[len(path) :]
    return keys


def _squashed(name: str) -> str:
    return name.replace("_", "").lower()


def upgrade(record: Record) -> Record:
    layout = _upgraded_layout(record.layout)
    if record.moment.step == 0:
        stds = dict(zip(*record.columns.get("weight_std", ((), ())), strict=True))
        kinds = {layer.name: layer.kind for layer in layout.layers}
        tensors = (
            t._replace(origin=origin(t, kinds.get(t.layer, ""), stds.get(row, 0)))
            for row, t in enumerate(layout.tensors)
        )
        layout = Layout(layout.layers, tuple(tensors), layout.sources)
    own = _own_statistics(tuple(record.columns))
    moment = dataclasses.replace(record.moment, framework=FRAMEWORK, own_statistics=own)
    return Record(moment, layout, record.columns)


@functools.lru_cache(maxsize=32)
def _own_statistics(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in OLD_BUILT_INS and not name.startswith(LOGS))


@functools.lru_cache(maxsize=32)
def _upgraded_layout(layout: Layout) -> Layout:
    kinds = {layer.name: layer.kind for layer in layout.layers}
    tensors = (
        described_weight(t, kinds.get(t.layer, "")) if t.role == "weight" else t
        for t in layout.tensors
    )
    return Layout(tuple(map(described_layer, layout.layers)), tuple(tensors), layout.sources)


def _first_true(choices: dict[str, bool]) -> str:
    return next((name for name, holds in choices.items() if holds), "")
