"""The results of the search box."""

from fastapi import APIRouter, Response

from queueledger.console.request_context import WithPageRequest

router = APIRouter()


@router.get("/search")
async def search(page: WithPageRequest) -> Response:
    page.template = "search.html"
    text = page["text"].strip()
    return await page.show(found=await page.get("search", text=text) if text else None)
