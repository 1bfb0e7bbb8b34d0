"""What a traced value does when another library's function is called on it."""

from typing import Any, NoReturn

from nonlin.ir.value import Value, advice


def _torch_function(cls: type, function: Any, *args: Any, **kwargs: Any) -> NoReturn:
    name = function.__name__
    raise TypeError(f"torch's {name} cannot take a traced value; {advice(name)}")


Value.__torch_function__ = classmethod(_torch_function)  # type: ignore[attr-defined]
