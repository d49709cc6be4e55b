"""Fallback fonts for the characters that Matplotlib's default font lacks, such as Chinese ones."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

from torch_gd.errors import warn

MAX_REPORTED_CHARACTERS = 8


def add_fallback_fonts(texts: Iterable[Text]) -> None:
    """Append installed fonts to each text's font families, and issue a `Notice` for characters that no font has."""
    unsupported_characters: set[str] = set()
    for text in texts:
        if text.get_text().isascii():
            continue
        font = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
        for character in sorted(set(text.get_text())):
            if character.isascii() or font.get_char_index(ord(character)):
                continue
            family = find_font_family(character)
            if family is None:
                unsupported_characters.add(character)
            elif family not in text.get_fontfamily():
                text.set_fontfamily([*text.get_fontfamily(), family])
    if unsupported_characters:
        characters = "".join(sorted(unsupported_characters)[:MAX_REPORTED_CHARACTERS])
        warn(
            f"No installed font has {characters}, so the plot shows placeholder boxes. "
            "Install a font that has these characters, such as Noto Sans CJK for Chinese."
        )


@cache
def find_font_family(character: str) -> str | None:
    """Return the family of an installed font that has `character`, and register it with Matplotlib; or None."""
    for path in list_system_fonts():
        try:
            font = FT2Font(path)
            is_placeholder_font = "lastresort" in font.family_name.lower().replace(" ", "")
            if font.get_char_index(ord(character)) and not is_placeholder_font:
                if all(entry.fname != path for entry in font_manager.fontManager.ttflist):
                    font_manager.fontManager.addfont(path)
                return font.family_name
        except (OSError, RuntimeError):  # a font format that Matplotlib does not support
            continue
    return None


@cache
def list_system_fonts() -> list[str]:
    """Return the paths of the installed fonts. Matplotlib's cached list omits those installed after its first use."""
    return sorted(font_manager.findSystemFonts())


@contextmanager
def suppress_glyph_warnings() -> Iterator[None]:
    """Suppress Matplotlib's warning for each missing glyph, which `add_fallback_fonts` has already reported."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        yield
