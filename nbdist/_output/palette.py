"""A rank has one colour everywhere. All are legible on white and on near black."""

import colorsys

_FIRST = ("#3b82f6", "#e8833a", "#16a37f", "#c05fd0", "#d9a400", "#e0567a", "#22a7c4", "#8b7cf0")
SHARED = "#8a8f98"


def colour(rank: int) -> str:
    if rank < len(_FIRST):
        return _FIRST[rank]
    red, green, blue = (round(255 * channel) for channel in colorsys.hls_to_rgb(rank * 0.382 % 1, 0.55, 0.55))
    return f"#{red:02x}{green:02x}{blue:02x}"
