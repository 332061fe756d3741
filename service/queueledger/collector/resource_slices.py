"""Converts a ResourceSlice to its fact. Devices are named by driver, since classes can overlap."""

from queueledger.collector.metadata import Metadata, Wire, capped, clean, readable
from queueledger.domain.accounting.facts import ResourceSliceFact
from queueledger.domain.quantities import NANO, decimal_texts, total
from queueledger.domain.queues.references import DEVICE_CLASS_PREFIX


class DeviceCapacity(Wire):
    value: str = "0"


class DeviceTaint(Wire):
    effect: str = ""


class CounterSet(Wire):
    pass


class Device(Wire):
    """Before v1beta2, all of it is inside `basic`."""

    basic: Device | None = None
    allow_multiple_allocations: bool = False
    capacity: dict[str, DeviceCapacity | str] = {}
    consumes_counters: tuple[CounterSet, ...] = ()
    taints: tuple[DeviceTaint, ...] = ()


class Pool(Wire):
    name: str = ""
    generation: int = 0


class SliceSpec(Wire):
    driver: str
    pool: Pool
    node_name: str = ""
    devices: list[Device] | None = None
    shared_counters: tuple[CounterSet, ...] = ()


class Slice(Wire):
    metadata: Metadata
    spec: SliceSpec


def slice_fact(item: Slice, problems: list[str]) -> ResourceSliceFact:
    spec = item.spec
    name = DEVICE_CLASS_PREFIX + spec.driver
    # The partitions of one card overlap, so its set of counters stands for the card.
    parts = [{name: NANO} for _ in spec.shared_counters]
    for device in (each.basic or each for each in spec.devices or ()):
        is_tainted = any(each.effect in ("NoSchedule", "NoExecute") for each in device.taints)
        if is_tainted or device.consumes_counters:
            continue
        if device.allow_multiple_allocations:
            sizes = {
                f"{part}.{name}": size if isinstance(size, str) else size.value
                for part, size in device.capacity.items()
            }
            parts.append(readable(sizes, "spec.devices.capacity", problems))
        else:
            parts.append({name: NANO})
    return ResourceSliceFact(
        node=spec.node_name,
        pool=clean(f"{spec.driver}/{spec.pool.name}", 317),
        generation=spec.pool.generation,
        devices=decimal_texts(capped(total(parts), problems)),
        shared=[name] if spec.shared_counters else [],
    )
