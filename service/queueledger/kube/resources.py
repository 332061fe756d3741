"""The kinds we read and write, and where the API server keeps them."""

from dataclasses import dataclass
from functools import lru_cache, partial
from urllib.parse import quote

_quoted = lru_cache(4096)(partial(quote, safe=""))


@dataclass(frozen=True, slots=True)
class Resource:
    api_version: str
    kind: str
    plural: str

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @property
    def crd_name(self) -> str:
        return f"{self.plural}.{self.group}"

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> str:
        root = "apis" if "/" in self.api_version else "api"
        scope = ["namespaces", namespace] if namespace else []
        parts = map(_quoted, filter(None, [*scope, self.plural, name, subresource]))
        return f"/{root}/{self.api_version}/{'/'.join(parts)}"


PODS = Resource("v1", "Pod", "pods")
NODES = Resource("v1", "Node", "nodes")
NAMESPACES = Resource("v1", "Namespace", "namespaces")
CONFIG_MAPS = Resource("v1", "ConfigMap", "configmaps")
SERVICES = Resource("v1", "Service", "services")
ENDPOINTS = Resource("v1", "Endpoints", "endpoints")
EVENTS = Resource("v1", "Event", "events")
PRIORITY_CLASSES = Resource("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses")
LEASES = Resource("coordination.k8s.io/v1", "Lease", "leases")
CRDS = Resource("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions")
BATCH_JOBS = Resource("batch/v1", "Job", "jobs")
RESOURCE_CLAIMS = Resource("resource.k8s.io/v1", "ResourceClaim", "resourceclaims")
RESOURCE_SLICES = Resource("resource.k8s.io/v1", "ResourceSlice", "resourceslices")
TOKEN_REVIEWS = Resource("authentication.k8s.io/v1", "TokenReview", "tokenreviews")
SELF_REVIEWS = Resource("authentication.k8s.io/v1", "SelfSubjectReview", "selfsubjectreviews")
ACCESS_REVIEWS = Resource("authorization.k8s.io/v1", "SubjectAccessReview", "subjectaccessreviews")

QUEUES = Resource("scheduling.volcano.sh/v1beta1", "Queue", "queues")
POD_GROUPS = Resource("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups")
NAMESPACE_QUEUES = Resource("scheduling.volcano.sh/v1beta1", "NamespaceQueue", "namespacequeues")
JOBS = Resource("batch.volcano.sh/v1alpha1", "Job", "jobs")
CRON_JOBS = Resource("batch.volcano.sh/v1alpha1", "CronJob", "cronjobs")
JOB_TEMPLATES = Resource("flow.volcano.sh/v1alpha1", "JobTemplate", "jobtemplates")
JOB_FLOWS = Resource("flow.volcano.sh/v1alpha1", "JobFlow", "jobflows")
COMMANDS = Resource("bus.volcano.sh/v1alpha1", "Command", "commands")

NAMESPACE_USAGES = Resource("queueledger.io/v1alpha1", "NamespaceUsage", "namespaceusages")
RATE_CARDS = Resource("queueledger.io/v1alpha1", "RateCard", "ratecards")
BUDGETS = Resource("queueledger.io/v1alpha1", "Budget", "budgets")
BUDGET_BLOCKS = Resource("queueledger.io/v1alpha1", "BudgetBlock", "budgetblocks")
ADJUSTMENTS = Resource("queueledger.io/v1alpha1", "Adjustment", "adjustments")
LOGINS = Resource("queueledger.io/v1alpha1", "Login", "logins")
QUEUE_TREES = Resource("queueledger.io/v1alpha1", "QueueTree", "queuetrees")
QUEUE_GRANTS = Resource("queueledger.io/v1alpha1", "QueueGrant", "queuegrants")

SECRETS = Resource("v1", "Secret", "secrets")
CLUSTER_ROLES = Resource("rbac.authorization.k8s.io/v1", "ClusterRole", "clusterroles")
CLUSTER_ROLE_BINDINGS = Resource(
    CLUSTER_ROLES.api_version, "ClusterRoleBinding", "clusterrolebindings"
)
ROLES = Resource(CLUSTER_ROLES.api_version, "Role", "roles")
ROLE_BINDINGS = Resource(CLUSTER_ROLES.api_version, "RoleBinding", "rolebindings")
_ADMISSION = "admissionregistration.k8s.io/v1"
POLICIES = Resource(_ADMISSION, "ValidatingAdmissionPolicy", "validatingadmissionpolicies")
POLICY_BINDINGS = Resource(
    _ADMISSION, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings"
)
MUTATING_POLICIES = Resource(_ADMISSION, "MutatingAdmissionPolicy", "mutatingadmissionpolicies")
MUTATING_POLICY_BINDINGS = Resource(
    _ADMISSION, "MutatingAdmissionPolicyBinding", "mutatingadmissionpolicybindings"
)
MUTATING_WEBHOOKS = Resource(
    _ADMISSION, "MutatingWebhookConfiguration", "mutatingwebhookconfigurations"
)
VALIDATING_WEBHOOKS = Resource(
    _ADMISSION, "ValidatingWebhookConfiguration", "validatingwebhookconfigurations"
)
