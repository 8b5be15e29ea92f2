"""Takes the README's picture from a page that `ampcheck report` wrote."""

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlencode

from playwright.sync_api import sync_playwright

from ampcheck.files import write_atomically

_BROWSERS = ("chromium", "chromium-browser", "google-chrome")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", nargs="?", type=Path, default=Path("amp-results/report.html"))
    parser.add_argument("picture", nargs="?", type=Path, default=Path("docs/dashboard.png"))
    parser.add_argument("--case", help="the case to open (default: the one that the page picks)")
    parser.add_argument("--height", type=int, default=1000, help="in pixels")
    arguments = parser.parse_args(argv)
    if not arguments.page.is_file():
        parser.error(f"there is no page at {arguments.page}. Run `ampcheck report` first.")
    executable = next(filter(None, map(shutil.which, _BROWSERS)), None)
    if not executable:
        parser.error("found no Chromium on PATH. Install one, as with `apt install chromium`.")
    address = arguments.page.resolve().as_uri()
    if arguments.case:
        address += f"#{urlencode({'case': arguments.case})}"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        page = browser.new_page(viewport={"width": 1500, "height": arguments.height})
        page.goto(address)
        if arguments.case and page.locator("#detail").is_hidden():
            parser.error(f"the page has no case named {arguments.case}.")
        write_atomically(arguments.picture, page.screenshot())
    print(f"wrote {arguments.picture}")


if __name__ == "__main__":
    main()
