# Simulators, synthesis and Python. `make env` builds this in ./.env and installs the project.
name: mrc-nic
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - verilator=5.052
  - iverilog=13
  - yosys=0.69
  - rdma-core # for its headers, which the C library needs
  - pkg-config
