"""Chooses a context from kubeconfig files, by kubectl's rules.

kubernetes-asyncio merges files differently: the last `current-context` wins, not the first.
"""

import os
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec
import yaml
from msgspec import Struct, field

from queueledger.domain.errors import FatalError


class Variable(Struct):
    name: str
    value: str = ""


class ExecConfig(Struct, rename="camel"):
    command: str
    api_version: str
    args: list[str] = []
    env: list[Variable] = []
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["", "Never", "IfAvailable", "Always"] = ""


class Extension(Struct):
    name: str
    extension: Any = None


class ClusterConfig(Struct, rename="kebab", omit_defaults=True):
    server: str = ""
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    proxy_url: str = ""
    extensions: list[Extension] = []


class UserConfig(Struct, rename="kebab", omit_defaults=True):
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    token: str = ""
    token_file: str = field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    auth_provider: dict[str, Any] | None = None
    exec: ExecConfig | None = None
    as_user: str = field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}


class _ContextConfig(Struct):
    cluster: str = ""
    user: str = ""


class _Entry(Struct):
    """An item of `clusters`, `users` or `contexts`."""

    name: str = ""
    cluster: ClusterConfig | None = None
    user: UserConfig | None = None
    context: _ContextConfig | None = None


class _File(Struct, rename="kebab"):
    current_context: str = ""
    clusters: list[_Entry] = []
    users: list[_Entry] = []
    contexts: list[_Entry] = []


@dataclass(frozen=True)
class Context:
    name: str
    cluster_name: str
    cluster: ClusterConfig
    user: UserConfig
    user_name: str
    user_file: Path | None

    def __repr__(self) -> str:
        """For people. It leaves out the credentials."""
        return f'cluster "{self.cluster_name}" at {self.cluster.server} (context "{self.name}")'


def select_context(kubeconfig: Path | str | None, name: str | None) -> Context | None:
    """The named context, or else the current one. None means the pod's service account."""
    listed = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")  # noqa: PTH111
    paths = [str(kubeconfig)] if kubeconfig else [each for each in listed.split(os.pathsep) if each]
    source = kubeconfig or listed
    files = [_read(Path(path), must_exist=bool(kubeconfig)) for path in paths]
    name = name or next((file.current_context for file in files if file.current_context), None)
    if not name:
        if os.environ.get("KUBERNETES_SERVICE_HOST"):
            return None
        raise FatalError(
            f"there is no current context in {source}; set KUBECONFIG, or pass --kubeconfig or "
            "--context"
        )

    def first(section: str, wanted: str) -> _Entry:
        entries = (entry for file in files for entry in getattr(file, section))
        return next((entry for entry in entries if entry.name == wanted), _Entry())

    if (context := first("contexts", name).context) is None:
        raise FatalError(
            f'there is no context "{name}" in {source}; `kubectl config get-contexts` lists them'
        )
    cluster = first("clusters", context.cluster).cluster
    if cluster is None or not cluster.server:
        raise FatalError(f'there is no server for the cluster "{context.cluster}" in {source}')
    scheme, _, address = cluster.server.rpartition("://")
    cluster.server = f"{scheme.lower() or 'http'}://{address.rstrip('/')}"
    user = first("users", context.user).user or UserConfig()
    if not cluster.server.startswith("https://"):
        # Credentials are never sent in the clear. `kubectl proxy` adds its own.
        kept = ("as_user", "as_uid", "as_groups", "as_user_extra")
        user = UserConfig(**{each: getattr(user, each) for each in kept})
    defining = (
        Path(path)
        for path, file in zip(paths, files, strict=True)
        if any(entry.name == context.user for entry in file.users)
    )
    return Context(name, context.cluster, cluster, user, context.user, next(defining, None))


def save_renewed_tokens(context: Context, tokens: dict[str, str]) -> None:
    """As kubectl does: an issuer may accept each refresh token only once."""
    if context.user_file is None:
        return
    path = context.user_file.resolve()
    # kubectl takes the same lock. Renaming it into place writes the file and releases it at once.
    lock = context.user_file.with_name(f"{context.user_file.name}.lock")
    with open(lock, "x", opener=partial(os.open, mode=0o600)) as locked:
        try:
            whole = yaml.safe_load(path.read_bytes())
            for entry in whole["users"]:
                if entry["name"] == context.user_name:
                    entry["user"]["auth-provider"]["config"] |= tokens
            yaml.safe_dump(whole, locked, sort_keys=False)
            locked.flush()
            shutil.copymode(path, lock)
            lock.replace(path)
        except BaseException:
            lock.unlink()
            raise


def _read(path: Path, *, must_exist: bool) -> _File:
    try:
        file = msgspec.convert(_without_nulls(yaml.safe_load(path.read_bytes()) or {}), _File)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not must_exist:
            return _File()
        raise _unusable(path, error.strerror) from None
    except yaml.YAMLError:
        # The parser's message quotes the line, which may hold a token.
        raise _unusable(path, "it is not valid YAML") from None
    except msgspec.ValidationError as error:
        raise _unusable(path, error) from None
    for entries in (file.clusters, file.users, file.contexts):
        names = set[str]()
        for entry in entries:
            if entry.name in names:
                raise _unusable(path, f'it defines "{entry.name}" twice')
            names.add(entry.name)
            _resolve_paths(entry, path.absolute().parent)
    return file


def _without_nulls(value: object) -> object:
    """To kubectl, a null field is one that was left out."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _unusable(path: Path, cause: object) -> FatalError:
    return FatalError(f"cannot use the kubeconfig {path} ({cause})")


def _resolve_paths(entry: _Entry, folder: Path) -> None:
    """A path is relative to the file that has it, not to the one with the context."""

    def resolved(path: str) -> str:
        return path and os.path.normpath(folder / path)

    if cluster := entry.cluster:
        cluster.certificate_authority = resolved(cluster.certificate_authority)
    if user := entry.user:
        user.client_certificate = resolved(user.client_certificate)
        user.client_key = resolved(user.client_key)
        user.token_file = resolved(user.token_file)
        if user.exec and os.sep in user.exec.command:
            user.exec.command = resolved(user.exec.command)
