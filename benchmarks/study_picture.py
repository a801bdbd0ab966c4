"""Remake docs/images/study.png, the top of the page of `loadgen study rtx4090-mtp --simulate`.

Usage: python benchmarks/study_picture.py [STUDY_FOLDER]
Needs Chromium on PATH, and looks best with the font Inter.
"""

import shutil
import sys
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image
from playwright.sync_api import sync_playwright

from loadgen.report.files import export
from loadgen.study.folder import read_study
from loadgen.study.study import run_study

PICTURE = Path(__file__).parents[1] / "docs/images/study.png"
WIDTH = 1120
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def screenshot(page_file: Path, chromium: str) -> bytes:
    """Down to the end of the first waterfall."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": WIDTH, "height": 800}, device_scale_factor=2)
        page.goto(page_file.as_uri())
        bottom = page.locator(".waterfall").first.evaluate("figure => figure.getBoundingClientRect().bottom")
        return page.screenshot(full_page=True, clip={"x": 0, "y": 0, "width": WIDTH, "height": bottom + 13})


def main() -> None:
    chromium = shutil.which("chromium") or shutil.which("google-chrome") or sys.exit("Chromium is not on PATH.")
    with TemporaryDirectory() as scratch:
        page = Path(scratch, "report.html")
        if sys.argv[1:]:
            study = read_study(sys.argv[1])
        else:
            study = run_study("rtx4090-mtp", simulate=True, out=Path(scratch, "study"))
        export(study, {"html": page})
        picture = Image.open(BytesIO(screenshot(page, chromium))).convert("RGB")
    picture.quantize(256, dither=Image.Dither.NONE).save(PICTURE, optimize=True)
    print(f"{PICTURE}: {PICTURE.stat().st_size // 1000} kB")


if __name__ == "__main__":
    main()
