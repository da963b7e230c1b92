"""Plain vLLM, Strata and its peers, end to end through `vllm serve`."""
