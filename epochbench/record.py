"""The base of every value that crosses a process boundary or is stored."""

from pydantic import BaseModel, ConfigDict, ValidationError


class Record(BaseModel):
    # A diverged loss must arrive as NaN, and strict JSON has no such number.
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    field = ".".join(str(part) for part in problem["loc"] if isinstance(part, str))
    return f"{field} = {problem['input']!r}: {problem['msg']}" if field else problem["msg"]
