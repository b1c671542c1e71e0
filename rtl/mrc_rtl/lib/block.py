"""The base of our components, and structs kept as one signal per field."""

from collections.abc import Callable, Iterable, Mapping
from inspect import isfunction
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

from amaranth.hdl import Cat, Elaboratable, Module, ShapeLike, Signal, Value
from amaranth.lib import data, wiring

from mrc_driver.config import NicConfig

Struct: TypeAlias = Any
"""A `data.View`, or a port made of fields. Their names are known only at run time."""


class Block(wiring.Component):  # type: ignore[type-arg]
    """A component whose ports come from a signature built at run time."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def repeated(platform: Any, name: str, block: Elaboratable) -> Any:
    """Let a platform that can do so elaborate only one of the equal blocks of this name."""
    if hasattr(platform, "get_repeated"):
        return platform.get_repeated(name, block)
    return block


def view(layout: data.Layout, name: str) -> Any:
    """A struct signal with no reset: it is always written before it is read."""
    return Signal(layout, name=name, reset_less=True)


def held(m: Module, port: Any, name: str) -> Any:
    """A `view` that drives a struct port, to be assigned in its place."""
    value = view(port.shape(), name)
    m.d.comb += port.eq(value)
    return value


def assign(target: Any, /, **values: Any) -> list[Any]:
    """Statements that set the named fields."""
    return [Value.cast(getattr(target, name)).eq(value) for name, value in values.items()]


def copy(target: Any, source: Any, names: Iterable[str]) -> list[Any]:
    return assign(target, **{name: getattr(source, name) for name in names})


class Group:
    """Registers named `<prefix>_<field>`, so that waveforms and timing reports read well."""

    def __init__(self, prefix: str, shapes: Mapping[str, Any], *, reset_less: bool = True) -> None:
        self.signals = {
            name: Signal(shape, name=f"{prefix}_{name}", reset_less=reset_less)
            for name, shape in shapes.items()
        }
        vars(self).update(self.signals)

    @property
    def flat(self) -> Value:
        return Cat(*self.signals.values())

    def clear(self, m: Module, keep: Iterable[str] = ()) -> None:
        m.d.sync += [Value.cast(s).eq(0) for name, s in self.signals.items() if name not in keep]


class Fields(Group):
    """A group whose fields are known only at run time."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class _Field(NamedTuple):
    shape: Any


def field(shape: ShapeLike | Callable[[NicConfig], ShapeLike] = 1) -> Signal:
    """Declares a register of a `Declared` group. Its shape may depend on the build."""
    return cast(Signal, _Field(shape))


class Declared(Group):
    """A group whose subclass declares each register with `field`, and says what it is for."""

    def __init__(self, prefix: str, config: NicConfig, *, reset_less: bool = True) -> None:
        shapes = {
            name: x.shape(config) if isfunction(x.shape) else x.shape
            for name, x in vars(type(self)).items()
            if isinstance(x, _Field)
        }
        super().__init__(prefix, shapes, reset_less=reset_less)
