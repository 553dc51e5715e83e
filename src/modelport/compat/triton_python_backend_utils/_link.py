"""The worker that this module speaks for. The runtime sets these before a model is imported."""

from modelport.core.runtime import Host, LaunchConfig
from modelport.core.spec import ModelSpec

host: Host
launch: LaunchConfig
spec: ModelSpec  # from `initialize` on
