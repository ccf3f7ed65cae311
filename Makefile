# The Kubernetes version for `make cluster`: 1.18, 1.20, 1.23, 1.29 or 1.34.
KUBERNETES ?= 1.23
IMAGE ?= secret-steward:0.6.0
# Restricts `make bench` to these benchmarks, or `make fuzz` to these targets.
ONLY ?=
# The architectures for `make dist`: amd64, arm64 or both. Empty selects each one whose toolchain is
# installed.
ARCHES ?=
# The registry for `make publish`, as HOST/PATH.
REGISTRY ?=

CARGO_TEST := cargo test --locked
# Tests are #[ignore]d if they are slow, or need tools other than Rust and a conda-forge client.
EXTRA_TESTS := $(CARGO_TEST) --test cluster -- --ignored
CHART_README := helm-docs --log-level=error --chart-search-root=charts --sort-values-order=file --skip-version-footer
EVALUATION := evaluate/evaluation evaluate/delivery evaluate/dropped evaluate/hold evaluate/membership \
	evaluate/replicator_deletions evaluate/tracking \
	legacy/owner_inference objects/edit_history objects/owner objects/push objects/targeting
HOST_ARCH := $(if $(filter aarch64 arm64,$(shell uname -m)),arm64,amd64)

.PHONY: build demo cluster test test-stress test-tools test-node test-install lint chart-readme bench soak mutants fuzz \
	image dist publish

build:
	cargo build --locked --bins --examples

demo: build
	@cargo run --locked --quiet --example demo

cluster: build
	@cargo run --locked --quiet --example cluster -- $(KUBERNETES)

# The API servers, helm and kubectl use most of the CPU. A higher GOGC reduces their garbage
# collection, and one thread each avoids the cost of Go's scheduler on shared cores.
test test-stress: export GOGC ?= 300
test: export GOMAXPROCS ?= 1
# These tests depend on timing, or each start several control planes.
test-stress test-tools: export RUST_TEST_THREADS ?= 4
test:
	$(CARGO_TEST) -- --skip stress::

# Load, burst and outage tests, and the randomized tests with many more seeds.
test-stress:
	$(CARGO_TEST) --test cluster stress::
	PREVIEW_SEEDS=0..24 $(CARGO_TEST) --test cluster random_commits::
	SIMULATION_SEEDS=50..1000 PROPTEST_CASES=1500 $(CARGO_TEST) --lib -- \
		simulation:: plan::tests::consistency:: commands::snapshot::

# Compatibility tests with fabric8, Prometheus, Helm 3, OpenTofu, Go's parsers and five Kubernetes
# versions.
test-tools:
	$(EXTRA_TESTS) clients:: versions:: monitoring:: neighbours
	$(CARGO_TEST) --lib -- --ignored --nocapture agree_with_go

# Builds a test release with the `quick` profile outside dist/, which may hold a release that is
# about to be published. The isolated node has no network access, so its tools are installed first.
test-node: export STEWARD_DIST := target/host-dist
test-node: export STEWARD_PROFILE := quick
test-node:
	image/dist.sh $(HOST_ARCH)
	$(EXTRA_TESTS) image:: node::tools::
	tests/isolate.sh $(EXTRA_TESTS) --test-threads=1 node::pods:: node::release::

test-install: build
	tests/install.sh

lint:
	cargo fmt --check
	cargo clippy --locked --all-targets --all-features -- -D warnings
	$(CARGO_TEST) --quiet --test layout
	cargo deny --locked check licenses bans sources
	helm lint --strict charts/secret-steward
	$(CHART_README) --dry-run | diff -B - charts/secret-steward/README.md
	actionlint
	shellcheck .ci/run certs/*.sh fuzz/*.sh image/*.sh tests/*.sh
	test -z "$$(gofmt -l benches/go tests/clients/go)"
	go -C benches/go vet && go -C tests/clients/go vet
	cd tests/clients/fabric8 && mvn -B -q checkstyle:check compile

chart-readme:
	$(CHART_README)

bench:
	cargo bench --locked --bench measure -- $(ONLY)

soak:
	cargo bench --locked --bench soak

# Requires cargo-mutants. A mutant that is reported as missed is not detected by any test.
mutants:
	cargo mutants --cargo-arg=--lib $(EVALUATION:%=--file=src/replication/%.rs) \
		--output target -- -- replication:: commands::snapshot cleanup::rules

fuzz:
	fuzz/run.sh $(ONLY)

image:
	docker build --tag $(IMAGE) .

dist:
	image/dist.sh $(ARCHES)

publish:
	image/publish.sh "$(REGISTRY)"
