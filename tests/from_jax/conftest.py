import jax
import pytest

# Nearly all the time of these tests is XLA compiling.
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def place(device):
    """The JAX device on which the test's arrays are made."""
    with jax.default_device(jax.devices(device)[0]), jax.default_matmul_precision("highest"):
        yield jax.devices(device)[0]


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
