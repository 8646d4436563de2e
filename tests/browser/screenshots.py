"""Write contact sheets of the built site: each page wide and narrow, light and dark."""

import argparse
import io
from pathlib import Path

from PIL import Image
from site_client import NARROW, SITE, WIDE, SiteClient, launch_chromium, list_page_names, serve_directory

GAP_PIXELS = 24
# A full-page screenshot resizes the window, which would start the sidebar's transition.
DISABLE_TRANSITIONS = "* { transition: none !important; }"


def create_contact_sheet(screenshots):
    """Paste the screenshots side by side."""
    width = sum(screenshot.width + GAP_PIXELS for screenshot in screenshots)
    height = max(screenshot.height for screenshot in screenshots)
    sheet = Image.new("RGB", (width, height), "gray")
    left = GAP_PIXELS // 2
    for screenshot in screenshots:
        sheet.paste(screenshot, (left, 0))
        left += screenshot.width + GAP_PIXELS
    return sheet


def take_screenshot(client, page_name):
    content = client.open_page(f"{page_name}.html").screenshot(full_page=True, style=DISABLE_TRANSITIONS)
    return Image.open(io.BytesIO(content))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, help="receives one PNG file for each page")
    parser.add_argument("pages", nargs="*", help="such as smoothing/gallery; by default, all")
    arguments = parser.parse_args()
    page_names = list_page_names()
    if unknown_names := sorted(set(arguments.pages) - set(page_names)):
        parser.error(f"{SITE} has no page {', '.join(unknown_names)}")
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    with serve_directory(SITE) as base_url, launch_chromium() as browser:
        clients = [
            SiteClient(browser, base_url, viewport, color_scheme)
            for viewport in (WIDE, NARROW)
            for color_scheme in ("light", "dark")
        ]
        for name in arguments.pages or page_names:
            sheet = create_contact_sheet([take_screenshot(client, name) for client in clients])
            path = arguments.output_directory / f"{name.replace('/', '-')}.png"
            sheet.save(path, compress_level=1)
            print(path)


if __name__ == "__main__":
    main()
