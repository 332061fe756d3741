import asyncio

GPU = "nvidia.com/gpu"


async def until(look, seconds=60):
    """The first true answer of the async function `look`."""
    async with asyncio.timeout(seconds):
        while not (answer := await look()):
            await asyncio.sleep(0.05)
    return answer


def pod(namespace, name, *, gpus=1, annotations=None, owners=(), **spec):
    container = {"name": "main", "image": "none", "resources": {"limits": {GPU: str(gpus)}}}
    metadata = {"name": name, "namespace": namespace, "annotations": annotations or {}}
    return {
        "metadata": {**metadata, "ownerReferences": [reference(owner) for owner in owners]},
        "spec": {"containers": [container], "restartPolicy": "Never", **spec},
    }


def reference(obj):
    identity = {key: obj["metadata"][key] for key in ("name", "uid")}
    return {"apiVersion": obj["apiVersion"], "kind": obj["kind"], **identity}


async def reaches(cluster, resource, name, namespace="", **status):
    """The object, once its status has these values."""

    async def look():
        obj = await cluster.get(resource, name, namespace)
        return obj if obj and status.items() <= obj.get("status", {}).items() else None

    return await until(look)


async def vanishes(cluster, resource, name, namespace=""):
    async def look():
        return await cluster.get(resource, name, namespace) is None

    return await until(look)
