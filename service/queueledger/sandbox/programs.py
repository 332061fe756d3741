"""The programs that the sandbox runs. `await find(HELM)` gives the path of one."""

from queueledger.embedded.programs import Program

_KUBERNETES = "1.34.3"

ETCD = Program("etcd", "etcd", "3.4.16", at_least=(3, 4), below=(3, 7))
KUBE_APISERVER = Program("kube-apiserver", "kubernetes-server", _KUBERNETES, at_least=(1, 30))
# kubectl supports servers one minor version away.
KUBECTL = Program(
    "kubectl",
    "kubernetes-client",
    _KUBERNETES,
    at_least=(1, 33),
    version_args=("version", "--client"),
)
HELM = Program("helm", "kubernetes-helm", "4.2.0", at_least=(3, 14), version_args=("version",))
JAVA = Program("java", "openjdk", "25.0.2", at_least=(17,))
MAVEN = Program("mvn", "maven", "3.9.16", at_least=(3, 6))
PROMETHEUS = Program("prometheus", "prometheus", "2.34.0", at_least=(2, 26))
