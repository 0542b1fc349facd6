"""How often each loop and branch of a jaxpr runs.

`label` puts each `while`, `scan` and `cond` in a named scope of its own, which XLA keeps in its metadata.
`run_counting` evaluates the labelled jaxpr with a counter for each of their bodies.
"""

import re
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

SITE = re.compile(r"site(\d+)")


class Site(NamedTuple):
    """A loop or a branch. Its label is the index of its first counter, which counts how often it begins."""

    bodies: int  # a loop has one; a counter for each follows
    end: int  # the counters of the sites within it stop here


class Trips(NamedTuple):
    """What the counters of a program have come to."""

    sites: dict
    counts: list

    def share(self, site, body=0):
        """How often a body runs, on average, each time that its site begins."""
        return self.counts[site + 1 + body] / max(self.counts[site], 1)

    def steps(self, site):
        """The same for the busiest body within a site."""
        return max(self.counts[site : self.sites[site].end]) / max(self.counts[site], 1)


def label(jaxpr):
    """The jaxpr with its sites labelled, those sites by label, and the number of counters."""
    sites, used = {}, 0

    def relabel(value):
        if type(value) is tuple:
            return tuple(map(relabel, value))
        if not isinstance(value, Jaxpr) or not any(map(_has_sites, value.eqns)):
            return value
        return value.replace(eqns=[visit(eqn) if _has_sites(eqn) else eqn for eqn in value.eqns])

    def visit(eqn):
        nonlocal used
        first, bodies = used, len(eqn.params.get("branches", [None]))
        is_site = eqn.primitive.name in _RULES
        used += is_site * (1 + bodies)
        eqn = eqn.replace(params={key: relabel(value) for key, value in eqn.params.items()})
        if not is_site:
            return eqn
        sites[first], source = Site(bodies, used), eqn.source_info
        return eqn.replace(source_info=source.replace(name_stack=source.name_stack.extend(f"site{first}")))

    return relabel(jaxpr), sites, used


def _has_sites(eqn):
    inner = (each for jaxpr in jaxprs_in_params(eqn.params) for each in jaxpr.eqns)
    return eqn.primitive.name in _RULES or any(map(_has_sites, inner))


def run_counting(jaxpr, counts, *arguments):
    """The counters after a labelled jaxpr has run, and its outputs."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *arguments], strict=True))

    def read(atoms):
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        inputs = read(eqn.invars)
        if rule := _RULES.get(eqn.primitive.name):
            site = int(SITE.findall(str(eqn.source_info.name_stack))[-1])
            counts, outputs = rule(site, counts.at[site].add(1), inputs, **eqn.params)
        elif _has_sites(eqn):  # A call, such as `jit`.
            [callee] = jaxprs_in_params(eqn.params)
            counts, outputs = run_counting(callee, counts, *inputs)
        else:
            with eqn.ctx.manager:
                outputs = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
            outputs = outputs if eqn.primitive.multiple_results else [outputs]
        values.update(zip(eqn.outvars, outputs, strict=True))
    return counts, read(jaxpr.outvars)


def _while(site, counts, inputs, *, cond_jaxpr, body_jaxpr, cond_nconsts, body_nconsts):
    start = cond_nconsts + body_nconsts

    def goes_on(state):
        return run_counting(cond_jaxpr, counts, *inputs[:cond_nconsts], *state)[1][0]

    def turn(carry):
        counts, old = carry
        counts, new = run_counting(body_jaxpr, counts.at[site + 1].add(1), *inputs[cond_nconsts:start], *old)
        if cond_jaxpr.out_avals[0].shape:  # Under `vmap`, members that have ended keep their state.
            mask = goes_on(old)
            new = [
                lax.select(lax.broadcast_in_dim(mask, after.shape, range(mask.ndim)), after, before)
                for after, before in zip(new, old, strict=True)
            ]
        return counts, new

    return lax.while_loop(lambda carry: jnp.any(goes_on(carry[1])), turn, (counts, inputs[start:]))


def _scan(site, counts, inputs, *, jaxpr, length, reverse, ft_in, **_):
    constants, start, stacks = map(list, ft_in.update(inputs).unpack())

    def turn(carry, slices):
        counts, outputs = run_counting(jaxpr, carry[0], *constants, *carry[1], *slices)
        return (counts, outputs[: len(start)]), outputs[len(start) :]

    (counts, state), stacks = lax.scan(
        turn, (counts.at[site + 1].add(length), start), stacks, length, reverse
    )
    return counts, [*state, *stacks]


def _cond(site, counts, inputs, *, branches, branches_platforms=None):
    def branch(index):
        return lambda counts: run_counting(branches[index], counts.at[site + 1 + index].add(1), *inputs[1:])

    if branches_platforms:  # A card takes the default too, or has a kernel that the default stands in for.
        return branch(branches_platforms.index(None))(counts)
    return lax.switch(inputs[0], [branch(index) for index in range(len(branches))], counts)


_RULES = {"while": _while, "scan": _scan, "cond": _cond}
