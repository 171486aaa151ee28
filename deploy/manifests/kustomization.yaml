apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# Do not set `namespace`, `namePrefix` or `nameSuffix` over this: the admission policies name the service account in
# their expressions, which kustomize does not rewrite, and would then confine nobody.
resources:
  - namespace.yaml
  - dra-gpu.yaml
images:
  - name: registry.example/dra-gpu
    newName: registry.example/dra-gpu  # put your image here
