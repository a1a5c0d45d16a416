from typing import Annotated, Literal

import pytest
from msgspec import Meta, Struct

from backends.errors import InputError
from backends.language.parameters import checked_parameters


class Circle(Struct, tag="circle", forbid_unknown_fields=True):
    radius: Annotated[float, Meta(gt=0)]


class Square(Struct, tag="square"):
    side: int = 1

    def __post_init__(self):
        if self.side == 13:
            raise ValueError("no side may be 13")


class Parameters(Struct):
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    truncate: bool = False
    stop: str | Annotated[list[str], Meta(max_length=2)] = []
    bias: dict[str, Annotated[float, Meta(ge=-1, le=1)]] = {}
    units: tuple[Literal["segment", "word"], ...] = ()
    shapes: list[Circle | Square] = []


@pytest.mark.parametrize(
    ("name", "value", "fault"),
    [
        ("temperature", 200, "it is 200, but must be a number from 0 to 100"),
        ("temperature", "x" * 99, f'it is "{"x" * 40}...", but must be a number from 0 to 100'),
        ("top_p", 0, "it is 0, but must be a number that is above 0 and at most 1"),
        ("max_tokens", 1.5, "it is 1.5, but must be a whole number that is at least 1"),
        ("truncate", "yes", 'it is "yes", but must be true or false'),
        ("stop", [*"abc"], "it is a list of 3 values, but must be text, or a list of at most 2 values"),
        ("stop", ["a", None], "stop[1] is null, but must be text"),
        ("bias", {"7": 2}, 'bias["7"] is 2, but must be a number from -1 to 1'),
        ("units", ["line"], 'units[0] is "line", but must be one of "segment", "word"'),
        ("shapes", [3], "shapes[0] is 3, but must be an object"),
        ("shapes", [{}], 'shapes[0] needs the key "type", which must be one of "circle", "square"'),
        ("shapes", [{"type": "x"}], 'shapes[0].type is "x", but must be one of "circle", "square"'),
        ("shapes", [{"type": "circle"}], 'shapes[0] needs the key "radius"'),
        ("shapes", [{"type": "circle", "r": 1}], 'shapes[0] has the unknown key "r"; leave it out'),
        ("shapes", [{"type": "square", "side": True}], "shapes[0].side is true, but must be a whole number"),
        ("shapes", [{"type": "square", "side": 13}], "no side may be 13 (in shapes[0])"),
    ],
)
def test_a_refusal_gives_the_parameter_the_fault_and_the_allowed_values(name, value, fault):
    with pytest.raises(InputError) as refusal:
        checked_parameters({"temperature": None, name: value}, Parameters)
    assert (str(refusal.value), refusal.value.param) == (f'"{name}" is not valid: {fault}', name)
