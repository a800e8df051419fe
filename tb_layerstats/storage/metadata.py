"""Names and versions that the writer and the readers share."""

PLUGIN_NAME = "layerstats"
RECORD_TAG = "layerstats/record"
FORMAT_VERSION = 1
TRACE_TAG = "layerstats/trace"
TRACE_VERSION = 1
LOGS_TAG = "layerstats/logs"
LOGS_VERSION = 1
FINDINGS_TAG = "layerstats/findings"
HPARAMS_TAG = "_hparams_/session_start_info"


def histogram_tag(kind: str, layer: str, tensor: str) -> str:
    """The tag of a "weight", "gradient" or "activation" histogram."""
    if kind == "activation" and tensor == "output":
        return f"activations/{layer}"
    return f"{kind}s/{layer}/{tensor}"
