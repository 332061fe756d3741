"""The hosts of a PostgreSQL URL, which may list a primary and its standbys."""

from itertools import cycle
from urllib.parse import parse_qsl, quote, urlencode


def urls_by_host(url: str) -> dict[str, str]:
    """A URL for each host, whether they are listed after `@` or in the option `host`."""
    base, _, query = url.partition("?")
    scheme, _, rest = base.partition("://")
    authority, _, name = rest.partition("/")
    user, at, listed = authority.rpartition("@")
    options = dict(parse_qsl(query))
    hosts = (listed or options.pop("host", "")).split(",")
    if len(hosts) == 1:
        return {hosts[0]: url}
    urls = {}
    for host, port in zip(hosts, cycle(options.pop("port", "").split(","))):
        own = {"host": "" if listed else host, "port": port}
        given = urlencode(options | {k: v for k, v in own.items() if v}, quote_via=quote)
        title = f"{host}:{port}" if port and not listed else host
        urls[title] = f"{scheme}://{user}{at}{host if listed else ''}/{name}?{given}"
    return urls
