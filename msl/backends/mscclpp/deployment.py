"""Deploys a bundle of plans: its environment and its env.sh.

No library selects a plan. The job's own code does, so the environment only says where they are.
"""

import shlex
from typing import Any

from msl.activation import MANIFEST, PLANS_VARIABLE
from msl.backends.backend import Environment

ENVIRONMENT = Environment(paths={PLANS_VARIABLE: [MANIFEST]}, values={}, unset=[])

_SCRIPT = """\
# Names this bundle to msl.distributed.PlanCommunicator(). Stock NCCL or RCCL stays in place.
# Source it in bash or zsh, or from its own folder.
msl_bundle=$(CDPATH= cd -- "$(dirname -- "${{BASH_SOURCE:-$0}}")" >/dev/null && pwd -P)
[ -f "$msl_bundle/{first_file}" ] || msl_bundle=$(pwd -P)
for msl_file in {files}; do
    if [ ! -f "$msl_bundle/$msl_file" ] || [ ! -r "$msl_bundle/$msl_file" ]; then
        printf 'env.sh: error: %s cannot be read; %s\\n' "$msl_bundle/$msl_file" \\
            'source this from its folder, or copy the whole bundle again' >&2
        unset msl_bundle msl_file
        return 1
    fi
done
{warnings}export {variable}="$msl_bundle/{manifest}"
unset msl_bundle msl_file
"""


def environment_script(manifest: dict[str, Any]) -> str:
    paths = [file["path"] for file in manifest["files"]]
    warnings = (
        f"printf 'env.sh: warning: %s\\n' {shlex.quote(hazard)} >&2\n"
        for hazard in manifest["hazards"]
    )
    return _SCRIPT.format(
        first_file=paths[0],
        files=" \\\n    ".join(map(shlex.quote, [MANIFEST, *paths])),
        warnings="".join(warnings),
        variable=PLANS_VARIABLE,
        manifest=MANIFEST,
    )
