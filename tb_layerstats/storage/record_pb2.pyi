from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Column(_message.Message):
    __slots__ = ["present", "statistic", "values", "wide"]
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    STATISTIC_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    WIDE_FIELD_NUMBER: _ClassVar[int]
    present: bytes
    statistic: str
    values: bytes
    wide: bool
    def __init__(self, statistic: _Optional[str] = ..., present: _Optional[bytes] = ..., values: _Optional[bytes] = ..., wide: bool = ...) -> None: ...

class Envelope(_message.Message):
    __slots__ = ["checksum", "record", "version"]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    checksum: int
    record: bytes
    version: int
    def __init__(self, version: _Optional[int] = ..., record: _Optional[bytes] = ..., checksum: _Optional[int] = ...) -> None: ...

class Layer(_message.Message):
    __slots__ = ["activation", "family", "is_own", "kind", "name"]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    IS_OWN_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    activation: str
    family: str
    is_own: bool
    kind: str
    name: str
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., activation: _Optional[str] = ..., family: _Optional[str] = ..., is_own: bool = ...) -> None: ...

class Layout(_message.Message):
    __slots__ = ["layers", "sources", "tensors"]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    layers: _containers.RepeatedCompositeFieldContainer[Layer]
    sources: str
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    def __init__(self, layers: _Optional[_Iterable[_Union[Layer, _Mapping]]] = ..., tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., sources: _Optional[str] = ...) -> None: ...

class Moment(_message.Message):
    __slots__ = ["activation_source", "batch_size", "epoch", "epoch_length", "epoch_step", "estimator", "fingerprint", "fixed_weights", "framework", "notes", "optimizer", "optimizer_steps", "own_statistics", "population", "step", "task"]
    ACTIVATION_SOURCE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    EPOCH_LENGTH_FIELD_NUMBER: _ClassVar[int]
    EPOCH_STEP_FIELD_NUMBER: _ClassVar[int]
    ESTIMATOR_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    FIXED_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    FRAMEWORK_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_STEPS_FIELD_NUMBER: _ClassVar[int]
    OWN_STATISTICS_FIELD_NUMBER: _ClassVar[int]
    POPULATION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    activation_source: str
    batch_size: int
    epoch: int
    epoch_length: int
    epoch_step: int
    estimator: str
    fingerprint: int
    fixed_weights: bool
    framework: str
    notes: _containers.RepeatedScalarFieldContainer[str]
    optimizer: str
    optimizer_steps: int
    own_statistics: _containers.RepeatedScalarFieldContainer[str]
    population: int
    step: int
    task: str
    def __init__(self, step: _Optional[int] = ..., epoch: _Optional[int] = ..., epoch_step: _Optional[int] = ..., epoch_length: _Optional[int] = ..., population: _Optional[int] = ..., batch_size: _Optional[int] = ..., estimator: _Optional[str] = ..., fixed_weights: bool = ..., notes: _Optional[_Iterable[str]] = ..., optimizer_steps: _Optional[int] = ..., fingerprint: _Optional[int] = ..., framework: _Optional[str] = ..., own_statistics: _Optional[_Iterable[str]] = ..., optimizer: _Optional[str] = ..., task: _Optional[str] = ..., activation_source: _Optional[str] = ...) -> None: ...

class Record(_message.Message):
    __slots__ = ["columns", "layout", "moment"]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    MOMENT_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    layout: bytes
    moment: Moment
    def __init__(self, moment: _Optional[_Union[Moment, _Mapping]] = ..., layout: _Optional[bytes] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ["disconnected", "is_main", "is_output", "layer", "name", "origin", "purpose", "role", "shape", "trainable", "unit_axis"]
    DISCONNECTED_FIELD_NUMBER: _ClassVar[int]
    IS_MAIN_FIELD_NUMBER: _ClassVar[int]
    IS_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    PURPOSE_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    TRAINABLE_FIELD_NUMBER: _ClassVar[int]
    UNIT_AXIS_FIELD_NUMBER: _ClassVar[int]
    disconnected: bool
    is_main: bool
    is_output: bool
    layer: str
    name: str
    origin: str
    purpose: str
    role: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    trainable: bool
    unit_axis: int
    def __init__(self, layer: _Optional[str] = ..., name: _Optional[str] = ..., role: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., trainable: bool = ..., disconnected: bool = ..., is_output: bool = ..., purpose: _Optional[str] = ..., is_main: bool = ..., unit_axis: _Optional[int] = ..., origin: _Optional[str] = ...) -> None: ...
