"""Errors for sizes that the ranks do not divide. Each message names sizes that would work."""

from shardlab.errors import InputError


def require_ranks_divide(count: int, things: str, ranks: int) -> None:
    if count % ranks:
        divisors = ", ".join(str(n) for n in range(1, count + 1) if count % n == 0)
        raise InputError(
            f"{ranks} ranks cannot share {count} {things}; use one of {divisors} ranks"
        )


def require_length_divides(length: int, parts: int, why: str) -> None:
    if length % parts:
        below = length - length % parts
        nearest = f"{below} or {below + parts}" if below else parts
        raise InputError(
            f"a sequence of {length} tokens does not split into {parts} equal parts ({why}); "
            f"use a multiple of {parts}, such as {nearest}"
        )
