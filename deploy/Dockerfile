# One image for the scheduler, the workers and the job, since all must run the same version.
# From the repository's root: docker build --file deploy/Dockerfile --tag dmapdist .
FROM python:3.11-slim

ARG EXTRAS=s3,netcdf,tables
COPY pyproject.toml README.md LICENSE /source/
COPY dmapdist /source/dmapdist
RUN pip install --no-cache-dir "/source[${EXTRAS}]" \
    && useradd --uid 1000 --create-home dmapdist

# numba needs a writable cache, and Dask supplies the threads.
ENV NUMBA_CACHE_DIR=/tmp/numba OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
USER 1000
WORKDIR /home/dmapdist
CMD ["dmapdist", "--help"]
