"""PLUMED's COLVAR files, with their periods and biases."""

import ast
import math
import operator
import re
from typing import Any

from dmapdist.arrays import Array
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.formats.request import TEXT, Format, Request
from dmapdist.inputs.formats.text.lines import ENCODING, read_head
from dmapdist.inputs.formats.text.logs import Log
from dmapdist.inputs.matching import listed
from dmapdist.storage.locations import Location

BIAS = re.compile(r"(.*\.|[^.]*_)?r?bias")
_OF_OPES = r"zed|neff|nker|deltaf.*"
_OF_A_BIAS = re.compile(
    rf"(.*[._])?(r?bias|force2)|.*\.(rct|work|acc|maxbias|transbias|nlker|nlsteps|{_OF_OPES})", re.IGNORECASE
)
_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.Pow: math.pow, ast.UAdd: operator.pos, ast.USub: operator.neg,
}  # fmt: skip


class _Colvar(Log):
    HEADER = "#!"

    def __init__(self, location: Location, request: Request) -> None:
        super().__init__(location, request)
        self._declared: list[str] = []
        self._settings: dict[str, list[str]] = {}

    def read_header(self, line: str) -> None:
        words = line.split()
        if words[1:2] == ["FIELDS"]:
            self._declared = words[2:]
        elif words[1:2] == ["SET"] and len(words) > 3:
            self._settings.setdefault(words[2], []).append("".join(words[3:]))

    def name_fields(self, first_row: str) -> list[str]:
        if not self._declared:
            raise InputError(f"{self.request.name} has a row before its first line of FIELDS: {first_row[:80]!r}.")
        return self._declared

    def derived(self) -> list[str]:
        actions = [name.removesuffix(".rct") for name in self.fields if name.endswith(".rct")]
        return [
            f"{name}.rbias" for name in actions if f"{name}.bias" in self.fields and f"{name}.rbias" not in self.fields
        ]

    def column(self, table: Array, name: str) -> Array:
        if name not in self.fields and name in self.derived():
            return self.column(table, name.removesuffix("rbias") + "bias") - self.column(
                table, name.removesuffix("rbias") + "rct"
            )
        return super().column(table, name)

    def biases(self) -> list[str]:
        """One for each action. That of metadynamics grows, and is taken less c(t). OPES's c(t) must not be used."""
        found = []
        for name in filter(BIAS.fullmatch, self.fields):
            action = name.rpartition(".")[0]
            if f"{action}.rbias" in self.fields or (f"{action}.rbias" in self.derived() and not self._is_opes(action)):
                name = f"{action}.rbias"
            found.append(name)
        return list(dict.fromkeys(found))

    def coordinates(self, free: list[str]) -> list[str]:
        biasing = {name.partition(".")[0] + "." for name in self.fields if "." in name and _OF_A_BIAS.fullmatch(name)}
        columns = [name for name in free if not name.startswith(tuple(biasing)) and not _OF_A_BIAS.fullmatch(name)]
        angles = [name for name in columns if self.period(name)]
        if 0 < len(angles) < len(columns) and not self.request.like:
            others = listed(name for name in columns if name not in angles)
            raise InputError(
                f"{self.request.name} has periodic fields and others ({others}), "
                f"in unrelated units. Name the coordinates with columns=, for instance: --columns {' '.join(angles)}"
            )
        return columns

    def period(self, name: str) -> float | None:
        # The elements t.1 or t.1.2 of a vector or matrix have the limits of t.
        owners = (owner for owner in (name, re.sub(r"(\.\d+)+$", "", name)) if f"min_{owner}" in self._settings)
        owner = next(owners, name)
        limits = [sorted(set(self._settings.get(f"{end}_{owner}", []))) for end in ("min", "max")]
        if not any(limits):
            return None
        try:
            (low,), (high,) = ({_value(text) for text in texts} for texts in limits)
        except (ValueError, SyntaxError, KeyError, ArithmeticError) as error:
            raise InputError(f"The limits of {name!r} in {self.request.name} are {limits}, not two numbers.") from error
        return high - low or None

    def _is_opes(self, action: str) -> bool:
        parts = [name.removeprefix(f"{action}.") for name in self.fields if name.startswith(f"{action}.")]
        if "opes" in action.lower() or any(re.fullmatch(_OF_OPES, part.lower()) for part in parts):
            return True
        if (
            re.search("meta|mtd|ves", action.lower())
            or {"acc", "maxbias", "transbias"} & set(parts)
            or not self.request.biased
        ):
            return False
        raise SettingsError(
            f"{self.request.name} does not say what kind of bias {action!r} is. For metadynamics give "
            f"bias='{action}.rbias' (--bias), which is its bias less rct. For OPES give bias='{action}.bias'."
        )


def _value(text: str) -> float:
    """Of an expression such as -pi/2 or 2pi."""

    def evaluate(node: ast.expr) -> float:
        if isinstance(node, ast.BinOp):
            return _ARITHMETIC[type(node.op)](evaluate(node.left), evaluate(node.right))
        if isinstance(node, ast.UnaryOp):
            return _ARITHMETIC[type(node.op)](evaluate(node.operand))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "sqrt" and len(node.args) == 1:
            return math.sqrt(evaluate(node.args[0]))
        return math.pi if (word := ast.unparse(node)) == "pi" else float(word)

    return evaluate(ast.parse(re.sub(r"(?<=[\d.])pi", "*pi", text.lower()).replace("^", "**"), mode="eval").body)


def _is_colvar(source: Any, request: Request) -> bool:
    return request.is_file and any(line.split()[:2] == ["#!", "FIELDS"] for line in read_head(source, request))


COLVAR = Format("PLUMED", _is_colvar, lambda *given: _Colvar(*given).read(), (ENCODING,), TEXT)
