import gc
import os
import shutil
import signal
import tempfile

import jax
import pytest

pytest.register_assert_rewrite("tests.support")


def pytest_configure(config):
    """Most of the time goes on compiling, so the modules and processes of a run share their programs."""
    if not hasattr(config, "workerinput"):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder = tempfile.mkdtemp()
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        # Every core has a process, so splitting a compilation over the cores only adds work.
        os.environ["XLA_FLAGS"] = f"--xla_cpu_parallel_codegen_split_count=1 {os.getenv('XLA_FLAGS', '')}"


def pytest_collection_finish():
    """Tracing makes millions of objects. Look for cycles seldom, and never among the imported libraries."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    """Run the test with `jax_enable_x64` off, and again with it on."""
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", request.param)
    yield request.param
    jax.config.update("jax_enable_x64", before)


@pytest.fixture(scope="session")
def _compilations():
    names = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    return names


@pytest.fixture
def compilations(_compilations):
    """The names of the programs compiled since the test began, or since it cleared this list."""
    _compilations.clear()
    return _compilations


@pytest.fixture(autouse=True, scope="module")
def _forget_programs():
    """Compiled programs hold memory mappings, of which a process may have only so many."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.fixture(autouse=True, scope="module")
def _compile_quickly(request):
    """Most programs run on little data: XLA transforms them as usual, but LLVM does not."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", not request.node.get_closest_marker("optimised"))
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(autouse=True, scope="session")
def heeding_ctrl_c():
    """A shell's background job ignores SIGINT, and the tests that interrupt a fit would then never end."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
