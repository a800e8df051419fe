"""Hears the functions that a model calls during an experiment."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.backends.torch.tensors.memory import HOST
from tb_layerstats.lines import Line, user_line

_DROPOUTS = {
    **dict.fromkeys(
        ("dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"), (1, "p", 2)
    ),
    "scaled_dot_product_attention": (4, "dropout_p", 99),
    "multi_head_attention_forward": (10, "dropout_p", 13),
}
"""The place and the name of each function's rate, and the place of its flag for training."""
_DROPOUT_MODULES = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout
_MASKINGS = {"eq", "ne", "not_equal", "gt", "greater", "bool"}
_QUESTIONS = {*_MASKINGS, "ge", "lt", "le", "isin", "argmax", "nonzero", "count_nonzero", "sign"}
_OPERATORS = {f"__{name}__": name for name in ("eq", "ne", "gt", "ge", "lt", "le")}
_NORMAL = {"randn", "randn_like", "normal", "normal_", "_standard_normal"}
_REJECTING = {"_standard_gamma", "_sample_dirichlet", "poisson", "binomial"}
"""How many random numbers these take depends on their arguments."""
_NARROW = {torch.float16: "float16", torch.bfloat16: "bfloat16"}


class _Followed(NamedTuple):
    place: int
    given: torch.Tensor
    version: int
    unchanged: torch.Tensor


class Functions(TorchFunctionMode):
    """A model that looks for padding or for some token in its ids still finds it where training had
    it. So its masks, lengths and indices stay as they were, whatever is changed."""

    def __init__(self, innermost_layer: Callable[[], str]) -> None:
        super().__init__()
        self.dropout: str | None = None
        """The first layer in which it has acted."""
        self.dropout_rate = 0.0
        self.dropout_line: Line | None = None
        self.draws_noise = False
        self.fills: set[tuple[int, float]] = set()
        self.precisions: frozenset[str] = frozenset()
        self._layer, self._rejects = innermost_layer, False
        self._followed: dict[int, _Followed] = {}

    def follow(self, place: int, given: torch.Tensor, unchanged: torch.Tensor) -> None:
        followed = _Followed(place, given, private.version_of(given), unchanged)
        self._followed[private.storage_id(given.untyped_storage())] = followed

    def note_stray(self, module: nn.Module) -> None:
        """`eval()` does not reach a module that the model makes during its call."""
        if isinstance(module, _DROPOUT_MODULES) and module.training:
            self._note_dropout(module.p)

    def draws(self, device: torch.device) -> object:
        """Where the shadow's generators stand. Call it inside the shadow."""
        if self._rejects:
            return object()
        return [torch.rand(2, device=each).tolist() for each in dict.fromkeys((HOST, device))]

    def __torch_function__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _DROPOUTS:
            place, keyword, flag = _DROPOUTS[name]
            is_on = args[flag] if flag < len(args) else kwargs.get("training", kwargs.get("train"))
            if is_on is None or is_on:
                self._note_dropout(args[place] if place < len(args) else kwargs.get(keyword, 0))
        elif self._followed and args and (plain := _OPERATORS.get(name, name)) in _QUESTIONS:
            args = self._asked_of_the_unchanged(plain, args)
        self.draws_noise |= name in _NORMAL
        self._rejects |= name in _REJECTING
        result = func(*args, **kwargs)
        if type(result) is torch.Tensor and (narrow := _NARROW.get(result.dtype)):
            self.precisions |= {narrow}
        return result

    def _note_dropout(self, rate: float) -> None:
        if self.dropout is None and 0 < rate < 1:
            self.dropout, self.dropout_rate = self._layer(), rate
            self.dropout_line = user_line()

    def _asked_of_the_unchanged(self, name: str, args: tuple) -> tuple:
        ids, other = args[0], args[1] if len(args) > 1 else 0
        if not (nested.is_plain(ids) and private.has_storage(ids)):
            return args
        followed = self._followed.get(private.storage_id(ids.untyped_storage()))
        is_pairwise = isinstance(other, torch.Tensor) and other.numel() > 1 and name != "isin"
        if followed is None or is_pairwise or followed.given.dtype != ids.dtype:
            return args
        place, given, version, unchanged = followed
        if private.version_of(given) != version:  # The model has written to it.
            return args
        # A comparison of a part, such as the first token, makes no mask.
        if name in _MASKINGS and type(other) is int and 2 * ids.numel() > given.numel():
            self.fills |= {(place, other)} if other >= 0 else set()
        return unchanged.as_strided(ids.shape, ids.stride(), ids.storage_offset()), *args[1:]
