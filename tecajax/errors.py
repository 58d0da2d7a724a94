"""The exception for invalid input, and functions that build its messages."""

import difflib
from collections.abc import Collection

_MAX_SUMMARY_LENGTH = 300  # In characters. Some libraries include whole arrays in a message.


class InputError(ValueError):
    """Raised for invalid input. The message is one line that names the cause and the remedy."""


def check_choice(kind: str, name: str, choices: Collection[str]) -> None:
    """Raises `InputError`, with the closest match, if the `kind` `name` is not in `choices`."""
    if name in choices:
        return
    nearest = difflib.get_close_matches(name.lower(), list(choices), n=1)
    suggestion = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise InputError(f"Unknown {kind} {name!r}.{suggestion} Choose from: {', '.join(choices)}.")


def summarize_error(error: BaseException) -> str:
    """Returns the first line of another library's message, truncated for use in an `InputError`.

    Example:
      >>> len(summarize_error(ValueError("0, " * 1000)))
      301
    """
    line = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    return line if len(line) <= _MAX_SUMMARY_LENGTH else f"{line[:_MAX_SUMMARY_LENGTH]}…"
