"""Text formatting of labels and numbers, for plots and for the tables of a report."""

_MAX_LABEL_LENGTH = 32
_MIN_THREE_DIGIT_VALUE = 99.95  # rounds to 100 at three significant digits


def format_group_label(group: object) -> str:
    """Return a group's label as text. The label of a matrix element is a tuple."""
    return ", ".join(map(str, group)) if isinstance(group, tuple) else str(group)


def format_number(value: float) -> str:
    """Format ``value`` with three significant digits, or as an integer from 100 upward."""
    if abs(value) >= _MIN_THREE_DIGIT_VALUE:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if value else "0"


def truncate_label(text: str) -> str:
    """Return one line of bounded length, eliding the middle because suffixes often differ."""
    text = "".join(character if character.isprintable() else " " for character in text)
    if len(text) <= _MAX_LABEL_LENGTH:
        return text
    half_length = _MAX_LABEL_LENGTH // 2
    return f"{text[: half_length - 1]}…{text[-half_length:]}"
