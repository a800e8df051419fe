"""Sums attention's scores on their device, a few queries at a time.

A fused kernel shows no scores, so they are computed again from its arguments. The kernel itself
runs as it always does.
"""

import functools
import inspect
import math
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from tb_layerstats.backends.torch.tensors.memory import as_float, widest
from tb_layerstats.stats.attention import MASKED
from tb_layerstats.stats.slicing import Index, power_of_two_within, slices

SCORES = 1 << 19
"""How many scores exist at a time on a CPU. An accelerator takes eight times as many, if it has
the `room`, which the functions here take in bytes."""
_BYTES_A_SCORE = 28
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MULTI_HEAD = inspect.signature(functional.multi_head_attention_forward)


def of_fused_call(
    room: int,
    /,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Takes the arguments of `scaled_dot_product_attention`."""
    if query.is_nested or not (attn_mask is None or type(attn_mask) in _PLAIN):
        raise TypeError("only plain tensors can be read, not nested ones or a CausalBias")
    masks = [] if attn_mask is None else [attn_mask]
    if enable_gqa:  # The heads that share a key get an axis of their own.
        query, key, *masks = (_grouped(each, key.shape[-3]) for each in (query, key, *masks))
    return _total(_recomputed(query, key, masks, is_causal, scale, _most(query, room)))


def of_multi_head_call(room: int, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Takes the arguments of `multi_head_attention_forward`, whose inner calls no mode hears."""
    bound = _MULTI_HEAD.bind(*args, **kwargs)
    bound.apply_defaults()
    call = SimpleNamespace(**bound.arguments)
    heads, masks = call.num_heads, []
    separate = call.q_proj_weight, call.k_proj_weight
    weights = separate if call.use_separate_proj_weight else call.in_proj_weight.chunk(3)
    biases = (None, None) if call.in_proj_bias is None else call.in_proj_bias.chunk(3)
    query, key = (
        functional.linear(x if x.ndim == 3 else x[:, None], weight, bias)
        for x, weight, bias in zip((call.query, call.key), weights, biases, strict=False)
    )
    batch = query.shape[1]
    if call.bias_k is not None:
        key = torch.cat([key, call.bias_k.to(key).expand(1, batch, -1)])
    query, key = (x.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3) for x in (query, key))
    if call.static_k is not None:
        key = call.static_k.unflatten(0, (batch, heads))
    key = functional.pad(key, (0, 0, 0, 1)) if call.add_zero_attn else key
    # This is when PyTorch trusts the hint, and drops the mask.
    is_causal = call.is_causal and call.key_padding_mask is None and not call.need_weights
    if call.attn_mask is not None and not is_causal:
        mask = call.attn_mask
        masks.append(mask.unflatten(0, (batch, heads)) if mask.ndim == 3 else mask)
    if call.key_padding_mask is not None:
        masks.append(call.key_padding_mask.reshape(batch, 1, 1, -1))
    extra = ((mask, key.shape[2] - mask.shape[-1]) for mask in masks)
    padded = (functional.pad(mask, (0, keys)) if keys else mask for mask, keys in extra)
    masks = [~mask if mask.dtype == torch.bool else mask for mask in padded]
    return _total(_recomputed(query, key, masks, is_causal, None, _most(query, room)))


def of_softmax(room: int, scores: torch.Tensor, offered: torch.Tensor) -> torch.Tensor:
    """`offered` is what the softmax gets: `scores` with any masks and biases applied."""
    keys, dtype = offered.shape[-1], as_float(offered)
    rows = max(_most(offered, room) // max(keys, 1), 1)
    blocks = (x.reshape(-1, keys).split(rows) for x in (scores, offered))
    pairs = ((plain.to(dtype), full.to(dtype)) for plain, full in zip(*blocks, strict=True))
    return _total(_sums(plain, full, full - plain <= MASKED) for plain, full in pairs)


def _recomputed(
    query: torch.Tensor,
    key: torch.Tensor,
    masks: Sequence[torch.Tensor],
    is_causal: bool,
    scale: float | None,
    most: int,
) -> Iterator[torch.Tensor]:
    """A mask is true where a query may look, or else is added to the scores."""
    heads = np.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    queries, (keys, width) = query.shape[-2], key.shape[-2:]
    # A head takes a copy of its keys, and its scores for enough queries to multiply quickly.
    for index in slices(heads, max(most // max(keys * max(width, min(queries, 64)), 1), 1)):
        own_query, own_key, *own = (_part(x, index, len(heads)) for x in (query, key, *masks))
        yield from _of_heads(own_query, own_key, own, is_causal, scale, most)


def _of_heads(
    query: torch.Tensor,
    key: torch.Tensor,
    masks: Sequence[torch.Tensor],
    is_causal: bool,
    scale: float | None,
    most: int,
) -> Iterator[torch.Tensor]:
    dtype, device, queries, keys = as_float(query), query.device, query.shape[-2], key.shape[-2]
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    key = key.to(dtype).contiguous().mT
    rows = max(most // max(query.shape[:-2].numel() * keys, 1), 1)
    for start in range(0, queries if keys else 0, rows):
        stop = min(start + rows, queries)
        seen = min(stop, keys) if is_causal else keys
        with torch.autocast(device.type, enabled=False):
            scores = offered = (query[..., start:stop, :].to(dtype) * scale) @ key[..., :seen]
        hidden = torch.zeros((stop - start, seen), dtype=torch.bool, device=device)
        if is_causal:
            hidden = (~hidden).triu(start + 1)
        for mask in masks:
            part = mask.expand(*mask.shape[:-2], queries, keys)[..., start:stop, :seen]
            hidden = hidden | (~part if part.dtype == torch.bool else part <= MASKED)
            offered = offered if part.dtype == torch.bool else offered + part
        yield _sums(scores, offered, hidden if masks or is_causal else None)


def _sums(scores: torch.Tensor, offered: torch.Tensor, hidden: torch.Tensor | None) -> torch.Tensor:
    if hidden is not None:
        scores, offered = scores.masked_fill(hidden, 0), offered.masked_fill(hidden, -math.inf)
    low, high = scores.aminmax()
    # The floor keeps 0 × ∞ out, and subnormal numbers, which are slow.
    logs = offered.log_softmax(-1).clamp_(min=-80)
    nats = logs.exp().mul_(logs).sum(-1).neg_()
    sees = torch.ones_like(nats, dtype=torch.bool)
    if hidden is not None:
        sees &= ~hidden.all(-1)
    sums = nats.where(sees, 0).sum(), sees.sum(), high.maximum(-low)
    return torch.stack([each.to(widest(scores.device)) for each in sums])


def _total(blocks: Iterator[torch.Tensor]) -> torch.Tensor:
    """The sums that `ReducedAttention.add` takes."""

    def merged(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        return torch.cat([one[:2] + other[:2], one[2:].maximum(other[2:])])

    return functools.reduce(merged, blocks, next(blocks, torch.zeros(3, device="cpu")))


def _most(like: torch.Tensor, room: int) -> int:
    """The scores at a time."""
    return min(SCORES * (1 if like.is_cpu else 8), power_of_two_within(room / _BYTES_A_SCORE))


def _grouped(tensor: torch.Tensor, groups: int) -> torch.Tensor:
    if tensor.ndim < 3:
        return tensor
    return tensor.unflatten(-3, (min(groups, tensor.shape[-3]), -1))


def _part(tensor: torch.Tensor, index: Index, axes: int) -> torch.Tensor:
    """`index` is for that many axes before the last two, along which the tensor is broadcast."""
    pairs = zip(index[axes + 2 - tensor.ndim :], tensor.shape[:-2], strict=False)
    return tensor[tuple(at if size > 1 else slice(None) for at, size in pairs)] if index else tensor
