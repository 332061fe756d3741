"""Install one conda-forge package: `python -m queueledger.embedded.conda SPEC DRAFT FINAL CACHE`.

It runs as a separate process, so that the service does not keep the solver's memory and threads.
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install(spec: str, draft: Path, final: Path, cache: Path) -> None:
    """Fill `draft` with an environment that works once it is renamed to `final`."""
    progress = sys.stderr.isatty()
    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=cache / "repodata", show_progress=progress),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    mebibytes = sum(record.size or 0 for record in records) / 2**20
    print(f"  {spec}: {len(records)} packages, {mebibytes:.0f} MiB", file=sys.stderr)
    await rattler.install(
        records,
        draft,
        cache_dir=cache / "packages",
        alternative_target_prefix=final,
        show_progress=progress,
    )


if __name__ == "__main__":
    status = 0
    try:
        asyncio.run(install(sys.argv[1], *map(Path, sys.argv[2:])))
    except Exception as error:  # rattler's errors have no common base class.
        print(f"  {sys.argv[1]}: {error}", file=sys.stderr)
        status = 1
    # Interpreter shutdown races with rattler's worker threads.
    os._exit(status)
