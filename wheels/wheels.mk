# Wheels for each platform, built on Linux x86-64, and the tests under Wine: see docs/platforms.md.
# Toolchains come from conda-forge, through micromamba, and are kept in build/wheels.

# The wheels for 3.12 keep to the stable ABI, and so serve every later Python too.
WHEEL_PYTHON := 3.12
KITS := build/wheels/$(WHEEL_PYTHON)
TOOLS := $(KITS)/tools/bin
CONDA := micromamba create --yes --quiet --override-channels --channel conda-forge
PACKAGED := setup.py sparseconv_launcher.py pyproject.toml MANIFEST.in README.md LICENSE \
  $(shell find csrc sparseconv -type f -not -name '*.pyc' -not -name '*.so')

.PHONY: wheel wheel-linux wheel-windows wheel-macos test-wheel wine test-windows bench-windows lint-wheels

# The stable wheel, and one for $(PYTHON) if that is too old for it.
wheel: wheel-linux
	@older=$$($(PYTHON) -c 'import sys; sys.version_info < (3, 12) and print("3.%d" % sys.version_info[1])'); \
	  test -z "$$older" || $(MAKE) wheel-linux WHEEL_PYTHON=$$older

wheel-linux wheel-windows wheel-macos: wheel-%: $(KITS)/%.built
	mkdir -p dist
	cp $(KITS)/$*-wheel/*.whl dist

test-wheel: wheel .venv/dev
	$(BIN)/pytest -m wheel

lint-wheels: $(KITS)/actionlint.made $(KITS)/tools.made
	$(KITS)/actionlint/bin/actionlint .github/workflows/*.yml
	for system in linux windows macos; do \
	  $(TOOLS)/cibuildwheel --platform $$system --print-build-identifiers || exit 1; \
	done

# By way of an sdist, so that nothing left by another build can get in.
BUILD = rm -rf $(KITS)/$(1)-wheel && $(2) $(TOOLS)/python -m build --quiet --no-isolation --outdir $(KITS)/$(1)-wheel

# libgomp is left to torch, which has loaded its own by then. A second would bring its own threads.
GXX := $(CURDIR)/$(KITS)/linux/bin/x86_64-conda-linux-gnu-g++
WITH_SYSROOT := CC=$(GXX) CXX=$(GXX) CFLAGS=-fPIC CXXFLAGS=-fPIC \
  LDCXXSHARED="$(GXX) -shared -s -static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL"

$(KITS)/linux.built: $(PACKAGED) $(KITS)/tools.made $(KITS)/linux.made
	$(call BUILD,plain,$(WITH_SYSROOT))
	rm -rf $(KITS)/linux-wheel
	$(TOOLS)/wheel unpack --dest $(KITS)/plain-wheel $(KITS)/plain-wheel/*.whl
	$(TOOLS)/patchelf --remove-rpath $(KITS)/plain-wheel/*/sparseconv/backends/*.so # the compiler's own
	$(TOOLS)/wheel pack --dest-dir $(KITS)/plain-wheel $(KITS)/plain-wheel/*/
	PATH="$(CURDIR)/$(TOOLS):$$PATH" auditwheel repair --plat manylinux_2_28_x86_64 --only-plat \
	  --exclude libgomp.so.1 --wheel-dir $(KITS)/linux-wheel $(KITS)/plain-wheel/*.whl
	@touch $@

$(KITS)/windows.built: PLATFORM := win-amd64
$(KITS)/macos.built: PLATFORM := macosx-14.0-arm64
$(KITS)/windows.built $(KITS)/macos.built: $(KITS)/%.built: $(PACKAGED) $(KITS)/tools.made $(KITS)/%.made
	$(call BUILD,$*,_PYTHON_HOST_PLATFORM=$(PLATFORM) SPARSECONV_TARGET_PYTHON="$(CURDIR)/$(KITS)/$*")
	@touch $@

$(KITS)/linux.made: CONTENTS := gxx_impl_linux-64=12 sysroot_linux-64=2.28
$(KITS)/windows.made: CONTENTS := --platform win-64 python=$(WHEEL_PYTHON)
$(KITS)/macos.made: CONTENTS := --platform osx-arm64 --no-deps python=$(WHEEL_PYTHON)
$(KITS)/actionlint.made: CONTENTS := actionlint
$(KITS)/%.made:
	rm -rf $(KITS)/$*
	$(CONDA) --prefix ./$(KITS)/$* $(CONTENTS)
	@touch $@

$(KITS)/tools.made: pyproject.toml
	test -x $(TOOLS)/python || $(CONDA) --prefix ./$(KITS)/tools python=$(WHEEL_PYTHON) "pip>=25.1" patchelf
	$(TOOLS)/python -m pip install --quiet --root-user-action ignore --group wheels
	@touch $@

export WHEEL_PYTHON
WINE_PYTHON := "$(CURDIR)/wheels/wine-python"
# Wine's Python does not start if a standard stream is a file, so each is made a pipe.
PIPED := bash -o pipefail -c 'true | "$$0" "$$@" 2>&1 | cat'
IN_WINE := $(PIPED) $(WINE_PYTHON)

# A Windows Python that has the wheel, the real torch and pytest. The old wheel is removed by hand,
# since under Wine pip finds no files to uninstall, and then keeps it.
wine: $(KITS)/windows.built $(KITS)/wine.made
	rm -rf $(KITS)/windows/Lib/site-packages/sparseconv*
	$(IN_WINE) -I -m pip install --quiet --no-warn-script-location --isolated --no-index --find-links $(KITS)/windows-wheel sparseconv

$(KITS)/wine.made: constraints.txt wheels/bcryptprimitives.c wheels/sitecustomize.py $(KITS)/tools.made $(KITS)/windows.made
	command -v wine || { apt-get update -qq && apt-get install -y -qq --no-install-recommends wine wine64; }
	$(TOOLS)/uv pip install --quiet --python $(TOOLS)/python --python-platform windows --only-binary :all: \
	  --target $(KITS)/windows/Lib/site-packages --compile-bytecode --constraints constraints.txt \
	  --requirements pyproject.toml --extra onnx --group test pip
	$(TOOLS)/python -m ziglang cc -target x86_64-windows-gnu -shared -O2 -s wheels/bcryptprimitives.c \
	  -o $(KITS)/windows/bcryptprimitives.dll
	cp wheels/sitecustomize.py $(KITS)/windows/Lib/site-packages
	rm -f $(KITS)/windows/DLLs/_wmi.pyd # Python does without it, and it crashes Wine 8.
	$(IN_WINE) -c "import os; os.system('winecfg -v win10')"
	@touch $@

# On a copy of the tests, so that the checkout's package is not in reach, and in folders whose names
# have a space and an accent. TESTS narrows the run.
SUITE := $(KITS)/the suité
test-windows: wine
	rm -rf "$(SUITE)"
	mkdir "$(SUITE)"
	cp -r .ci README.md pyproject.toml benchmarks data docs examples recipes tests "$(SUITE)"
	cd "$(SUITE)" && $(IN_WINE) -c "import subprocess, sysconfig; \
	  subprocess.run([sysconfig.get_path('scripts') + '/sparseconv.exe', 'demo', '--steps', '20'], check=True)"
	test -s "$(SUITE)/sparseconv-demo.png"
	cd "$(SUITE)" && OMP_WAIT_POLICY=passive \
	  $(IN_WINE) -m pytest -n $(WORKERS) --maxprocesses 4 --dist worksteal --basetemp scratch $(TESTS)

# Intel's OpenMP spins for 0.2 s after its work, which the pause keeps out of the other build's turn.
bench-windows: wine .venv/built
	$(PIPED) $(BIN)/python benchmarks/beside_build.py $(WINE_PYTHON) --brief --processes 1 --pause 0.25
