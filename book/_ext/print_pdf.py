"""Print the built site as one PDF through Chromium, which needs no TeX."""

import argparse
import io
import shutil
import sys
from pathlib import Path

from playwright.sync_api import Page, sync_playwright
from pypdf import PdfReader

SCRIPT_PATH = Path(__file__).with_suffix(".js")
STYLE_PATH = Path(__file__).with_suffix(".css")
# The width of A4 between the margins in print_pdf.css, 174 mm. Tables and equations
# are fitted on screen, so the viewport must be as wide as the printed text.
VIEWPORT = {"width": 657, "height": 900}


def find_chromium() -> str:
    for name in ("chromium", "chromium-browser", "google-chrome"):
        if executable := shutil.which(name):
            return executable
    sys.exit("the PDF needs chromium or google-chrome on PATH")


def assemble_book(page: Page, site_directory: Path, page_names: list[str]) -> None:
    """Load the cover, the contents and the chapters into `page`, as one document."""
    page.emulate_media(media="print", color_scheme="light")
    page.goto((site_directory / "index.html").as_uri())
    page.add_style_tag(path=STYLE_PATH)
    page.add_script_tag(path=SCRIPT_PATH)
    chapters = page.evaluate("listChapters()")
    if unknown_names := set(page_names) - {chapter["name"] for chapter in chapters}:
        sys.exit(f"{site_directory} has no page {', '.join(sorted(unknown_names))}")
    if page_names:
        chapters = [
            chapter for chapter in chapters if chapter["name"] in page_names
        ]
    for chapter in chapters:
        path = site_directory / f"{chapter['name']}.html"
        chapter["html"] = path.read_text("utf-8")
    page.evaluate("chapters => assembleBook(chapters)", chapters)


def read_page_numbers(content: bytes) -> dict[str, int]:
    """Map each link target in the PDF `content` to its page number."""
    reader = PdfReader(io.BytesIO(content))
    return {
        name.removeprefix("/"): reader.get_destination_page_number(destination) + 1
        for name, destination in reader.named_destinations.items()
    }


def print_book(site_directory: Path, page_names: list[str]) -> bytes:
    """Return the PDF of the pages in `page_names`, or of all if it is empty."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium())
        page = browser.new_page(viewport=VIEWPORT, offline=True)
        assemble_book(page, site_directory, page_names)
        options = {"prefer_css_page_size": True, "print_background": True}
        # Chromium has no target-counter(), so a first pass finds the page numbers.
        page_numbers = read_page_numbers(page.pdf(**options))
        page.evaluate("numbers => setPageNumbers(numbers)", page_numbers)
        return page.pdf(**options, outline=True, tagged=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "site_directory", type=Path, help="such as book/_build/html"
    )
    parser.add_argument("output_path", type=Path, help="the PDF file to write")
    parser.add_argument("pages", nargs="*", help="such as smoothing/lemma_3 [all]")
    arguments = parser.parse_args()
    site_directory = arguments.site_directory.resolve()
    if not (site_directory / "index.html").is_file():
        parser.error(f"{site_directory} has no index.html: run `make book`")
    arguments.output_path.write_bytes(print_book(site_directory, arguments.pages))
    print(arguments.output_path)


if __name__ == "__main__":
    main()
