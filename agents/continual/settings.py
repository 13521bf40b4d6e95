"""Switches and step numbers that are coefficients, so that policies differing in them share one program."""

import typing
from typing import Annotated

import jax
from jaxtyping import Array, Bool, Int

from scst_jax.envs.config import Config, Range, fields, require

Switch = bool | Bool[Array, ""]
Step = int | Int[Array, ""]
NEVER = 2**31 - 1
_ALLOWED = {Switch: bool, Step: Annotated[int, Range(0, NEVER)]}


class Settings(Config):
    """Checks its `Switch` and `Step` fields, whose annotations would let any array through."""

    def validate(self) -> None:
        hints = typing.get_type_hints(type(self))
        for name, value in fields(self).items():
            if hints[name] in _ALLOWED and not isinstance(value, jax.core.Tracer):
                plain = value.item() if getattr(value, "shape", None) == () else value
                require(name, plain, _ALLOWED[hints[name]])
