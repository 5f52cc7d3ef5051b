#!/bin/bash
# Check each deployment file with its own tool. No container engine or cluster is needed.
# On PATH: hadolint, docker-compose, kubernetes-validate, systemd-analyze, crontab (Debian's), shellcheck,
# and a python with dmapdist[test]. The argument is the folder of an installed dask_kubernetes package.
set -euo pipefail
definitions=$(realpath "$1")/operator/deployment/helm/dask-kubernetes-operator/crds/daskcluster.yaml
cd "$(dirname "$0")"
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

hadolint Dockerfile
docker-compose --profile job config --quiet
shellcheck ./*.sh slurm/submit.sbatch
crontab -n crontab

# The program must exist for the unit to pass.
cp systemd/* "$work"
sed -i 's|/opt/dmapdist/bin/dmapdist|/bin/true|' "$work"/*.service
systemd-analyze verify --recursive-errors=no "$work"/*.service "$work"/*.timer

python - "$definitions" "$work/core.yaml" <<'PYTHON'
import sys
from pathlib import Path

import jsonschema
import yaml


def strict(schema):
    """Kubernetes drops misspelt keys from a custom resource without a word."""
    if isinstance(schema, dict):
        for part in schema.values():
            strict(part)
        if schema.get("type") == "object" and "properties" in schema:
            schema.setdefault("additionalProperties", False)
    return schema


schema = yaml.safe_load(Path(sys.argv[1]).read_text())["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
documents = [document for path in Path("kubernetes").iterdir() for document in yaml.safe_load_all(path.read_text())]
(cluster,) = (document for document in documents if document["kind"] == "DaskCluster")
jsonschema.Draft7Validator(strict(schema["properties"]["spec"])).validate(cluster["spec"])
Path(sys.argv[2]).write_text(yaml.safe_dump_all(document for document in documents if document is not cluster))
PYTHON
kubernetes-validate --strict "$work/core.yaml"
echo "All deployment files are valid."
