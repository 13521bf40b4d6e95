"""Switches and step numbers that are coefficients, so that policies differing in them share one program."""

import typing
from typing import Annotated

from jaxtyping import Array, Bool, Int

from scst_jax.envs.config import Config, Range, fields, require

Switch = bool | Bool[Array, ""]
Step = int | Int[Array, ""]
NEVER = 2**31 - 1


class Settings(Config):
    def validate(self) -> None:
        hints = typing.get_type_hints(type(self))
        for name, value in fields(self).items():
            if hints[name] in (Switch, Step):
                require(name, value, bool if hints[name] == Switch else Annotated[int, Range(0, NEVER)])
