"""Sizes, and how quantities are printed."""

KIB, MIB, GIB = 2**10, 2**20, 2**30


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def format_bytes(size_bytes: float) -> str:
    for unit, name, digits in ((GIB, "GiB", 2), (MIB, "MiB", 1), (KIB, "KiB", 1)):
        if abs(size_bytes) >= unit:
            return f"{size_bytes / unit:.{digits}f} {name}"
    return f"{size_bytes:.0f} B"


def format_latency(latency_us: float) -> str:
    return f"{latency_us / 1000:.2f} ms" if latency_us >= 1000 else f"{latency_us:.1f} us"


def format_duration(duration_s: float) -> str:
    minutes, seconds = divmod(round(duration_s), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def counted(number: int, noun: str) -> str:
    """As in "1 round" and "1,024 rounds"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def format_tokens(tokens: int) -> str:
    return counted(tokens, "token")
