# Any glibc base with Python 3.11+, its venv module and libstdc++ will do. NVIDIA's libraries do not load under musl.
ARG BASE_IMAGE=docker.io/library/python:3.13-slim-trixie

FROM ${BASE_IMAGE} AS tools
RUN python3 -m venv /opt/tools && /opt/tools/bin/pip install --no-cache-dir hatchling==1.27.0

FROM tools AS dependencies
COPY requirements.txt /src/
RUN python3 -m venv --without-pip /opt/dra-gpu \
    && /opt/tools/bin/pip --python /opt/dra-gpu/bin/python install \
        --no-cache-dir --no-deps --compile --requirement /src/requirements.txt \
    && /opt/dra-gpu/bin/python -c "import grpc"

# A stage of its own, so that a change to the source rebuilds, pushes and pulls only this small layer.
FROM dependencies AS driver
COPY . /src/
RUN /opt/tools/bin/pip wheel --no-cache-dir --no-deps --no-build-isolation --wheel-dir /wheel /src \
    && /opt/tools/bin/pip --python /opt/dra-gpu/bin/python install \
        --no-cache-dir --no-deps --compile --root /driver /wheel/*.whl

FROM ${BASE_IMAGE}
# Slim images come without the standard library's bytecode, and a read-only root could never keep it.
RUN python3 -c "import compileall, sysconfig; compileall.compile_dir(sysconfig.get_path('stdlib'), quiet=2)"
COPY --from=dependencies /opt/dra-gpu /opt/dra-gpu
COPY --from=driver /driver/opt/dra-gpu /opt/dra-gpu
ENV PATH=/opt/dra-gpu/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    PYTHONUNBUFFERED=1 \
    NVIDIA_VISIBLE_DEVICES=void
LABEL org.opencontainers.image.title=dra-gpu org.opencontainers.image.licenses=Apache-2.0
ENTRYPOINT ["dra-gpu"]
CMD ["--help"]
