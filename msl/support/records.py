"""A base for classes with named fields, for the modules that every command imports."""

from inspect import get_annotations
from typing import Any, ClassVar, Self, dataclass_transform


@dataclass_transform(eq_default=False)
class Record:
    """An object with a field for each annotation of its class, which it takes as a dataclass does.

    A dataclass compiles its methods when it is defined. For the compiler's classes, that took
    longer than a small compile.
    """

    fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        """`kw_only` tells type checkers that required fields may follow those with defaults."""
        cls.fields = (*cls.fields, *get_annotations(cls))

    def __init__(self, *values: Any, **named: Any) -> None:
        kind = type(self)
        for name, value in zip(kind.fields, values, strict=False):
            setattr(self, name, value)
        for name in kind.fields[len(values) :]:
            if name not in named and not hasattr(kind, name):
                raise TypeError(f"{kind.__name__} needs a value for {name}")
            setattr(self, name, named.pop(name) if name in named else getattr(kind, name))
        if named or len(values) > len(kind.fields):
            raise TypeError(f"{kind.__name__} takes one value each for {', '.join(kind.fields)}")

    def replace(self, **changes: Any) -> Self:
        """A copy with other values for some fields."""
        return type(self)(**({name: getattr(self, name) for name in self.fields} | changes))
