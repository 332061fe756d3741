"""What to say about a name that may be misspelt."""

import difflib
import re
from collections.abc import Collection


def closest(name: str, known: Collection[str]) -> str | None:
    """The known name that `name` most likely stands for, whatever its case."""
    by_folded = {each.casefold(): each for each in sorted(known)}
    folded = name.casefold()
    # People leave out a vendor or a namespace: "gpu" for "nvidia.com/gpu".
    part = re.compile(rf"(^|[-/._]){re.escape(folded)}($|[-/._])")
    if longer := [each for each in by_folded if part.search(each)]:
        return by_folded[min(longer, key=lambda each: (not each.endswith(folded), len(each)))]
    similar = difflib.get_close_matches(folded, by_folded, 1, 0.7)
    return by_folded[similar[0]] if similar else None


def unknown_name(kind: str, name: str, known: Collection[str]) -> str | None:
    """Such as `the tenant "acmee" is unknown; did you mean "acme"?`, or None if it is known.

    The message reveals a name from `known`, so pass only those that its reader may see.
    """
    if name in known:
        return None
    meant = closest(name, known)
    return f'the {kind} "{name}" is unknown' + (f'; did you mean "{meant}"?' if meant else "")
