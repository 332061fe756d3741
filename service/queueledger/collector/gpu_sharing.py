"""The share of a GPU that a pod was granted, under each scheme that shares one.

A tenant can write any annotation of its pod, and leave out any request. So a share is worked out
from the requests, with the scheme's own defaults, and an annotation can only raise it. Only a
Node's own data can make a request for a whole card count as less.
"""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

import msgspec

from queueledger.domain.accounting.facts import Texts
from queueledger.domain.quantities import NANO, Resources, largest, total

GPU = "nvidia.com/gpu"
_ALL_CORES = 100 * NANO


class _Scheme(NamedTuple):
    """The names by which Volcano's vGPU and HAMi ask for memory and cores on each of some cards."""

    cards: str
    memory: str
    percentage: str
    cores: str
    annotations: tuple[str, ...]
    """Where the scheduler writes the grant, and where the device plugin reads it."""


_VGPU = _Scheme(
    "volcano.sh/vgpu-number",
    "volcano.sh/vgpu-memory",
    "volcano.sh/vgpu-memory-percentage",
    "volcano.sh/vgpu-cores",
    ("volcano.sh/vgpu-ids-new", "volcano.sh/devices-to-allocate"),
)
_HAMI = _Scheme(
    GPU,
    "nvidia.com/gpumem",
    "nvidia.com/gpumem-percentage",
    "nvidia.com/gpucores",
    ("hami.io/vgpu-devices-allocated", "hami.io/vgpu-devices-to-allocate"),
)
_VGPU_NAMES = frozenset(_VGPU[:4])
# Volcano reads only this percentage as "not given". It cuts others to 32 bits, so a huge one fits.
_NO_PERCENTAGE = 101 * NANO

# A card's UUID and type, then the memory and cores that were granted on it. Tenants can write
# this text, and without the lookbehind a long run with no comma takes quadratic time.
_GRANT = re.compile(r"(?<![^,:;])([^,:;]+),[^,:;]*,([0-9]{1,9}),([0-9]{1,9})")
_MAX_GRANT_CHARACTERS = 16 * 1024
# A card's UUID, how many may share it, and its memory.
_REGISTERED = re.compile(r"([^,:]+),[0-9]+,([0-9]{1,9}),([^:]*)")

# For schemes that ask for totals: the resource, the capacity that counts a Node's cards, and
# how much of that capacity is one card.
_POOLED = (
    ("aliyun.com/gpu-mem", "aliyun.com/gpu-count", 1),
    ("volcano.sh/gpu-memory", "volcano.sh/gpu-number", 1),
    ("volcano.sh/gpu-number", "volcano.sh/gpu-number", 1),
    ("koordinator.sh/gpu-core", "koordinator.sh/gpu-memory-ratio", 100),
    ("koordinator.sh/gpu-memory-ratio", "koordinator.sh/gpu-memory-ratio", 100),
    ("koordinator.sh/gpu-memory", "koordinator.sh/gpu-memory-ratio", 100),
    ("koordinator.sh/gpu", "koordinator.sh/gpu-memory-ratio", 100),
    ("koordinator.sh/gpu.shared", "koordinator.sh/gpu-memory-ratio", 100),
    ("tencent.com/vcuda-core", "tencent.com/vcuda-core", 100),
    ("tencent.com/vcuda-memory", "tencent.com/vcuda-core", 100),
    ("tke.cloud.tencent.com/qgpu-core", "tke.cloud.tencent.com/qgpu-core", 100),
    ("tke.cloud.tencent.com/qgpu-memory", "tke.cloud.tencent.com/qgpu-core", 100),
)
_KAI_SCHEDULERS = ("kai-scheduler", "runai-scheduler")


class Sharing(NamedTuple):
    """How one Node shares its cards."""

    vgpu_cards: Mapping[str, int] = {}
    """Each card's memory by its UUID, in the unit of the scheme's requests."""
    hami_cards: Mapping[str, int] = {}
    is_mig: bool = False
    """Whether Volcano cuts the cards into MIG instances."""
    per_card: Mapping[str, tuple[str, int]] = {}
    """For a resource that is a part of a card: the card's resource, and how much is one card."""
    memory_mib: int = 0
    """Of one card, by NVIDIA's label."""


class _HamiCard(msgspec.Struct):
    id: str
    devmem: int = 0


def sharing_of(labels: Texts, annotations: Texts, capacity: Resources) -> Sharing | None:
    """None for a Node with no information about its cards."""
    memory = _whole_number(labels.get(f"{GPU}.memory"))
    memory = memory // 2**20 if memory >= 2**20 else memory  # Some versions give bytes.
    vgpu = _REGISTERED.findall(annotations.get("volcano.sh/node-vgpu-register", ""))
    hami = _hami_cards(annotations.get("hami.io/node-nvidia-register", ""))
    sharing = Sharing(
        {uuid: int(size) * NANO for uuid, size, _ in vgpu if int(size)},
        # HAMi can offer more memory than a card has.
        {uuid: min(size, memory or size) * NANO for uuid, size in hami.items() if size > 0},
        any(rest.endswith(",mig") for *_, rest in vgpu),
        _pooled(labels, capacity) | ({} if hami else _time_sliced(labels, capacity)),
        memory,
    )
    return sharing if any(sharing) else None


def _hami_cards(register: str) -> dict[str, int]:
    """Each card's memory by its UUID. HAMi writes JSON from 2.8 on, and delimited text before."""
    try:
        cards = msgspec.json.decode(register, type=list[_HamiCard])
    except msgspec.DecodeError:
        return {uuid: int(size) for uuid, size, _ in _REGISTERED.findall(register)}
    return {card.id: card.devmem for card in cards}


def _pooled(labels: Texts, capacity: Resources) -> dict[str, tuple[str, int]]:
    if labels.get("node.koordinator.sh/gpu-vendor", "nvidia") != "nvidia":
        return {}
    per_card = {}
    for name, counter, each in _POOLED:
        if not (cards := capacity.get(counter, 0) // (each * NANO)):
            continue
        # A kubelet reports zero while the device plugin is down. A card's memory is then unknown.
        if size := capacity.get(name, 0) // cards:
            per_card[name] = GPU, size
        elif not name.endswith(("-mem", "-memory")):
            per_card[name] = GPU, each * NANO
    return per_card


def _time_sliced(labels: Texts, capacity: Resources) -> dict[str, tuple[str, int]]:
    """Replicas of a card or a MIG instance, by NVIDIA's device plugin or by GKE's."""
    counts = {
        key.removesuffix(".replicas"): value
        for key, value in labels.items()
        if key.startswith("nvidia.com/") and key.endswith(".replicas")
    }
    if "cloud.google.com/gke-gpu-sharing-strategy" in labels:
        counts[GPU] = labels.get("cloud.google.com/gke-max-shared-clients-per-gpu", "")
    return {
        # Once the replicas have a name of their own, the plain name is a whole card.
        f"{name}.shared" if capacity.get(f"{name}.shared") else name: (name, count * NANO)
        for name, value in counts.items()
        if (count := _whole_number(value)) > 1
    }


def _whole_number(text: str | None) -> int:
    return int(text) if text and re.fullmatch(r"\+?[0-9]{1,18}", text) else 0


def as_charged(sharing: Sharing | None, allocatable: Resources) -> tuple[Resources, list[str]]:
    """A Node's resources in the units of its pods' shares, and those that the shares can exceed.

    A share is the larger of two fractions of a card, so those on one card can add up to more.
    """
    if sharing is None:
        return allocatable, []
    parts = sharing.per_card.keys() & allocatable.keys()
    cards = largest(
        {sharing.per_card[name][0]: allocatable[name] * NANO // sharing.per_card[name][1]}
        for name in parts
    )
    whole = {name: amount for name, amount in allocatable.items() if name not in parts}
    if is_pooled := any(name in parts for name, *_ in _POOLED):
        resources = largest([whole, cards])  # NVIDIA's own plugin may offer the same cards.
    else:
        resources = total([whole, cards])
    shared = {GPU} if is_pooled else set()
    for scheme, sizes in ((_VGPU, sharing.vgpu_cards), (_HAMI, sharing.hami_cards)):
        if sizes and allocatable.get(scheme.cards):
            resources |= {scheme.memory: sum(sizes.values()), scheme.cores: len(sizes) * _ALL_CORES}
            resources.pop(scheme.percentage, None)
            shared |= {scheme.memory, scheme.cores}
            if scheme is _HAMI:
                resources[GPU] = len(sizes) * NANO
                shared.add(GPU)
    return resources, sorted(shared)


def on_every_vgpu(request: Resources) -> Resources:
    """Volcano's memory and cores are asked for each vGPU, and held on each."""
    count = request.get(_VGPU.cards, 0) // NANO
    if count <= 1:
        return request
    return request | {name: request[name] * count for name in _VGPU[1:4] if name in request}


class PodShares:
    """Turns one bound pod's requests into what it was granted."""

    def __init__(self, node: Sharing | None, annotations: Texts, scheduler: str) -> None:
        self._node = node or Sharing()
        self._annotations = annotations
        self._card_sizes: dict[str, int] = {}
        self._is_kai = scheduler in _KAI_SCHEDULERS or "received-resource-type" in annotations

    @staticmethod
    def may_differ(node: Sharing | None, annotations: Texts, requests: Resources) -> bool:
        """Whether the grant can differ from the requests. Nearly every pod skips the rest."""
        return (
            (node is not None and any(node[:4]))
            or "gpu-fraction" in annotations
            or "gpu-memory" in annotations
            or not _VGPU_NAMES.isdisjoint(requests)
        )

    def of_container(self, request: Resources) -> Resources:
        """The least that the scheme grants for this request."""
        node = self._node
        if request.get(_VGPU.cards) or request.get(_VGPU.memory):
            request = self._asked(_VGPU, node.vgpu_cards, request)
        if node.hami_cards and any(map(request.get, _HAMI[:4])):
            request = self._asked(_HAMI, node.hami_cards, request)
        if parts := node.per_card.keys() & request.keys():
            # Of memory and cores, the one that takes more of the card decides.
            shares = largest(
                {node.per_card[name][0]: request[name] * NANO // node.per_card[name][1]}
                for name in parts
            )
            request = total([{k: v for k, v in request.items() if k not in parts}, shares])
        return request

    def of_pod(self, least: Resources, init_containers: int, containers: int) -> Resources:
        """`least` raised to what the annotations say was granted."""
        grants = [least]
        for scheme, cards in ((_VGPU, self._node.vgpu_cards), (_HAMI, self._node.hami_cards)):
            if scheme.cards in least and (cards or scheme is _VGPU):
                for key in scheme.annotations:
                    entries = self._grant_text(key).removesuffix(";").split(";")
                    # HAMi 2.9 lists init containers too. They have ended when the others start.
                    if len(entries) == init_containers + containers:
                        del entries[:init_containers]
                    grants.append(self._granted(scheme, cards, ";".join(entries)))
        if self._is_kai:
            grants.append(self._kai_share())
        granted = largest(grants)
        if _VGPU.memory in granted:
            granted.pop(_VGPU.percentage, None)
        return granted

    def _asked(self, scheme: _Scheme, cards: Mapping[str, int], request: Resources) -> Resources:
        card = self._card(scheme, cards)
        memory, percentage = request.get(scheme.memory, 0), request.get(scheme.percentage)
        # Volcano lets a percentage win, and HAMi an amount. None, or zero, means no limit.
        if not memory or (scheme is _VGPU and percentage not in (None, _NO_PERCENTAGE)):
            percentage = min(percentage or _ALL_CORES, _ALL_CORES)
            memory = card * percentage // _ALL_CORES // NANO * NANO
        if self._node.is_mig and scheme is _VGPU:
            memory = max(memory, card // 8)  # The smallest instance of any card.
        each = _one_card(scheme, card, memory, request.get(scheme.cores, 0))
        if not memory:  # The card's size is unknown.
            each[scheme.percentage] = percentage or _ALL_CORES
        count = request.get(scheme.cards, 0) // NANO or 1
        others = {name: amount for name, amount in request.items() if name not in scheme[:4]}
        return others | {name: amount * count for name, amount in each.items()}

    def _card(self, scheme: _Scheme, cards: Mapping[str, int]) -> int:
        """The memory of the pod's first card, else of the Node's largest; 0 if that is unknown."""
        if scheme.cards not in self._card_sizes:
            grant = _GRANT.search(self._grant_text(scheme.annotations[0]))
            self._card_sizes[scheme.cards] = _size_of(grant[1] if grant else "", cards)
        return self._card_sizes[scheme.cards]

    def _grant_text(self, annotation: str) -> str:
        return self._annotations.get(annotation, "")[:_MAX_GRANT_CHARACTERS]

    def _granted(self, scheme: _Scheme, cards: Mapping[str, int], annotation: str) -> Resources:
        return total(
            _one_card(scheme, _size_of(uuid, cards), int(memory) * NANO, int(cores) * NANO)
            for uuid, memory, cores in _GRANT.findall(annotation)
        )

    def _kai_share(self) -> Resources:
        """KAI and Run:ai take requests as annotations. An invalid one counts as a whole card."""
        fraction, memory = map(self._annotations.get, ("gpu-fraction", "gpu-memory"))
        if fraction is None and memory is None:
            return {}
        share = NANO
        if fraction is not None:
            with suppress(ValueError, OverflowError):
                share = round(float(fraction) * NANO)
        elif card := self._node.memory_mib // 100 * 100:
            share = math.ceil(Fraction(100 * _whole_number(memory), card)) * NANO // 100
        cards = _whole_number(self._annotations.get("gpu-fraction-num-devices")) or 1
        return {GPU: cards * (share if 0 < share < NANO else NANO)}


def _size_of(uuid: str, cards: Mapping[str, int]) -> int:
    """A MIG instance is named by its card's UUID and a part in brackets."""
    return cards.get(uuid.partition("[")[0]) or max(cards.values(), default=0)


def _one_card(scheme: _Scheme, card: int, memory: int, cores: int) -> Resources:
    """A grant on one card. All of its memory or all of its cores counts as the whole card."""
    if cores >= _ALL_CORES or 0 < card <= memory:
        memory, cores = max(memory, card), _ALL_CORES
    share = NANO
    if scheme is _HAMI:
        share = min(max(memory * NANO // card, cores // 100), NANO)
    amounts = {scheme.cards: share, scheme.memory: memory, scheme.cores: cores}
    return {name: amount for name, amount in amounts.items() if amount}
