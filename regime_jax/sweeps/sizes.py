"""What traced code shows about its memory, long before it is compiled."""

import math
from typing import Any

import jax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr


def bytes_of(shapes: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def bytes_in_loops(traced: core.ClosedJaxpr) -> int:
    """The most that any one loop reads or writes. Other values may be fused away, but not these."""
    seen: set[int] = set()

    def largest(code: core.Jaxpr) -> int:
        sizes = [0]
        for equation in code.eqns:
            if equation.primitive.name in ("scan", "while"):
                ends = equation.invars, equation.outvars
                sizes += [bytes_of([variable.aval for variable in end]) for end in ends]
            for inner in core.jaxprs_in_params(equation.params):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    sizes.append(largest(inner))
        return max(sizes)

    return largest(dce_jaxpr(traced.jaxpr, True)[0])


def readable(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"
