"""The base class of the processes on JAX arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from torch_tensor0.engine.tracing._formula import UNSUITED
from torch_tensor0.jax import _calls
from torch_tensor0.jax._arguments import as_jax_dtype
from torch_tensor0.jax._deferred import (
    Deferred,
    recipe_of,
)
from torch_tensor0.jax._draws import Model, key_words
from torch_tensor0.jax._function_arguments import with_staged_functions
from torch_tensor0.ops._arguments import as_dtype
from torch_tensor0.sampling._calls import path_range
from torch_tensor0.sampling._question import Question


class Process(Deferred):
    """The base class of the stochastic processes on JAX arrays. It is a pytree, whose leaves are its arrays.

    Each model takes the arguments of its class in ``torch_tensor0.processes``, without ``seed`` and
    ``device``: every draw takes a key, and runs on the device of that key and of the arrays.

    Example:
        >>> import jax
        >>> from torch_tensor0.jax.processes import Gbm
        >>> def price(x0):
        ...     return Gbm(0.0, 0.2, 13, x0=x0).sample_par(10_000, key=jax.random.key(1), at=[-1]).mean()
        >>> round(float(jax.grad(price)(100.0)), 1)
        1.0
    """

    def __init__(self, *args: Any, dtype: Any = None, device: Any = None, **keywords: Any) -> None:
        if keywords.get("seed") is not None:
            raise TypeError(f"{type(self).__name__}: a JAX process takes no seed. Pass key= to each call.")
        if device is not None:
            raise TypeError(
                f"{type(self).__name__}: a JAX process takes no device. Move its key with jax.device_put."
            )
        if dtype is None:
            given = [*args, *keywords.values()]
            _, leaves = recipe_of(type(self), given, {})
            firm = [leaf.dtype for leaf in leaves if not jax.typeof(leaf).weak_type]
            members = [part for each in given if isinstance(each, dict) for part in each.values()]
            of_parts = [part.dtype for part in (*given, *members) if isinstance(part, Process)]
            dtype = jnp.finfo(jnp.result_type(*firm, *of_parts, float)).dtype  # Real, for a complex x0.
        plain = recipe_of(self._torch_class, args, keywords | {"dtype": as_dtype(as_jax_dtype(dtype))})
        self._recipe, self._leaves, notes = with_staged_functions(*plain)
        try:
            process = self._on_cpu()
            if notes:
                process.device_fallback()  # This calls the functions that a model only needs for its program.
        except UNSUITED as error:
            for note in notes:
                error.add_note(note)
            raise

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the paths."""
        return self._model.dtype

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape ``B`` to which the parameters broadcast. It comes first in every result."""
        return tuple(self._on_cpu().batch_shape)

    def device_ready(self) -> bool:
        """Whether the whole process runs in kernels on its device."""
        return self._on_cpu().device_ready()

    def device_fallback(self, f: Any = None, *, at: Any = None, at_times: Any = None) -> str | None:
        """Why part of the process, or the payoff ``f`` at these points, is not in a kernel; or else None."""
        reason = self._on_cpu().device_fallback()
        if f is None:
            return reason
        question = Question("device_fallback", f, None, jax.Array)
        return _calls.fallback(self._call(question, 1, 0, at, at_times, 0), reason)

    def sample(self, key: Any, *, at: Any = None, at_times: Any = None) -> Any:
        """One path: an array of shape ``(*B, n)``, or a named tuple of such. See :meth:`sample_par`."""
        (paths,), axis = self._model.draw(self._model.request(1, 0, at, at_times), key_words(key))
        return jax.tree.map(lambda array: array.squeeze(axis), paths)

    def sample_par(
        self, m: int, *, key: Any, at: Any = None, at_times: Any = None, first_path: int = 0
    ) -> Any:
        """``m`` paths: an array of shape ``(*B, m, n)``, or a named tuple of such.

        Args:
            m: The number of paths.
            key: A JAX key or an int. ``jax.random.key(7)`` draws the paths of torch's ``key=7``.
            at: The numbers of the grid points to store, which cannot be traced. All by default.
            at_times: The times of those points, in place of ``at``.
            first_path: Give paths ``first_path`` to ``first_path + m - 1`` of the draw.
        """
        return self._model.draw(
            self._model.request(*path_range(m, first_path, 0), at, at_times), key_words(key)
        )[0][0]

    def sample_map(
        self,
        m: int,
        f: Callable[[Any], Any],
        *,
        key: Any,
        at: Any = None,
        at_times: Any = None,
        first_path: int = 0,
    ) -> Any:
        """``f(self.sample_par(m))``, computed over chunks of paths that fit the batch budget.

        ``f`` returns arrays with one entry for each path on axis ``len(B)``. A gradient draws each chunk
        again. The keywords are as in :meth:`sample_par`.
        """
        return self._model.mapped(
            f, self._model.request(*path_range(m, first_path, 0), at, at_times), key_words(key)
        )[0]

    def expectation(
        self,
        f: Callable[[Any], Any],
        m: int,
        *,
        key: Any,
        at: Any = None,
        at_times: Any = None,
        first_path: int = 0,
        control: Any = None,
    ) -> Any:
        """The mean of ``f`` over ``m`` paths with its standard error, as ``Estimate(mean, stderr)``.

        The keywords that are not listed here are those of :meth:`sample_par`.

        Args:
            f: A function of a chunk of paths. It returns an array with one entry for each path on axis
                ``len(B)``, or a dict of such arrays, which gives a dict of estimates.
            m: The number of paths.
            control: A pair ``(g, known_mean)`` of a control variate and its exact mean, or a list of pairs.
        """
        question = Question("expectation", f, control, jax.Array)
        return _calls.expectation(self._call(question, m, first_path, at, at_times, key))

    def greeks(
        self,
        f: Callable[..., Any],
        m: int,
        wrt: str | Sequence[str],
        *,
        key: Any,
        params: Mapping[str, Any] | None = None,
        at: Any = None,
        at_times: Any = None,
        first_path: int = 0,
        control: Any = None,
        jacobian: bool = False,
        order: int = 1,
    ) -> Any:
        """The mean of ``f`` and its gradient in each value that ``wrt`` names, as ``(estimate, estimates)``.

        The paths and the mean are those of :meth:`expectation`, which explains the keywords that are not
        listed here. If ``f`` returns a dict, each estimate becomes a dict of them.

        Args:
            wrt: Names of arguments of the process, or of entries of ``params``. A name that is both moves
                both. A dot leads into a kernel or a law, as in ``"kernel.hurst"``.
            params: Arrays or numbers by name, which ``f`` takes as keywords after the paths.
            jacobian: Give each entry of the mean its own derivatives, of shape ``(*mean.shape,
                *value.shape)``. Otherwise they are those of the sum of its entries.
            order: With 2, the result is ``(estimate, first, second)``. ``second[i][j]`` is the derivative of
                ``first[i]`` in ``wrt[j]``, whose axes come last.

        Example:
            >>> import jax
            >>> from torch_tensor0.jax.processes import Gbm
            >>> def call(x, strike):
            ...     return jax.nn.relu(x[:, -1] - strike)
            >>> process = Gbm(0.0, 0.2, 13, x0=100.0)
            >>> _, slopes = process.greeks(call, 100_000, ["x0", "strike"], params={"strike": 100}, key=1)
            >>> [round(float(slope.mean), 2) for slope in slopes]
            [0.54, -0.46]
        """
        question = Question("greeks", f, control, jax.Array)
        call = self._call(question, m, first_path, at, at_times, key)
        return _calls.greeks(call, wrt, params or {}, order, jacobian)

    @property
    def _model(self) -> Model:
        return Model(self._recipe, self._leaves)

    def _call(
        self, question: Question, m: int, first_path: int, at: Any, at_times: Any, key: Any
    ) -> _calls.Call:
        model = self._model
        request = model.request(*path_range(m, first_path, 1), at, at_times)
        return _calls.Call(model, question, request, key_words(key))
