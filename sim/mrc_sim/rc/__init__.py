"""The baseline: classic RoCEv2 RC with go-back-N and DCQCN. It exists only in the simulator."""
