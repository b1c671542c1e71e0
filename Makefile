# Every target first builds the project's own environment in ./.env, if it is missing or stale.

ENV := .env
READY := $(ENV)/.ready
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))) $(MAMBA_EXE) $(CONDA_EXE))
PYTHON ?= python3
RUN := PATH="$(CURDIR)/$(ENV)/bin:$$PATH"

.PHONY: demo test test-long test-browser test-tshark test-namespaces test-vfio lint env

demo: $(READY)
	$(RUN) mrc cosim --out out/demo

# In the files' own order. By default those with few tests go last, and they are the slowest.
PYTEST := pytest -n logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder

test: $(READY)
	$(RUN) $(PYTEST) -m "not long" $(PYTEST_ARGS)

test-long: $(READY)
	$(RUN) $(PYTEST) -m long $(PYTEST_ARGS)

test-browser: $(READY)
	$(RUN) pytest sim/browser_tests

test-tshark: $(READY)
	$(RUN) pytest sim/tshark_tests

# These need iproute2, nftables, tcpdump and ping, and the right to make user namespaces.
test-namespaces: $(READY)
	$(RUN) pytest sim/namespace_tests

# This needs QEMU, a Debian kernel with its modules, a static busybox and cpio.
test-vfio: $(READY)
	$(RUN) pytest driver/qemu_tests

lint: $(READY)
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) lint-imports
	$(RUN) clang-format --dry-run --Werror $(wildcard driver/libmrc/*/*.[ch] cli/tests/c/*.[ch] examples/*.c)

env: $(READY)

$(READY): pyproject.toml $(ENV)/.tools
	$(ENV)/bin/python -m pip install --quiet --editable '.[dev]'
	@touch $@

ifneq ($(CONDA),)
$(ENV)/.tools: environment.yml
	@echo "Installing Python, the simulators and Yosys in $(ENV)"
	@if [ -d $(ENV)/conda-meta ]; then verb=update; else verb=create; fi; \
	CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
	"$(CONDA)" env $$verb --quiet --prefix "$(CURDIR)/$(ENV)" --file environment.yml
	@touch $@
else
$(ENV)/.tools:
	@$(PYTHON) -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& command -v verilator >/dev/null || { \
	echo "Install micromamba, mamba or conda, and run make again. Or put these on the PATH:" \
	"Python 3.11+ with venv, Verilator 5.036+ with a C++ compiler and, for the tests," \
	"Icarus Verilog 12+ and Yosys." >&2; exit 2; }
	$(PYTHON) -m venv $(ENV)
	@touch $@
endif

# The figures of docs/results/performance.md. The first takes about 12 minutes, and the second hours.
.PHONY: targets fpga-targets
targets: $(READY)
	$(RUN) python benchmarks/targets.py

fpga-targets: $(READY)
	$(RUN) python benchmarks/fpga.py $(ARGS)

# Proves the Verilog of one preset equivalent to Amaranth's netlist. ARGS are for `mrc verilog`.
.PHONY: prove-export
prove-export: $(READY)
	$(RUN) mrc verilog --prove --preset tiny --out out/proved $(ARGS)

# The figures and plots of docs/results/experiments.md.
.PHONY: experiments
experiments: $(READY)
	$(RUN) python benchmarks/experiments.py

# The figures of docs/results/verification.md, which says how long each takes. ARGS are their options.
VERIFY := regress bad-frames coverage mutate prove check-speed
.PHONY: $(VERIFY)
$(VERIFY): $(READY)
	$(RUN) python -m verification $@ $(ARGS)
