"""The names of the views. The command line checks them before it loads TensorFlow."""

import difflib
from collections.abc import Sequence

from tb_layerstats.arguments import wrong

MOST_VIEWS = 12
VIEWS = (
    *("boundary", "features", "probabilities", "example_losses", "loss", "metric"),
    *("weights", "preactivations", "activations", "gradients"),
)


def parse_views(views: object) -> list[tuple[str, str]]:
    """Returns each view's name, and what followed the colon."""
    listed = [views] if isinstance(views, str) else views
    if not isinstance(listed, Sequence) or not all(isinstance(each, str) for each in listed):
        raise TypeError(wrong("views", views, 'a name or a list, such as ["boundary", "loss"]'))
    if not 0 < len(listed) <= MOST_VIEWS:
        raise ValueError(
            f"Name 1 to {MOST_VIEWS} views, not {len(listed)}. The views are: {', '.join(VIEWS)}."
        )
    requests = [each.partition(":")[::2] for each in listed]
    for name, _ in requests:
        if name not in VIEWS:
            close = difflib.get_close_matches(name[:100], VIEWS, 1)
            guess = f" Did you mean {close[0]!r}?" if close else ""
            raise ValueError(
                f"There is no view {name!r:.100}.{guess} The views are: {', '.join(VIEWS)}."
            )
    return requests
