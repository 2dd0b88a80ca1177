"""One configuration made concrete: the kernel to compile, its arguments, its launch and what it should give."""

import copy
import math
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from notebook_harness.core.function import signature_of
from notebook_harness.core.inputs import as_array, as_input
from notebook_harness.cuda import poison
from notebook_harness.cuda.kernel import Kernel
from notebook_harness.errors import UsageError, unknown
from notebook_harness.judging.messages import describe_exception
from notebook_harness.numerics.floats import PRECISIONS, as_type, dtype_of, is_float
from notebook_harness.tuning import rules, space
from notebook_harness.tuning.fingerprint import fingerprint
from notebook_harness.tuning.space import Configuration
from notebook_harness.tuning.spec import Tuning
from notebook_harness.tuning.tunables import C_TYPES, Tunable, TunablePrecision, names_a_precision, precision_named


@dataclass(frozen=True)
class Plan:
    tuning: Tuning
    configuration: Configuration
    kernel: Kernel
    #: The arguments that this configuration chooses, before any change of precision.
    given: dict[str, Any]
    #: The float type of each float array, and of each `TunablePrecision`.
    dtypes: dict[str, str]
    #: By output: an array, or a function of the arguments.
    sources: dict[str, Any]
    #: Float types named by parameters that convert no argument, such as an accumulator's.
    inner_dtypes: tuple[str, ...]
    #: What `precision=` declares for this configuration.
    precision: str | None
    #: What `__constant__` and `__device__` variables hold before each launch.
    variables: dict[str, np.ndarray]

    def arguments(self, changes: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Fresh copies for one launch. An array that was given twice is still one array."""
        owners = {name: id(value) if is_array(value) else name for name, value in self.given.items()}
        changed = {owners[name]: value for name, value in (changes or {}).items()}
        fresh = {
            (owners[name], dtype): _converted(changed.get(owners[name], value), value, dtype)
            for name, value in self.given.items()
            for dtype in [self.dtypes.get(name)]
        }
        return {name: fresh[owners[name], self.dtypes.get(name)] for name in self.given}

    def launch(self, changes: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Runs the kernel on fresh copies of the arguments, and gives those."""
        for name, array in self.variables.items():
            variable = self.kernel.variable(name, array.dtype)
            if array.size > variable.size:
                raise UsageError(f"variable {name} holds {variable.size} of {array.dtype}, but {array.size} were given")
            variable[: array.size] = array.ravel()
        arguments = self.arguments(changes)
        if not changes or any(arguments[name].size for name in self.sources):  # an empty batch has no grid
            self.kernel(*arguments.values(), **self.geometry(self.scope(changes)))
        return arguments

    def scope(self, changes: Mapping[str, Any] | None = None) -> rules.Scope:
        """The sizes that `shapes` names, the scalar arguments and the parameters."""
        values = {**self.given, **(changes or {})}
        sizes = {
            size: length
            for name, shape in self.tuning.shapes.items()
            for size, length in zip(as_input(shape).shape, np.shape(values.get(name, ())), strict=False)
            if isinstance(size, str)
        }
        return rules.Scope({**sizes, **scalars(values), **self.configuration})

    def geometry(self, scope: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords of the launch."""
        block = rules.whole_sizes(self.tuning.block, scope, "block")
        if self.tuning.size is None:
            grid = rules.whole_sizes(self.tuning.grid, scope, "grid")
        else:
            threads = rules.sizes(self.tuning.size, scope, "size")
            grid = tuple(math.ceil(n / max(each, 1)) for n, each in zip(threads, (*block, 1, 1), strict=False))
        return {"grid": grid, "block": block, "shared": rules.whole_sizes(self.tuning.shared, scope, "shared")[0]}

    def taken_by(self, output: str) -> list[str]:
        """The arguments and parameters that an output's function names."""
        if not callable(source := self.sources[output]):
            return []
        if (signature := signature_of(source)) is None or isinstance(source, np.ufunc):
            raise UsageError(f"expected[{output!r}] must name the arguments that it takes, as in lambda x: np.exp(x)")
        known, taken = [*self.given, *self.configuration], []
        for name, parameter in signature.parameters.items():
            if name in known:
                taken.append(name)
            elif parameter.default is parameter.empty:
                raise unknown(f"argument of expected[{output!r}]:", name, known)
        return taken

    def answer(self, output: str, changes: Mapping[str, Any] | None = None) -> np.ndarray:
        """What an output should hold. A function gets float64 copies."""
        if not callable(source := self.sources[output]):
            return as_array(source)
        values = {**self.configuration, **self.given, **(changes or {})}
        taken = {name: values[name] for name in self.taken_by(output)}
        try:
            return as_array(source(**{n: as_type(v, np.float64) if is_array(v) else v for n, v in taken.items()}))
        except Exception as error:
            raise UsageError(f"expected[{output!r}] failed: " + "\n  ".join(describe_exception(error))) from error


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray)


def scalars(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """As Python numbers, since a rule's product of two np.int32 could overflow."""
    found = {name: value for name, value in arguments.items() if isinstance(value, numbers.Real)}
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in found.items()}


def is_unwritten(array: np.ndarray) -> bool:
    return bool(array.size and poison.is_poison(array.flat[:1]).all() and poison.is_poison(array).all())


def _converted(value: Any, original: Any, dtype: str | None) -> Any:
    if not is_array(value):
        # A struct's fields may be arrays, which the kernel could write.
        return copy.deepcopy(value) if dtype is None else np.asarray(value).astype(dtype_of(dtype))[()]
    wanted, by_columns = dtype_of(dtype) if dtype else value.dtype, np.isfortran(original)
    if is_unwritten(value):
        return poison.empty(value.shape[::-1], wanted).T if by_columns else poison.empty(value.shape, wanted)
    with np.errstate(over="ignore"):
        return np.array(value, wanted, order="F" if by_columns else "C")


class Planner:
    """Holds what the plans of one search share, so that each array is chosen, hashed and answered once."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning
        self.texts, _ = tuning.kernel.source.read()
        code = "\n".join((*self.texts.values(), *tuning.kernel.source.options))
        # NVIDIA's headers use names such as T and x, so a parameter is a macro only where the source needs it.
        mentioned = set(tuning.parameters if "##" in code else re.findall(r"\w+", code))
        templated = set(re.findall(r"\w+", tuning.kernel.source.name.partition("<")[2]))
        self._macros = [n for n in tuning.parameters if n in mentioned - templated - set(tuning.named_arguments)]
        self._used = templated | set(self._macros)
        self._typed = {name for name, values in tuning.parameters.items() if all(map(names_a_precision, values))}
        self._variables = {name: as_array(value) for name, value in tuning.variables.items()}
        self._memo: dict[tuple[object, ...], Any] = {}

    def plans(self) -> list[Plan]:
        """Those that the search will try, in order. Any mistake in a rule or a Tunable shows here."""
        tuning, constants = self.tuning, scalars(self.tuning.named_arguments)

        def allows(configuration: Configuration) -> bool:
            scope = {**constants, **configuration}
            return all(rules.evaluate(rule, scope, "a restriction") for rule in tuning.restrictions)

        seed = int(tuning.seed) if tuning.sample or tuning.seconds else None
        sample = tuning.sample or (space.MOST_CONFIGURATIONS if tuning.seconds else None)
        plans = list(map(self.plan, space.configurations(dict(tuning.parameters), allows, sample, seed)))
        # A small sample may miss the only configurations that use a parameter.
        for name, values in tuning.parameters.items() if seed is None else ():
            if len(values) > 1 and name not in self._used:
                raise UsageError(
                    f"parameter {name} changes nothing: neither the kernel's source nor its template arguments "
                    "mention it, and no launch size or Tunable uses it. Check its spelling."
                )
        return plans

    def plan(self, configuration: Configuration) -> Plan:
        given, dtypes, converting = {}, {}, set()
        for name, argument in self.tuning.named_arguments.items():
            given[name], parameter = self._resolve(argument, configuration, name)
            if parameter:
                dtypes[name] = precision_named(configuration[parameter], parameter)
                converting.add(parameter)
            elif is_array(given[name]) and is_float(given[name].dtype):
                dtypes[name] = given[name].dtype.name
        sources = {n: self._resolve(e, configuration, "")[0] for n, e in self.tuning.named_expected.items()}
        for name in sources:
            if not is_array(given[name]):
                raise UsageError(f"expected names {name}, which is no array, so the kernel can't write it")
        typed = {name: precision_named(configuration[name], name) for name in self._typed | converting}
        inner = tuple(sorted(dtype for name, dtype in typed.items() if name not in converting))
        kernel, declared = self._kernel(configuration, typed), self._declared(configuration)
        plan = Plan(self.tuning, configuration, kernel, given, dtypes, sources, inner, declared, self._variables)
        plan.geometry(scope := plan.scope())
        self._used |= scope.read
        return plan

    def _resolve(self, argument: Any, configuration: Configuration, name: str) -> tuple[Any, str | None]:
        """The value, and the parameter that names its precision."""
        precision = None
        while isinstance(argument, Tunable | TunablePrecision):
            if argument.parameter not in configuration:
                raise unknown(f"parameter in {type(argument).__name__}:", argument.parameter, configuration)
            self._used.add(argument.parameter)
            if isinstance(argument, TunablePrecision):
                precision, argument = precision or argument.parameter, argument.value
            else:
                value = configuration[argument.parameter]
                argument = self._once(("choice", id(argument), value), argument.choose, value)
        if hasattr(argument, "detach"):
            _check_dense(name, argument.is_contiguous())
            argument = self._once(("tensor", id(argument)), as_array, argument)
        elif is_array(argument):
            _check_dense(name, argument.flags.forc)
        elif precision and not isinstance(argument, numbers.Real | np.generic):
            raise UsageError(f"TunablePrecision converts an array or a number; got {type(argument).__name__}")
        return argument, precision

    def _declared(self, configuration: Configuration) -> str | None:
        given = self.tuning.precision
        name = rules.evaluate(given, configuration, "precision") if callable(given) else given
        return name if name in (None, *PRECISIONS) else precision_named(name, "precision=")

    def _kernel(self, configuration: Configuration, typed: dict[str, str]) -> Kernel:
        spelt = {
            name: C_TYPES[typed[name]] if name in typed and isinstance(value, str) else _in_c(value)
            for name, value in configuration.items()
        }
        source = self.tuning.kernel.source
        function, bracket, rest = source.name.partition("<")
        rest = re.sub(r"\w+", lambda word: spelt.get(word[0], word[0]), rest)
        kept = [flag for flag in source.options if flag.removeprefix("-D").partition("=")[0] not in self._macros]
        # With an option of its own it shares no variables with the caller's kernel, which the key couldn't cover.
        options = (*kept, "-DNH_TUNING", *(f"-D{name}={spelt[name]}" for name in self._macros))
        kernel = copy.copy(self.tuning.kernel)
        kernel.source = replace(source, name=function + bracket + rest, options=options)
        return kernel

    def _once(self, key: tuple[object, ...], make: Callable[..., Any], *arguments: Any) -> Any:
        if key not in self._memo:
            self._memo[key] = make(*arguments), arguments  # kept alive, since keys hold their ids
        return self._memo[key][0]

    def _digest(self, value: Any) -> str:
        return self._once(("digest", id(value)), fingerprint, value) if is_array(value) else fingerprint(value)

    def expected(self, plan: Plan) -> dict[str, np.ndarray]:
        values, answers = {**plan.configuration, **plan.given}, {}
        for name, source in plan.sources.items():
            key = ("answer", name, id(source), *(self._digest(values[taken]) for taken in plan.taken_by(name)))
            answers[name] = self._once(key, plan.answer, name)
            if (shape := answers[name].shape) != (wanted := plan.given[name].shape):
                raise UsageError(f"expected[{name!r}] has shape {shape}, but the argument has shape {wanted}")
        return answers

    def key(self, plan: Plan, setting: object) -> str:
        """Changes with anything that could change the measurement. `setting` is the device, with the versions."""
        given = list(plan.given.values())
        aliases = [[other is value for other in given] for value in given if is_array(value)]
        arguments: list[object] = [self._digest(value) for value in (*given, *self.expected(plan).values())]
        arguments += [(name, self._digest(array)) for name, array in plan.variables.items()]
        code = (list(plan.kernel.source.read()[0].values()), plan.kernel.source.name, plan.kernel.source.options)
        judged = {name: callable(source) for name, source in plan.sources.items()}
        rounding = (plan.dtypes, plan.inner_dtypes, plan.precision, float(self.tuning.tolerance))
        return fingerprint((code, arguments, aliases, plan.geometry(plan.scope()), judged, rounding, setting))


def _check_dense(name: str, dense: bool) -> None:
    if name and not dense:
        raise UsageError(f"argument {name} is a strided view, which can't be copied as it lies. Pass the whole array.")


def _in_c(value: object) -> str:
    """1 and 0 serve `#if` as well as a template's bool."""
    return str(int(value) if isinstance(value, bool) else value)
