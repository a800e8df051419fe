"""Every use of something that TensorFlow does not make public. A test checks each."""

from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import context
from tensorflow.python.framework import config
from tensorflow.python.ops import control_flow_util, resource_variable_ops, script_ops

_Function: TypeAlias = tf.types.experimental.PolymorphicFunction


def local_variable(value: object, device: str = "") -> tf.Variable:
    """A variable of our own, which no distribution strategy mirrors and no trace owns."""
    with tf.init_scope(), tf.device(device):
        return resource_variable_ops.ResourceVariable(value, trainable=False)


def resource_deleter(handle: tf.Tensor) -> object:
    """A resource with a name is freed when this object is, and not before."""
    return resource_variable_ops.EagerResourceDeleter(handle, handle.device)


def tracing_for_xla() -> bool:
    graph = tf.compat.v1.get_default_graph()
    return tf.inside_function() and bool(control_flow_util.GraphOrParentsInXlaContext(graph))


def is_deterministic() -> bool:
    """Whether `tf.config.experimental.enable_op_determinism` has been called."""
    return bool(config.is_op_determinism_enabled())


def memory_limit(device: str) -> int:
    """The bytes that TensorFlow may take of the device with this full name."""
    context.ensure_initialized()
    devices = pywrap_tfe.TFE_ContextListDevices(context.context()._handle)
    try:
        count = pywrap_tfe.TF_DeviceListCount(devices)
        names = [pywrap_tfe.TF_DeviceListName(devices, at) for at in range(count)]
        return int(pywrap_tf_session.TF_DeviceListMemoryBytes(devices, names.index(device)))
    finally:
        pywrap_tfe.TF_DeleteDeviceList(devices)


def traces_of(function: _Function) -> list[tf.types.experimental.ConcreteFunction]:
    """The concrete functions that a `tf.function` has made so far."""
    return list(function._list_all_concrete_functions())


def as_it_is_traced(function: _Function) -> Callable:
    """The Python function of a `tf.function`, with the AutoGraph conversion that it asked for."""
    if tf.executing_eagerly() or not function._autograph:
        return function.python_function
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return tf.__internal__.autograph.tf_convert(function.python_function, enabled)


def variable_dtype(handle: tf.Tensor) -> tf.DType | None:
    """None for a resource that is no variable."""
    if handle.dtype != tf.resource:
        return None
    data = resource_variable_ops.get_eager_safe_handle_data(handle)
    described = getattr(data, "shape_and_type", [])  # A lookup table has none.
    return tf.as_dtype(described[0].dtype) if len(described) == 1 else None


def clone_dataset(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """A copy with state of its own: reading the original would change its next order."""
    ignore = tf.data.experimental.ExternalStatePolicy.IGNORE
    serialised = dataset._as_serialized_graph(external_state_policy=ignore)
    graph = tf.compat.v1.GraphDef.FromString(serialised.numpy())
    for node in graph.node:
        # Variables come out as copies, but seeds and caches as handles to the original's.
        for handle in node.attr["value"].tensor.resource_handle_val if node.op == "Const" else ():
            for kind in ("SeedGenerator", "MemoryCache"):
                if kind in handle.maybe_type_name:
                    node.CopyFrom(type(node)(name=node.name, op=f"Dummy{kind}"))
    with tf.device("CPU"):
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def python_op_maker() -> tuple[object, str]:
    """The function that puts each `tf.numpy_function` and `tf.py_function` into a graph."""
    return script_ops, "_internal_py_func"


def eager_seed_source() -> tuple[type, str]:
    """The method that draws the seed of each eager random op, once a global seed is set."""
    return context.Context, "_internal_operation_seed"
