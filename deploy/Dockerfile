# One image for the scheduler, the workers and the job, since all must run the same version.
# From the repository's root: docker build --file deploy/Dockerfile --tag dmapdist .
FROM python:3.11-slim

ARG EXTRAS=s3,netcdf,tables
COPY pyproject.toml README.md LICENSE /source/
COPY dmapdist /source/dmapdist
RUN pip install --no-cache-dir "/source[${EXTRAS}]" \
    && useradd --uid 1000 --create-home dmapdist

# Compile now, or every new container would. The cache serves one kind of processor, so it is made for a level that
# all the hosts reach; on ARM use --build-arg CPU=generic. numba reads it only if it may write there too.
ARG CPU=x86-64-v3
ENV NUMBA_CACHE_DIR=/var/cache/numba NUMBA_CPU_NAME=${CPU} NUMBA_CPU_FEATURES=""
RUN dmapdist compile && chmod -R a+rwX /var/cache/numba

# Dask supplies the threads.
ENV OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
USER 1000
WORKDIR /home/dmapdist
CMD ["dmapdist", "--help"]
