from . import estimators as estimators
from . import figures as figures
from . import lightning as lightning
from . import schedule as schedule
from . import summary as summary
from . import transformers as transformers
from .attach.auto import auto as auto
from .backends.keras.callback import LayerStats as LayerStats
from .backends.torch.watch import watch as watch
from .diagnosis import diagnose as diagnose
from .inspection import inspect as inspect
from .recorder import Recorder as Recorder
from .replay.player import Replay as Replay
from .reporting.document import report as report
from .storage.table import read as read
from .summary_layer import SummaryLayer as SummaryLayer

__version__: str
