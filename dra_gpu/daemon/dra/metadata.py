"""Gives the broker each claim's device metadata files, with the attributes that the slices have."""

from dra_gpu.core.cdi.metadata import MetadataFile, metadata_files
from dra_gpu.core.kube.objects import Json
from dra_gpu.core.ledger.entries import GrantedDevice, LedgerEntry
from dra_gpu.core.resourceslice.attributes import granted_attributes
from dra_gpu.daemon.state import NodeState
from dra_gpu.kube.objects import PodInformer


def claim_metadata(state: NodeState, pods: PodInformer, node_name: str, entry: LedgerEntry) -> list[MetadataFile]:
    def attributes(grant: GrantedDevice) -> Json:
        snapshot = state.latest()
        return granted_attributes(grant, snapshot.catalog.get(grant.device), snapshot.view, snapshot.features)

    return metadata_files(entry, filter(None, map(pods.get, entry.pods)), node_name, attributes)
