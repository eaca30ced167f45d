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
        amount = text.figure(money) if 0 < money < 0.1 else f"{money:,.2f}"
        return self.currency + amount


Prices = Mapping[str, Price]  # by hardware


def parse(options: Sequence[str], hardware: Collection[str]) -> Prices:
    """The longest name that matches gives a hardware's price. A bare figure is for the rest."""
    named = _by_name(options, hardware)
    currencies = {price.currency for price in named.values()} - {""}
    if len(currencies) > 1:
        raise InputError("--price has several currencies. Convert them to one.")
    currency = currencies.pop() if currencies else ""
    prices = {}
    for machine in hardware:
        names = [name for name in named if not name or _is_in(name, machine)]
        if names:
            prices[machine] = named[max(names, key=len)]._replace(currency=currency)
    return prices


def _by_name(options: Sequence[str], hardware: Collection[str]) -> dict[str, Price]:
    """By the name that the user typed, in lower case. A bare figure has an empty name."""
    named: dict[str, Price] = {}
    for item in (part.strip() for option in options for part in option.split(",")):
        match = _PRICE.fullmatch(item)
        if not match:
            raise InputError(f"{item!r} is not a price. Write --price 2.50, or a100=2.50,t4=0.35.")
        typed_name, currency_before, amount, currency_after = match.groups()
        name = (typed_name or "").casefold()
        follows_decimal_comma = any(re.search(rf"\d,{amount}", option) for option in options)
        if name in named or (not name and follows_decimal_comma):
            raise InputError(
                f"--price gives two prices for {name or 'one hardware'}. The comma separates "
                "prices: write a100=2.50,t4=0.35."
            )
        if name and not any(_is_in(name, machine) for machine in hardware):
            raise unknown("hardware", typed_name, hardware)
        named[name] = Price(float(amount), currency_before or currency_after)
    return named


def _is_in(name: str, hardware: str) -> bool:
    """As whole words, so that an A10's price is not an A100's."""
    return bool(re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", hardware.casefold()))
