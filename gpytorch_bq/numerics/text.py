"""Numbers in summaries and messages."""

from torch import Tensor


def describe(values: Tensor, digits: int = 10) -> str:
    """One short line, which leaves out the middle of a long axis."""
    if not values.ndim:
        return f"{values.item():.{digits}g}"
    if len(values) <= (8 if values.ndim == 1 else 4):
        return f"[{', '.join(describe(entry, digits) for entry in values)}]"
    first, second, last = (describe(values[i], digits) for i in (0, 1, -1))
    return f"[{first}, {second}, …, {last}]"
