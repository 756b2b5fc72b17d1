"""Decoding a user's file into text. All input files go through `decode`."""

import json
from collections.abc import Callable
from typing import NamedTuple

from shardlab.errors import InputError

Notify = Callable[[str], object]  # shows the user a notice; `print` by default
HELP = "such as cp1250; by default Unicode, or else cp1252 with a notice"


class Decoded(NamedTuple):
    text: str  # without a byte-order mark
    encoding: str  # a name that `open` accepts


def decode(
    raw: bytes, name: object, encoding: str | None = None, notify: Notify = print
) -> Decoded:
    """Decode the contents of the file called `name`, or raise `InputError`.

    Without an `encoding`, it tries Unicode and then cp1252. If it takes cp1252, it calls `notify`.
    """
    if encoding or not raw:
        encoding = encoding or "utf-8"
        try:
            return Decoded(raw.decode(encoding).removeprefix("\ufeff"), encoding)
        except LookupError:
            raise InputError(f"there is no encoding {encoding!r}: write it as cp1250") from None
        except UnicodeError as error:
            raise InputError(f"{name} is not {encoding} ({error}): name another") from None
    from bs4 import UnicodeDammit  # the command-line tools can run without it

    # UnicodeDammit alone would read UTF-16 that has no byte-order mark as UTF-8 or cp1252.
    unicode = json.detect_encoding(raw).removesuffix("-sig")
    found = UnicodeDammit(raw, user_encodings=[unicode, "cp1252"])
    text, used = found.unicode_markup or "", found.original_encoding or ""
    if used == "cp1252":
        example = next((word for word in text.split() if not word.isascii()), "")[:40]
        notify(
            f"{name} is not Unicode, so it was read as cp1252, as in {example!r}. If that is "
            "wrong, save it as UTF-8, or give --encoding."
        )
        return Decoded(text, used)
    if not used.startswith(unicode) or found.contains_replacement_characters:
        raise InputError(
            f"{name} is neither Unicode nor cp1252: save it as UTF-8, or give --encoding"
        )
    return Decoded(text, unicode)
