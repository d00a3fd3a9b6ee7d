"""The only files that import vLLM, one for each process. `test_contracts.py` checks them."""
