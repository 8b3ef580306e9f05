"""The ways to sample a process."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor

from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.modelling._compiled import (
    PLAIN,
    Summary,
    Variant,
)
from torch_tensor0.modelling._parameters import (
    Value,
)
from torch_tensor0.modelling._statistics import Statistic
from torch_tensor0.modelling._variation import require_variations
from torch_tensor0.ops._arguments import as_int_within, constant
from torch_tensor0.ops._device import DeviceLike
from torch_tensor0.ops._library import native
from torch_tensor0.processes import _calls
from torch_tensor0.processes._model import Key, Model
from torch_tensor0.processes._points import Located, Selection, point_numbers, selection_of
from torch_tensor0.processes._result_class import result_class
from torch_tensor0.processes._short_call import ShortCall
from torch_tensor0.processes._variant_walk import sample_with_sampler, walk_variant
from torch_tensor0.sampling._estimates import Estimate

Points = int | Sequence[int] | Tensor


class Common(TypedDict, total=False):
    """The keywords that every process takes. See :class:`Process`."""

    seed: Key | None
    device: DeviceLike | None
    dtype: Any
    batch_budget: int | None
    times: Value | None
    statistics: Mapping[str, Statistic] | None
    sampler: str | None


class Process(Model):
    """A stochastic process on a grid of ``n`` points. Its parameters are attributes, held as tensors.

    A parameter is a number, a NumPy value, a list, a tensor or an ``nn.Parameter``. Those with axes broadcast
    to a batch shape ``B``, and every member of the batch sees the same noise. Every process also takes:

    Args:
        seed: Starts a stream of its own, which each call advances. Without one, each call takes a key from
            torch's generator.
        device: Where to sample. By default the device of the tensor arguments, else torch's default.
        dtype: float32 or float64. By default that of the tensor arguments, else torch's default.
        batch_budget: Bytes for scratch and chunks. By default ``TENSOR0_BATCH_BYTES``, else 1 GiB.
        times: An uneven grid of ``n`` times from 0, in place of ``t``.
        statistics: Further results by name, such as ``{"high": RunningMax()}``, which the kernel keeps.
        sampler: ``"independent"``, ``"antithetic"`` or ``"sobol"``.
    """

    _components: ClassVar[int | None] = None  # Values at a point, for a model whose program cannot say.
    _short: ShortCall | None = None

    @property
    def noise_shape(self) -> tuple[int, int]:
        """Of one path's ``noise``: the normal, uniform and exponential draws of a step, and the steps."""
        require_variations(type(self), variant := self._variant._replace(takes_noise=True))
        return len(self._outline(variant)[2]), self.n - 1

    def device_ready(self) -> bool:
        """Whether the whole process runs inside one kernel on its device."""
        return self.device_fallback() is None

    def device_fallback(self) -> str | None:
        """Why part of the process is stepped in PyTorch instead; None if no part is."""
        return None

    def sample(
        self, *, at: Points | None = None, at_times: Value | None = None, key: Key | None = None
    ) -> Any:
        """One path: shape ``(*B, n)``, or a named tuple of such. See :meth:`sample_par`."""
        if at is None and at_times is None and (outputs := self._short_call(1, key, 0, True)):
            return self._pack(outputs)
        columns = selection_of(self, at, at_times)
        inputs, batch = self._inputs()
        outputs = self._run(inputs, batch, self._draw(key, 1, 0), columns)
        return self._results_of([output.squeeze(len(batch)) for output in outputs])

    def sample_par(
        self,
        m: int,
        *,
        at: Points | None = None,
        at_times: Value | None = None,
        key: Key | None = None,
        first_path: int = 0,
        noise: Any = None,
        out: Any = None,
        mesh: Any = None,
    ) -> Any:
        """``m`` paths: a contiguous tensor of shape ``(*B, m, n)``, or a named tuple of such.

        Args:
            m: The number of paths.
            at: The numbers of the grid points to store, in any order; negative ones count from the end. All
                by default.
            at_times: The times of those points, in place of ``at``. Each must be on the grid, to rounding.
            key: An int or a key tensor. It fixes the draw and advances nothing.
            first_path: Give paths ``first_path`` to ``first_path + m - 1`` of the draw.
            noise: Standard normals of shape ``(m, *noise_shape)``, which stand in for the plain draws.
            out: Tensors on the host to fill, a chunk at a time.
            mesh: A ``DeviceMesh``. Each rank draws its share, and the results are ``DTensor``s.
        """
        m, first_path = path_range(m, first_path, 0)
        is_whole = at is None and at_times is None and noise is None and out is None and mesh is None
        if is_whole and (outputs := self._short_call(m, key, first_path, False)):
            return self._pack(outputs)
        return _calls.sample_par(self, m, first_path, selection_of(self, at, at_times), key, noise, out, mesh)

    def forward(self, m: int, **options: Any) -> Any:
        """The same as :meth:`sample_par`."""
        return self.sample_par(m, **options)

    def sample_map(
        self,
        m: int,
        f: Callable[[Any], Any],
        *,
        at: Points | None = None,
        at_times: Value | None = None,
        key: Key | None = None,
        first_path: int = 0,
        noise: Any = None,
        mesh: Any = None,
    ) -> Any:
        """``f(self.sample_par(m))``, computed over chunks of paths that fit the batch budget.

        ``f`` returns a tensor, or a tuple or dict of them, with one entry for each path on axis ``len(B)``.
        It sees one chunk at a time, so an entry must depend on its own path alone.
        """
        columns = selection_of(self, at, at_times)
        return _calls.sample_map(self, f, *path_range(m, first_path, 0), columns, key, noise, mesh)

    def expectation(
        self,
        f: Callable[[Any], Tensor],
        m: int,
        *,
        at: Points | None = None,
        at_times: Value | None = None,
        key: Key | None = None,
        first_path: int = 0,
        noise: Any = None,
        mesh: Any = None,
        target_stderr: float | None = None,
        progress: bool = False,
    ) -> Estimate:
        """The mean of ``f`` over ``m`` paths, with its standard error. ``f`` is as in :meth:`sample_map`.

        The gradient of the mean includes a likelihood ratio for rates of jumps and of regimes.

        Args:
            mesh: The ranks share the paths. Each gets the whole estimate, and its whole gradient.
            target_stderr: Stop before ``m`` paths once every standard error is at most this, and rests on
                enough paths to be believed. With ``PerPath`` values or ``noise``, all paths are used.
            progress: Show a bar. It needs tqdm.
        """
        if not callable(f):
            raise TypeError(f"expectation takes the function first and then m, but f is {f!r}.")
        columns = selection_of(self, at, at_times)
        return _calls.expectation(
            self, f, *path_range(m, first_path, 1), columns, key, noise, mesh, target_stderr, progress
        )

    def greeks(
        self,
        f: Callable[[Any], Tensor],
        m: int,
        wrt: Sequence[Tensor],
        *,
        at: Points | None = None,
        at_times: Value | None = None,
        key: Key | None = None,
        mesh: Any = None,
        progress: bool = False,
    ) -> tuple[Estimate, tuple[Estimate, ...]]:
        """The mean of ``f`` and its gradient in each tensor of ``wrt``, all with standard errors.

        They come from 32 independent batches, which share at least ``m`` paths. If the mean has several
        entries, the gradients are those of their sum. The first ``m`` values of a ``PerPath`` parameter are
        dealt among the batches at random, and the mean is then that of :meth:`expectation`.
        """
        columns = selection_of(self, at, at_times)
        return _calls.greeks(self, f, path_range(m, 0, 1)[0], wrt, columns, key, mesh, progress)

    def _short_call(self, m: int, key: Key | None, first: int, drops_axis: bool) -> list[Tensor] | None:
        if torch.compiler.is_compiling():
            return None
        short = self._short
        if short is None or not short.is_for(self):
            short = ShortCall(self, self._only_declares())
            self.__dict__["_short"] = short if short.may_be_kept else None
        return short.run(self, m, key, first, drops_axis) if short.is_possible else None

    def _only_declares(self) -> bool:
        """Whether its program is all that it runs."""
        model: Any = type(self)
        return _keeps_the_hooks(model)

    def _draw(self, key: Key | None, m: int, first_path: int) -> Draw:
        return Draw(self._key(key), m, first_path, self.dtype, self.batch_budget)

    def _columns(self, at: Any) -> list[int] | None:
        if at is None:
            return None
        points = point_numbers(at)
        for point in points:
            if not -self.n <= point < self.n:
                raise ValueError(
                    f"at holds {point}, but the grid has {self.n} points. Use {-self.n} to {self.n - 1}."
                )
        return [point % self.n for point in points]

    def _run(self, inputs: Tables, batch: torch.Size, draw: Draw, columns: Selection) -> list[Tensor]:
        if isinstance(columns, Located):
            return [columns.picked(output) for output in self._run(inputs, batch, draw, None)]
        if self._variant.sampler == PLAIN.sampler:
            outputs = self._sample_within_budget(inputs, batch, draw, columns)
        else:
            outputs = sample_with_sampler(self, inputs, batch, draw, columns)
        return [output.unflatten(0, batch) for output in outputs] if len(batch) > 1 else outputs

    def _sample_within_budget(
        self, inputs: Tables, batch: torch.Size, draw: Draw, columns: list[int] | None
    ) -> list[Tensor]:
        return self._sample(inputs, draw, columns)

    def _sample(self, inputs: Tables, draw: Draw, columns: list[int] | None) -> list[Tensor]:
        return self._walk(inputs, draw, self.n, columns)

    def _walk(self, inputs: Tables, draw: Draw, n: int, columns: list[int] | None) -> list[Tensor]:
        if self._is_plain and draw.noise is None and not draw.is_scored:
            return self._execute(PLAIN, False, inputs, draw, n, columns)
        variant = self._variant._replace(takes_noise=draw.noise is not None, is_scored=draw.is_scored)
        return walk_variant(self, variant, inputs, draw, n, columns)

    def _execute(
        self, variant: Variant, is_first: bool, inputs: Tables, draw: Draw, n: int, columns: list[int] | None
    ) -> list[Tensor]:
        return self._run_program(self._program(variant, is_first), inputs, draw, n, columns)

    def _run_program(
        self, program: Summary, inputs: Tables, draw: Draw, n: int, columns: list[int] | None
    ) -> list[Tensor]:
        text, names, _ = program
        stored = None if columns is None else sorted(set(columns)) or [0]
        outputs = draw.run(text, [inputs[name] for name in names], n, stored)
        if columns is None or stored is None or stored == columns:
            return outputs
        position = {point: column for column, point in enumerate(stored)}
        return self._select(outputs, [position[point] for point in columns])

    def _select(self, outputs: list[Tensor], columns: list[int] | None) -> list[Tensor]:
        if columns is None:
            return outputs
        order = constant(columns, torch.int64, self.device)
        return [output.index_select(-1, order) for output in outputs]

    def _path_values(self, columns: list[int] | None) -> int:
        return (self._components or self._program()[2]) * (self.n if columns is None else len(columns))

    def _pack(self, outputs: list[Tensor]) -> Any:
        result = type(self)._result
        return outputs[0] if result is None else result(*outputs)

    def _results_of(self, outputs: list[Tensor]) -> Any:
        """The model's own, followed by its statistics."""
        count = len(outputs) - len(self._variant.statistics)
        if count == len(outputs):
            return self._pack(outputs)
        own, names = self._pack(outputs[:count]), [name for name, _ in self._outline(self._variant)[0]]
        fields = own._fields if hasattr(own, "_fields") else (names[0] if count == 1 else "x",)
        return result_class((*fields, *names[count:]))(
            *(own if isinstance(own, tuple) else (own,)), *outputs[count:]
        )


@cache
def _keeps_the_hooks(model: Any) -> bool:
    return all(
        getattr(model, hook) is getattr(Process, hook)
        for hook in ("_tables", "_sample", "_sample_within_budget")
    )


def path_range(m: Any, first_path: Any, fewest: int) -> tuple[int, int]:
    count = as_int_within("the number of paths m", m, fewest, native.MAX_PATH_INDEX)
    return count, as_int_within("first_path", first_path, 0, native.MAX_PATH_INDEX - count)
