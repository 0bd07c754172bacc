"""Fails if a page of a built site has a link, an anchor or an image that leads nowhere. It fetches nothing."""

import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Page(HTMLParser):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.ids, self.links = {""}, set[str]()
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.ids |= {value for name, value in attrs if name == "id" and value}
        self.links |= {value for name, value in attrs if name in ("href", "src") and value}


def leads_somewhere(page: Path, link: str) -> bool:
    address = urlsplit(link)
    if address.scheme:
        return True
    target = (page.parent / unquote(address.path)).resolve() if address.path else page
    target = target / "index.html" if target.is_dir() else target
    if target in pages:
        return unquote(address.fragment) in pages[target].ids
    return target.exists() and target.suffix not in (".md", ".ipynb")  # those should have become pages


site = Path(sys.argv[1]).resolve()
pages = {path: Page(path) for path in site.rglob("*.html")}
links = [(path, link) for path, page in pages.items() for link in sorted(page.links)]
broken = [f"{path.relative_to(site)}: {link}" for path, link in links if not leads_somewhere(path, link)]
if broken or not links:
    sys.exit("\n".join(["These links lead nowhere:", *broken]) if links else f"{site} has no pages.")
print(f"{len(links):,} links on {len(pages)} pages lead somewhere. Open {sys.argv[1]}/index.html.")
