"""Checks on the arguments that users give."""


def refuse_text(**numbers: object) -> None:
    """Raise `TypeError`, naming the argument, if text stands where a number is meant, as after a forgotten `int()`."""
    for name, value in numbers.items():
        if isinstance(value, str | bytes):
            raise TypeError(f"{name} must be a number, not the text {value!r}")
