"""What a trace shows that its results do not."""

import re

import jax
import jax.extend
import numpy as np

from tb_layerstats.backends.keras.primitives import Nest


def constant_zeros(traced: jax.stages.Traced) -> Nest:
    """For each result of a jitted function's trace, whether it is zero whatever the arguments.

    That is JAX's gradient for a variable on which the loss does not depend.
    """
    jaxpr = traced.jaxpr.jaxpr
    fills = (each for each in jaxpr.eqns if each.primitive.name == "broadcast_in_dim")
    zeros = {id(each.outvars[0]) for each in fills if _is_zero(each.invars[0])}
    flags = [id(result) in zeros or _is_zero(result) for result in jaxpr.outvars]
    return jax.tree.unflatten(jax.tree.structure(traced.out_info), flags)


def are_alike(one: "jax.extend.core.ClosedJaxpr", other: "jax.extend.core.ClosedJaxpr") -> bool:
    """Whether two closed jaxprs compute the same."""
    texts = {re.sub(r" at 0x\w+", "", str(each)) for each in (one, other)}
    return len(texts) == 1 and all(
        np.array_equal(a, b) for a, b in zip(_constants(one), _constants(other), strict=True)
    )


def _constants(closed: "jax.extend.core.ClosedJaxpr") -> list[jax.Array]:
    inner = (each.params["jaxpr"] for each in closed.eqns if "jaxpr" in each.params)
    nested = (_constants(each) for each in inner if hasattr(each, "consts"))
    return [*closed.consts, *(constant for each in nested for constant in each)]


def _is_zero(atom: object) -> bool:
    return isinstance(atom, jax.extend.core.Literal) and not np.any(atom.val)
