"""What `embeddings_freq` writes: files that the Projector can load."""

import codecs
import io
import os
from collections.abc import Mapping

import keras
import numpy as np
from google.protobuf import text_format
from tensorboard.plugins.projector.projector_config_pb2 import ProjectorConfig

from tb_layerstats.backends.keras.model.variables import read
from tb_layerstats.backends.keras.model.walk import KerasNode, ModelTree
from tb_layerstats.faults import Faults
from tb_layerstats.storage import files

Metadata = str | os.PathLike | Mapping[str, str] | None
MOST_POINTS = 100_000
"""The Projector shows no more."""
_STOCK_TENSOR = "layer_with_weights-0/embeddings/.ATTRIBUTES/VARIABLE_VALUE"


def check_names(model: keras.Model, metadata: Metadata) -> None:
    nodes = _embeddings(model)
    known = {name for node in nodes for name in (node.name, node.module.name)}
    if isinstance(metadata, Mapping) and (unknown := sorted(set(metadata) - known)):
        raise ValueError(
            f"embeddings_metadata names {unknown}, which are no Embedding layers of this model. "
            f"Use one of {[node.name for node in nodes]}."
        )


def write_embeddings(model: keras.Model, metadata: Metadata, log_dir: str, faults: Faults) -> None:
    """Into the run `train`, since the Projector reads nothing outside a run's folder.

    `log_dir` gets the stock callback's configuration, which names a tensor in a checkpoint.
    """
    run = files.join(log_dir, "train")
    files.make_folder(run)
    config, stock = ProjectorConfig(), ProjectorConfig()
    for index, node in enumerate(node for node in _embeddings(model) if node.module.built):
        table = node.module.embeddings
        points = read(table) if isinstance(table, keras.Variable) else np.asarray(table)
        text = io.StringIO()
        np.savetxt(text, points[:MOST_POINTS].astype(np.float32), "%.7g", "\t")
        entry = config.embeddings.add(tensor_name=node.name, tensor_path=f"embedding_{index}.tsv")
        _replace(files.join(run, entry.tensor_path), text.getvalue())
        names = node.name, node.module.name
        given = map(metadata.get, names) if isinstance(metadata, Mapping) else [metadata]
        path = next((os.fspath(each) for each in given if each is not None), None)
        stock.embeddings.add(tensor_name=_STOCK_TENSOR, metadata_path=path)
        if path is not None:
            with faults.guard(f"reading the labels of {node.name!r}", "Its points have none"):
                labels = label_lines(_find(path, log_dir), len(points))
                _replace(files.join(run, f"labels_{index}.tsv"), "\n".join(labels) + "\n")
                entry.metadata_path = f"labels_{index}.tsv"
    for folder, each in ((run, config), (log_dir, stock)):
        _replace(files.join(folder, "projector_config.pbtxt"), text_format.MessageToString(each))


def label_lines(path: str, rows: int) -> list[str]:
    """One line for each row of the table, after a header if there are several columns."""
    data = files.read(path)
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    lines = [line.removesuffix("\n") for line in io.StringIO(text, newline=None)]
    tabs = lines[0].count("\t") if lines else 0
    header = int(tabs > 0)
    # A blank last line must not make up for a missing header or label. A space can be a token.
    while lines and not lines[-1].strip() and (tabs or not lines[-1] or len(lines) > rows):
        lines.pop()
    if tabs and len(lines) == rows:
        raise ValueError(
            f"{path} has several columns and {rows} lines for {rows} rows, so it lacks a header "
            "line or a row; its first line must name the columns"
        )
    if len(lines) != rows + header:
        raise ValueError(
            f"{path} has {len(lines) - header} labels for {rows} rows; give one line for each "
            "row, with a header line only if there are several tab-separated columns"
        )
    for number, line in enumerate(lines, 1):
        if line.count("\t") != tabs and (tabs or line.strip()):
            raise ValueError(
                f"line {number} of {path}, {line!r:.50}, does not have the {tabs + 1} "
                "tab-separated column(s) of line 1; give every line the same columns"
            )
    # The Projector drops blank lines, such as the padding token's, which would shift all others.
    return [line if line.strip() else "(blank)" + line for line in lines[: MOST_POINTS + header]]


def _embeddings(model: keras.Model) -> list[KerasNode]:
    nodes = ModelTree(model).nodes()
    return [node for node in nodes if isinstance(node.module, keras.layers.Embedding)]


def _find(path: str, log_dir: str) -> str:
    """A relative path counts from `log_dir`, as for the stock callback, or else from here."""
    beside = files.join(log_dir, path)
    return beside if files.kind(beside) else path


def _replace(path: str, text: str) -> None:
    """In one move, since TensorBoard may be reading."""
    system, name = files.locate(path)
    system.pipe_file(f"{name}.part", text.encode())
    system.mv(f"{name}.part", name)
