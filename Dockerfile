FROM vllm/vllm-openai:v0.36.0

# vLLM, torch and Triton are built for each other: the install fails sooner than replace one.
RUN --mount=type=bind,target=/tmp/strata,rw \
    uv pip list --system --format freeze > /tmp/strata/installed.txt \
    && grep -E '^(vllm|torch|triton)==' /tmp/strata/installed.txt > /tmp/strata/keep.txt \
    && uv pip install --system --no-cache --constraint /tmp/strata/keep.txt '/tmp/strata[gds]'

COPY --chmod=755 deploy/entrypoint.py /usr/local/bin/strata-serve

EXPOSE 8000
ENTRYPOINT ["strata-serve"]
