"""The counting of `bench launches`, on toy programs and written-out HLO. It needs no CUDA plugin."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxpr_as_fun

from bench.launches import compiles, model
from bench.launches.cards import CARDS
from bench.launches.hlo import parse
from bench.launches.kernels import cost_of
from bench.launches.trips import Site, Trips, label, run_counting
from bench.launches.work import work_of

HLO = """HloModule toy, entry_computation_layout={(f32[100,64]{1,0})->f32[64]{0}}

%read_row (matrix: f32[100,64], at: s32[]) -> f64[1,64] {
  %matrix = f32[100,64]{1,0} parameter(0)
  %at = s32[] parameter(1)
  %wide = f64[100,64]{1,0} convert(%matrix)
  %row = f64[1,64]{1,0} dynamic-slice(%wide, %at, %at), dynamic_slice_sizes={1,64}
  ROOT %exp = f64[1,64]{1,0} exponential(%row)
}

%write_row (matrix: f32[100,64], row: f32[1,64], at: s32[]) -> f32[100,64] {
  %matrix = f32[100,64]{1,0} parameter(0)
  %row = f32[1,64]{1,0} parameter(1)
  %at = s32[] parameter(2)
  ROOT %new = f32[100,64]{1,0} dynamic-update-slice(%matrix, %row, %at, %at)
}

%idle (x: f32[64,64]) -> f32[64,64] {
  ROOT %x = f32[64,64]{1,0} parameter(0)
}

%factorise (x: f32[64,64]) -> (f32[64,64], s32[]) {
  %x = f32[64,64]{1,0} parameter(0)
  ROOT %factor = (f32[64,64]{0,1}, s32[]) custom-call(%x), custom_call_target="cusolver_potrf_ffi"
}

%negate (x: f32[64,64]) -> f32[64,64] {
  %x = f32[64,64]{1,0} parameter(0)
  ROOT %minus = f32[64,64]{1,0} negate(%x)
}

%test (x: f32[64,64]) -> pred[] {
  %x = f32[64,64]{1,0} parameter(0)
  ROOT %flag = pred[] compare(%x, %x), direction=LT
}

%turn (state: (pred[], f32[64,64])) -> f32[64,64] {
  %state = (pred[], /*index=1*/f32[64,64]{1,0}) parameter(0)
  %flag = pred[] get-tuple-element(%state), index=0
  %x = f32[64,64]{1,0} get-tuple-element(%state), index=1
  %fixed = f32[64,64]{1,0} while(%x), condition=%test, body=%negate, \
backend_config={"known_trip_count":{"n":"5"}}
  ROOT %either = f32[64,64]{1,0} conditional(%flag, %x, %x), true_computation=%factorise, \
false_computation=%idle, metadata={op_name="jit(f)/site0/while/body/site2/cond"}
}

ENTRY %main (matrix: f32[100,64], row: f32[1,64], at: s32[]) -> f32[64,64] {
  %matrix = f32[100,64]{1,0} parameter(0)
  %row = f32[1,64]{1,0} parameter(1)
  %at = s32[] parameter(2)
  %read = f64[1,64]{1,0} fusion(%matrix, %at), kind=kLoop, calls=%read_row
  %write = f32[100,64]{1,0} fusion(%matrix, %row, %at), kind=kLoop, calls=%write_row
  %product = (f32[64,64]{1,0}, s8[4096]{0}) custom-call(%matrix, %write), \
custom_call_target="__cublas$gemm", backend_config={"lhs_contracting_dimensions":["0"]}
  ROOT %loop = f32[64,64]{1,0} while(%product), condition=%test, body=%turn, \
metadata={op_name="jit(f)/site0/while"}
}
"""
# In two calls the loop took 20 turns, and 6 of them factorised.
TRIPS = Trips({0: Site(1, 5), 2: Site(2, 5)}, [2, 20, 20, 14, 6])


@pytest.mark.parametrize(
    ("name", "moved", "operations"),
    [
        ("read", 64 * (4 + 8) + 4, {(True, False): 64, (True, True): 64}),
        ("write", 64 * (4 + 4) + 4, {}),
        ("product", 4 * (2 * 6400 + 4096), {(False, False): 2 * 100 * 4096}),
    ],
)
def test_a_kernel_pays_only_for_the_entries_that_it_needs(name, moved, operations):
    entry, computations = parse(HLO)
    assert work_of(name, computations[entry], computations) == (moved, operations)


@pytest.mark.parametrize("branches", [None, "branch_computations={%idle, %factorise}"])
def test_launches_and_waits_follow_the_trips(branches):
    text = re.sub("true_computation=.*%idle", branches, HLO) if branches else HLO
    cost = cost_of(text, "t4", TRIPS)
    assert cost.library_launches == pytest.approx(1 + 3 * model.panel_launches("cholesky", 64))
    assert cost.launches - cost.library_launches == pytest.approx(2 + 11 + 10 * 5)
    assert cost.waits == 11 + 10


def test_a_loop_without_a_counter_is_an_error():
    with pytest.raises(LookupError, match="no counter"):
        cost_of(HLO.replace('site0/while"', 'site0/while/body/while"'), "t4", TRIPS)


def test_a_pallas_kernel_takes_the_steps_of_the_loop_that_stands_in_for_it():
    text = """ENTRY %main () -> f64[3,512] {
  ROOT %walk = (f64[3,512]{1,0}) custom-call(), custom_call_target="mosaic_gpu_v2", \
metadata={op_name="jit(f)/site0/cond/branch_0_fun/pallas_call"}
}"""
    cost = cost_of(text, "h100", Trips({0: Site(2, 7)}, [2, 0, 2, 2, 5, 5, 160]))
    assert (cost.launches, cost.waits, cost.pallas_steps) == (1, 0, 80)


@jax.jit
def triangle(rows):
    """The inner loop takes 0, 1, ... turns. Every third row takes the branch with a scan."""

    def row(index, total):
        total = lax.fori_loop(0, index, lambda _, total: total + 1, total)
        return lax.cond(index % 3 == 0, lambda: lax.scan(step, total, jnp.arange(4))[1].sum(), lambda: total)

    def step(total, term):
        return total + term, total % 7

    return lax.fori_loop(0, rows, row, 0)


def counted(function, argument):
    jaxpr, sites, size = label(jax.make_jaxpr(function)(argument))
    counts, [result] = jax.jit(lambda *inputs: run_counting(jaxpr, *inputs))(np.zeros(size, int), argument)
    np.testing.assert_array_equal(result, function(argument))
    return jaxpr, Trips(sites, counts.tolist())


def test_trips_of_nested_loops_and_branches():
    _, trips = counted(triangle, 5)
    assert trips.counts == [1, 5, 5, 10, 5, 3, 2, 2, 8]


def test_a_batch_takes_the_turns_of_its_slowest_member():
    halve = jax.vmap(lambda start: lax.while_loop(lambda value: value > 1, lambda value: value / 2, start))
    assert counted(halve, np.array([3.0, 100.0, 0.5]))[1].counts == [1, 7]


def test_the_default_stands_in_for_a_cards_branch():
    def loop(turns):
        return lax.fori_loop(0, turns, lambda _, total: total + 1, turns - turns)

    _, trips = counted(lambda turns: lax.platform_dependent(turns, cuda=jnp.abs, default=loop), 9)
    assert trips.steps(0) == 9


def test_labels_reach_the_compiler():
    jaxpr, trips = counted(triangle, 5)
    text = jax.jit(jaxpr_as_fun(jaxpr)).lower(5).as_text(debug_info=True)
    assert {int(site) for site in re.findall(r"site(\d+)/", text)} == trips.sites.keys()


def test_each_solver_is_compiled_for_each_card_and_in_each_program():
    fits = [name for name in compiles.PROGRAMS if name != "predict"]
    chosen = [(name, card, compiles.solver_for(name, card)) for name in fits for card in CARDS]
    assert {(card, solver) for _, card, solver in chosen} == {*itertools.product(CARDS, compiles.METHODS)}
    assert {(name, solver) for name, _, solver in chosen} == {*itertools.product(fits, compiles.METHODS)}
