"""The worker that this package runs in. The runtime sets these before a model is imported."""

from modelport.core.runtime import Host, LaunchConfig
from modelport.core.spec import ModelSpec

host: Host
launch: LaunchConfig
spec: ModelSpec  # from `initialize` on
