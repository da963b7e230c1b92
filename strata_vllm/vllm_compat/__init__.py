"""All of Strata that knows vLLM's objects, internals and versions.

`tests/vllm_compat/test_contract.py` checks each private name and patched method that is used here
against the installed vLLM. Importing this package does not import vLLM or torch.
"""
