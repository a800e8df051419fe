"""Draws users' names in a font that has their letters, and never as mathematics."""

import functools

import matplotlib
from matplotlib import font_manager
from matplotlib.text import Text

MAX_LABEL = 28


def shorten(name: str, limit: int = MAX_LABEL) -> str:
    """Cuts the middle out of a long name. More of the end is kept, since names differ there."""
    head = limit // 3
    return name if len(name) <= limit else f"{name[:head]}…{name[head + 1 - limit :]}"


def literal(artist: Text, content: str | None = None) -> Text:
    """Makes `artist` show its text, or `content`, letter for letter."""
    content, families = drawable(artist.get_text() if content is None else content)
    artist.set(text=content, parse_math=False, usetex=False)
    if families:
        artist.set_fontfamily([*matplotlib.rcParams["font.family"], *families])
    return artist


def drawable(content: str) -> tuple[str, list[str]]:
    """The text, with an escape for what no font can draw, and the extra fonts it needs."""
    usual = _letters(font_manager.findfont(font_manager.FontProperties()))
    pieces, families = [], []
    for letter in content:
        if letter.isprintable() and ord(letter) in usual:
            pieces.append(letter)
        elif letter.isprintable() and (family := _family_with(letter)):
            pieces.append(letter)
            families.append(family)
        else:
            pieces.append(ascii(letter)[1:-1])
    return "".join(pieces), list(dict.fromkeys(families))


@functools.cache
def _family_with(letter: str) -> str | None:
    """Finds an upright font with the letter. Fonts of placeholders or bitmaps do not count."""
    fonts = sorted(
        ("Sans" not in entry.name, entry.name, entry.fname)
        for entry in font_manager.fontManager.ttflist
        if (entry.style, entry.weight) == ("normal", 400)
        and not any(word in entry.name for word in ("Last Resort", "Emoji"))
    )
    return next((name for _, name, path in fonts if ord(letter) in _letters(path)), None)


@functools.lru_cache(maxsize=64)
def _letters(path: str) -> frozenset[int]:
    try:
        return frozenset(font_manager.get_font(path).get_charmap())
    except (OSError, RuntimeError):  # Matplotlib still lists fonts that were removed.
        return frozenset()
