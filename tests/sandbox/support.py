import asyncio


async def until(look, seconds=60):
    """The first true answer of the async function `look`."""
    async with asyncio.timeout(seconds):
        while not (answer := await look()):
            await asyncio.sleep(0.05)
    return answer
