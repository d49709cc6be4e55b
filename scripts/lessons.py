"""Render the plots of docs/lessons.md, by running the code on that page.

python scripts/lessons.py [OUTPUT_DIRECTORY]
"""

import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

PAGE_PATH = Path(__file__).resolve().parent.parent / "docs/lessons.md"
# Captures a Python code block, and the path of the image that follows it, if there is one.
CODE_BLOCK_PATTERN = re.compile(r"^```python\n(.*?)^```\n(?:\n!\[.*?\]\((.*?)\))?", re.MULTILINE | re.DOTALL)
# Enough for a slide, and small in the repository.
DPI = 90
PALETTE_SIZE = 256


def run_lessons() -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each lesson's image path and the variables after its code has run. The variable `ax` holds the plot."""
    namespace: dict[str, Any] = {}
    for code, image_path in CODE_BLOCK_PATTERN.findall(PAGE_PATH.read_text(encoding="utf-8")):
        exec(code, namespace)
        if image_path:
            yield image_path, dict(namespace)


def save_figure(figure: Any, path: Path) -> None:
    """Save `figure` as a PNG image with a palette."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=DPI)
    path.parent.mkdir(parents=True, exist_ok=True)
    with Image.open(buffer) as image:
        image.convert("RGB").quantize(PALETTE_SIZE, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(path)


def main(output_directory: Path = PAGE_PATH.parent) -> None:
    """Write every plot under `output_directory`."""
    for image_path, namespace in run_lessons():
        save_figure(namespace["ax"].figure, output_directory / image_path)
        print(output_directory / image_path)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:2]))
