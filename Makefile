# make export                        a demo: generate defects, train on them, export and verify
# make export DATA=...               train on your dataset first
# make export WEIGHTS=... DATA=...   start from a flawline or Ultralytics YOLOv8 checkpoint
# OUT is the bundle's directory; TRAIN_ARGS and EXPORT_ARGS go to `flawline train` and `flawline export`.
WEIGHTS =
DATA =
OUT = bundle
RUN := runs/$(shell date +%Y%m%d-%H%M%S)
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
DEMO_ARGS = --epochs 12 --set width=0.125 --set levels=3-4 --set batch=8 --set lr=0.006 --set good_fraction=0

# Recipes read paths from the environment, so that spaces and quotes in them stay text.
export WEIGHTS DATA OUT RUN ONNX

.PHONY: export test test-gpu lint

export: $(VENV)/.train
ifneq ($(WEIGHTS),)
	$(BIN)/flawline export "$$WEIGHTS" $(if $(DATA),--data "$$DATA") --out "$$OUT" $(EXPORT_ARGS)
else ifneq ($(DATA),)
	$(BIN)/flawline train "$$DATA" --out "$$RUN" $(TRAIN_ARGS)
	$(BIN)/flawline export "$$RUN/best.pt" --data "$$DATA" --out "$$OUT" $(EXPORT_ARGS)
else
	$(BIN)/flawline demo --out runs/demo-data
	$(BIN)/flawline train runs/demo-data --out "$$RUN" $(DEMO_ARGS) $(TRAIN_ARGS)
	$(BIN)/flawline export "$$RUN/best.pt" --data runs/demo-data --out "$$OUT" $(EXPORT_ARGS)
endif

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# The self-test runs on the bundle in OUT, with DATA if given, or else on the tests' own. ONNX is a graph to compare with.
test-gpu: TESTED = $(if $(wildcard $(OUT)/manifest.json),"$$OUT" $(if $(DATA),--data "$$DATA"),"$$RUN/bundle")
test-gpu: $(VENV)/.dev
	FLAWLINE_REQUIRE_GPU=1 FLAWLINE_TEST_BUNDLE="$$RUN/bundle" $(BIN)/python -m pytest -m gpu
	$(BIN)/flawline selftest $(TESTED) --out "$$RUN/selftest" $(if $(ONNX),--onnx "$$ONNX")

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.train: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[train]"
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[train,dev]"
	touch $(VENV)/.train $@
