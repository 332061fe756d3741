"""Following the console's links, whatever pages it has."""

from collections import Counter, deque
from html.parser import HTMLParser
from urllib.parse import parse_qsl, urlsplit

_OF_EACH_SHAPE = 2
_STARTS = "/console/", "/console/search?text=e"


class _Links(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.found = []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        if tag == "a" and (url := dict(attrs)["href"].partition("#")[0]):
            self.found.append(url)


def route_of(url):
    """Without the names in its path."""
    first, *rest = urlsplit(url).path.removeprefix("/console/").split("/")
    return first + "/*" * len(rest)


def _shape(source, url):
    """Where a link is, where it leads, and which parameters it sets."""
    before, after = (set(parse_qsl(urlsplit(each).query)) for each in (source, url))
    if not after:
        return route_of(url), "/" in route_of(url) and route_of(source)
    return route_of(url), route_of(source), frozenset(name for name, _ in after - before)


async def crawl(page, *, every_link):
    """The text at each URL. It asserts that none is an error.

    Links lead on without end, such as to the hour before. So it reads on from a few pages of each
    shape only. With `every_link` it still opens all the other links that those have.
    """
    waiting, shapes, texts = deque(("", url, True) for url in _STARTS), Counter(), {}
    seen = set(_STARTS)
    while waiting:
        source, url, reads_on = waiting.popleft()
        answer = await page.request.get(url)
        texts[url] = text = await answer.text()
        assert answer.ok and 'id="problem"' not in text, (source, url, text[-1000:])
        if not (reads_on and "html" in answer.headers["content-type"]):
            continue
        for link in _Links(text).found:
            assert link.startswith("/console/"), (url, link)
            if link not in seen:
                shapes[shape := _shape(url, link)] += 1
                if (is_early := shapes[shape] <= _OF_EACH_SHAPE) or every_link:
                    seen.add(link)
                    waiting.append((url, link, is_early))
    return texts
