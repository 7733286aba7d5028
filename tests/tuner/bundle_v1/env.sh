# Makes the runtime load this bundle. Source it in bash or zsh, or from its own folder.
msl_bundle=$(CDPATH= cd -- "$(dirname -- "${BASH_SOURCE:-$0}")" >/dev/null && pwd -P)
[ -f "$msl_bundle/xml/allreduce-2ranks-in-place-1024-1048576.xml" ] || msl_bundle=$(pwd -P)
if [ ! -f "$msl_bundle/xml/allreduce-2ranks-in-place-1024-1048576.xml" ]; then
    echo "env.sh: the bundle was not found; source this from its folder" >&2
    false
elif [ "${msl_bundle#*:}" != "$msl_bundle" ]; then
    echo "env.sh: the runtime cannot load from a path with a colon" >&2
    false
else
    export MSCCL_XML_FILES="$msl_bundle/xml/allreduce-2ranks-in-place-1024-1048576.xml:$msl_bundle/xml/allreduce-2ranks-out-of-place-1024-1048576.xml"
    export NCCL_ALGO=MSCCL,RING,TREE
    unset MSCCL_CONFIG
fi
