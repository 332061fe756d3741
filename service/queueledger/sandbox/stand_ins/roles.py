"""A stand-in for kube-controller-manager's ClusterRole aggregation."""

from queueledger.kube.client import Cluster, Object
from queueledger.kube.informer import Informer
from queueledger.kube.resources import CLUSTER_ROLES
from queueledger.sandbox.stand_ins.base import StandIn


class StandInRoleAggregator(StandIn):
    """Fills in the rules of `admin`, `edit`, `view` and other roles that use `matchLabels`."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._roles = self._watch(
            Informer(cluster, CLUSTER_ROLES), lambda _: self._soon(self._aggregate)
        )

    def is_settled(self) -> bool:
        return not self._outdated()

    async def _aggregate(self) -> None:
        for role in self._outdated():
            self._roles.remember(await self._cluster.replace(CLUSTER_ROLES, role))

    def _outdated(self) -> list[Object]:
        """The roles whose rules must change, each with its new rules."""
        roles = [role for _, role in sorted(self._roles.objects.items())]
        outdated = []
        for role in roles:
            selectors = role.get("aggregationRule", {}).get("clusterRoleSelectors") or []
            wanted = [each["matchLabels"].items() for each in selectors if "matchLabels" in each]
            rules: list[Object] = []
            for other in roles if wanted else ():
                labels = other["metadata"].get("labels", {}).items()
                if other is not role and any(each <= labels for each in wanted):
                    rules += [rule for rule in other.get("rules") or () if rule not in rules]
            if wanted and rules != (role.get("rules") or []):
                outdated.append({**role, "rules": rules})
        return outdated
