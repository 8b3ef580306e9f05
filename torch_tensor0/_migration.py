"""Opens the files of the first release, which name private modules and hold the internals of a process.

Files that are written now name only public modules, so this file does not grow when code moves.
"""

import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from torch_tensor0 import processes, stride, tensor
from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._formula import Formula, Instructions
from torch_tensor0.modelling._draft import Composite
from torch_tensor0.modelling._results import rebuilt_result
from torch_tensor0.modelling._statistics import StatisticSpec
from torch_tensor0.modelling._stored_form import UPGRADES, as_varying, stored, variant_arguments
from torch_tensor0.modelling._variant import GRID, Variant
from torch_tensor0.modelling.sources._kernels import kernel_domain
from torch_tensor0.ops._library import define_in_python
from torch_tensor0.tensor._backends._matrices import SVD, flattened
from torch_tensor0.tensor._backends._torch_backend import TORCH
from torch_tensor0.tensor._operations._gradients import gradient_functions
from torch_tensor0.tensor._operations._truncation import Combined


def _svd(matrix: torch.Tensor, values_only: bool) -> list[torch.Tensor]:
    """The operator that the first release's exported programs call for each block."""
    if matrix.dim() < 2:
        raise ValueError(f"_svd: matrix has shape {tuple(matrix.shape)}. Give it at least two axes.")
    array, shapes = flattened(matrix)
    if values_only:
        return list(TORCH.factors("svd_values", array, shapes))
    return list(SVD.by_block(TORCH, (*TORCH.factors("svd", array, shapes), None), shapes)[0][:3])


define_in_python("_svd(Tensor matrix, bool values_only) -> Tensor[]", _svd)


class _Gradients:
    """The object whose methods ``grad`` and ``value_and_grad`` were. It held their backend."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.grad, self.value_and_grad = gradient_functions(state["_backend"])


class _Variant(NamedTuple):
    per_step: tuple[str, ...]
    per_path: tuple[str, ...]
    is_uneven: bool
    statistics: tuple[tuple[str, str, Any, Any], ...]  # Each one's name, class, subject and setting.
    extras: tuple[str, ...]
    sampler: str
    takes_noise: bool
    is_scored: bool


class _TracedFunction(NamedTuple):
    formula: Instructions  # Its leaves were the opcodes t and x, and the last instruction was its value.


class _Field(NamedTuple):
    name: str
    size: int
    parameters: tuple[str, ...]
    columns: int
    is_one: bool
    formula: Instructions | None


# The attributes of a process of the first release that its arguments replace.
_INTERNALS = [
    "_options",
    "_shapes",
    "_variant",
    "_is_plain",
    "_numeric",
    "_names",
    "_widths",
    "_checked_whole",
    "_short",
    "_reason",
    "_untraced",
    "_tenor",
    "_fields",
]


class _FirstProcess:
    """The attributes of a process as the first release stored them, read as the arguments of its model."""

    def __init__(self, model: Any, state: dict[str, Any]) -> None:
        self.model = model
        self.state = state
        self.options = state["_options"]
        self.attributes = state | state["_modules"] | state["_parameters"] | state["_buffers"]
        old = state["_variant"]
        statistics = tuple(_statistic_spec(*spec) for spec in old.statistics)
        self.variant = Variant(old.per_step, old.per_path, old.is_uneven, statistics, old.extras, old.sampler)

    def upgraded(self) -> dict[str, Any]:
        """The state in format version 2."""
        arguments = {name: self._argument(name) for name in self.model.__arguments__.by_name}
        arguments |= self._objects() | self._settings() | variant_arguments(self.variant, self._argument)
        module = {
            name: value
            for name, value in self.state.items()
            if name not in _INTERNALS and not isinstance(value, _TracedFunction)
        }
        numeric = self.state["_numeric"]
        return {
            "version": 2,
            "arguments": stored(arguments),
            "numeric": numeric,
            "parts": {},
            "worker": None,
            "module": module,
        }

    def _argument(self, name: str) -> Any:
        """A parameter, an option or a function that had this name; None if there was none."""
        value, shapes = self.attributes.get(name), self.state["_shapes"]
        if name in self.state["_names"]:
            value = value.detach().expand(shapes[name]) if name in shapes and not value.dim() else value
            return as_varying(name, value, self.variant)
        if isinstance(value, _TracedFunction):
            return _scalar_formula(name, value.formula)
        if name in self.options:
            return self.options[name]
        is_looked_up = callable(value) or isinstance(value, torch.distributions.Distribution)
        return value if is_looked_up or name == "max_events" else None

    def _composite(self, kind: str, prefix: str, names: Iterable[str], **settings: Any) -> Composite:
        return Composite(kind, {name.removeprefix(prefix): self._argument(name) for name in names}, settings)

    def _objects(self) -> dict[str, Any]:
        """The arguments that had been taken apart: laws, kernels, functions, tables and factors."""
        options, names, found = self.options, self.state["_names"], dict[str, Any]()
        arguments = self.model.__arguments__.by_name
        for kind, *parameters in filter(None, (options.get("waits"), options.get("sizes"))):
            for name in arguments:
                if kind != "torch" and parameters[0].startswith(f"{name}_"):
                    found[name] = self._composite(kind, f"{name}_", parameters)
        if "kernel" in arguments and "degree" in options:
            parameters = [condition.names[0] for condition in kernel_domain(options["kernel"])]
            found["kernel"] = self._composite(options["kernel"], "", parameters, degree=options["degree"])
        for name in ("drift", "diffusion", "sigma", "leverage"):
            if isinstance(options.get(name), str):
                found[name] = Formula(name, reason=self.state["_reason"])
            elif options.get(name):
                found[name] = _scalar_formula(name, options[name])
        for name, size, parameters, columns, is_one, instructions in options.get("fields", ()):
            found[name] = Formula(
                name, instructions, self.state["_reason"], size, parameters, columns, is_one
            )
        if "params" in arguments:
            others = (*arguments, *self.variant.extras, GRID)
            named = [name for name, _ in self.state["_widths"] if name not in others]
            found["params"] = self._composite(
                "params", "", options["fields"][0].parameters if "fields" in options else named
            )
        if options.get("spots"):
            table = [name for name in names if name.startswith("leverage_")]
            found["leverage"] = self._composite("table", "leverage_", table)
        for label in "xy" if "x_scheme" in options else "":
            own = [f"{label}_{name}" for name in ("theta", "mu", "sigma", "x0")]
            own.append("t" if label == "x" else "y_t")
            found[label] = self._composite(
                "Cir", f"{label}_", own, n=self.state["n"], scheme=options[f"{label}_scheme"]
            )
        return found

    def _settings(self) -> dict[str, Any]:
        """The arguments that had been stored under other names, or not at all."""
        options, arguments = self.options, self.model.__arguments__.by_name
        # A model that had no choice took Euler steps.
        scheme = options.get("scheme", "euler")
        found = {
            "n": None if options.get("mode") == "horizon" else self.state["n"],
            "scheme": "euler" if scheme == "reflected" else scheme,
            "use_sym": scheme == "reflected",
        }
        if self.state.get("_tenor"):
            found["tenor"], found["t"] = self.state["_tenor"]
        if "xn" in arguments:
            found["xn"] = self.state["_shapes"]["x0"][-1]
        if "waiting_law" in arguments:
            found |= {"waiting_law": options["waits"][0], "jump_law": options["sizes"][0]}
        return {name: value for name, value in found.items() if name in arguments}


def _scalar_formula(name: str, old: Instructions) -> Formula:
    leaves = {"t": ("argument", (), (0,)), "x": ("argument", (), (1,))}
    instructions = [leaves.get(instruction[0], instruction) for instruction in old]
    return Formula(name, (*instructions, ("entries", (len(old) - 1,), ())))


def _statistic_spec(name: str, kind: str, subject: Any, setting: Any) -> StatisticSpec:
    if kind == "Accumulator":
        return StatisticSpec(name, processes.Accumulator, update=subject, initial=setting)
    return StatisticSpec(name, getattr(processes, kind, processes.RunningSum), subject, direction=setting)


def _from(owner: ModuleType, names: str) -> dict[str, Any]:
    """What the public module ``owner`` has under these names, which are separated by spaces."""
    return {name: getattr(owner, name) for name in names.split()}


# Each old module, as a path inside the package, with the names that it held and what they are now.
_OLD_MODULES: dict[str, dict[str, Any]] = {
    "engine._expr": {"Expr": Expr},
    "engine._fields": {"Field": _Field},
    "processes._curve_reading": {"TracedFunction": _TracedFunction},
    "processes._distributions": _from(processes, "DoubleExponential Rademacher Stable TemperedStable"),
    "processes._kernels": _from(processes, "ExponentialKernel GammaKernel RlKernel SumOfExponentials"),
    "processes._program_cache": {"Variant": _Variant},
    "processes._result_class": {"_rebuilt_result": rebuilt_result},
    "processes._statistics": _from(
        processes, "Accumulator FirstPassage RunningMax RunningMean RunningMin RunningSum TimeIntegral"
    ),
    "processes._varying": _from(processes, "PerPath PerStep"),
    "stride._primitives": _from(stride, "accumulate copy dot dotc dotu reduce update update_"),
    "stride._view": _from(stride, "StridedView"),
    "tensor._algebra": _from(
        tensor,
        "allclose equal is_hermitian is_isometric is_positive_definite is_unitary left_solve right_solve",
    ),
    "tensor._block_map": {"BlockMap": tensor.TensorMap},  # Named by an unbound method, as TensorMap.norm.
    "tensor._caches": _from(tensor, "cache_info clear_caches"),
    "tensor._contractions": _from(tensor, "contract idx ncon tensor_product tensorcontract tensortrace"),
    "tensor._factorisations": _from(
        tensor,
        "cond eigh_full eigh_trunc eigh_vals left_orth lq_compact qr_compact rank right_orth svd_compact "
        "svd_full svd_trunc svd_vals",
    ),
    "tensor._functions": _from(
        tensor,
        "add adjoint braid complex diag exp flip imag inner insertleftunit insertrightunit inverse "
        "is_diagonal norm normalize permute pseudoinverse real removeunit repartition scalar scale sqrt "
        "to_dense tr transpose twist zero_like",
    ),
    "tensor._gradients": {"Gradients": _Gradients},
    "tensor._hom": _from(tensor, "hom"),
    "tensor._sectors": _from(tensor, "ZNIrrep"),
    "tensor._spaces": {"_Vect": type(tensor.Vect)}
    | _from(
        tensor,
        "ComplexSpace dim direct_sum fuse infimum is_epimorphic is_isomorphic is_monomorphic reduced_dim "
        "sector_spec space supremum unit_space zero_space",
    ),
    "tensor._structure": _from(tensor, "storage_dim"),
    "tensor._torch_backend": {"_Torch": type(TORCH)},
    "tensor._truncation": {"_Combined": Combined}
    | _from(tensor, "notrunc truncerror truncrank truncspace trunctol"),
}
# The old modules whose classes open under ``weights_only``. A user who allows such a class names it by its
# present path, which an old file does not use.
_SAFE_MODULES = ("processes._result_class", "stride._view", "tensor._truncation")

UPGRADES[1] = lambda model, state: _FirstProcess(model, state).upgraded()
for _path, _names in _OLD_MODULES.items():
    _module_name = f"torch_tensor0.{_path}"
    vars(sys.modules.setdefault(_module_name, ModuleType(_module_name))).update(_names)
    if _path in _SAFE_MODULES:
        torch.serialization.add_safe_globals(
            [(cls, f"{_module_name}.{name}") for name, cls in _names.items()]
        )
