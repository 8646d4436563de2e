"""The exception that paperlib raises on bad input, and helpers that format its messages."""


class PaperlibError(ValueError):
    """Bad input. The message is one line that names the cause."""


def get_first_line(error: BaseException) -> str:
    """Return the first line of another library's error message, or the type name if the message is empty."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def sanitize_text(text: str) -> str:
    """Replace line breaks and other control characters, which a terminal or a parser would act on, with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)
