from dra_gpu.kubelet.api import health_v1alpha1_pb2 as _health_v1alpha1_pb2
from google.protobuf import descriptor as _descriptor
from typing import ClassVar as _ClassVar

DESCRIPTOR: _descriptor.FileDescriptor
