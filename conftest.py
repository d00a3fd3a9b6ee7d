import os

# Before PyTorch loads: pytest's processes and the servers share the cores, so none may spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
