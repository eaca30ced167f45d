"""`--price`: what an hour of one device costs, on each kind of hardware."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from epochbench import text
from epochbench.errors import InputError, unknown

_PRICE = re.compile(r"(?:(.*\S)\s*=)?\s*([$€£¥]?)\s*(\d{1,9}\.?\d*|\.\d+)\s*([$€£¥]?)")


class Price(NamedTuple):
    per_device_hour: float
    currency: str

    def show(self, device_hours: float) -> str:
        money = device_hours * self.per_device_hour
        return self.currency + (
            f"{money:,.2f}" if money >= 0.1 or not money else text.figure(money)
        )


Prices = Mapping[str, Price]  # by hardware


def parse(typed: Sequence[str], hardware: Collection[str]) -> Prices:
    """The longest name that matches gives a hardware's price. A bare figure is for the rest."""
    named: dict[str, Price] = {}
    for item in (part.strip() for one in typed for part in one.split(",")):
        if not (match := _PRICE.fullmatch(item)):
            raise InputError(f"{item!r} is not a price. Write --price 2.50, or a100=2.50,t4=0.35.")
        name = (match[1] or "").casefold()
        if name in named or (not name and any(re.search(rf"\d,{match[3]}", t) for t in typed)):
            raise InputError(
                f"--price gives two prices for {name or 'one hardware'}. The comma separates "
                "prices: write a100=2.50,t4=0.35."
            )
        if name and not any(_is_in(name, each) for each in hardware):
            raise unknown("hardware", match[1], hardware)
        named[name] = Price(float(match[3]), match[2] or match[4])
    if len(currencies := {price.currency for price in named.values()} - {""}) > 1:
        raise InputError("--price has several currencies. Convert them to one.")
    currency, found = "".join(currencies), {}
    for each in hardware:
        if names := [name for name in named if not name or _is_in(name, each)]:
            found[each] = named[max(names, key=len)]._replace(currency=currency)
    return found


def _is_in(name: str, hardware: str) -> bool:
    """As whole words, so that an A10's price is not an A100's."""
    return bool(re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", hardware.casefold()))
