# make -j -C tests/exec/cuda [BUILD=directory] builds $(BUILD)/programs. It needs CUDA 13's nvcc.
NVCC ?= nvcc
BUILD ?= ../../../target/exec-cuda
ARCH ?= native
FLAGS = -std=c++17 -O2 -arch=$(ARCH)

# These are built twice, so that every call is also made in its per-thread-stream form.
TWICE = allocation copies launches graphs
ONCE = main contexts pointers textures thrust
OBJECTS = $(patsubst %,$(BUILD)/%.o,$(ONCE) $(TWICE) $(TWICE:=-per-thread))

$(BUILD)/programs: $(OBJECTS)
	$(NVCC) $(FLAGS) -cudart static -o $@ $^ $(LDFLAGS)

$(BUILD)/%-per-thread.o: %.cu harness.cuh | $(BUILD)
	$(NVCC) $(FLAGS) --default-stream per-thread -DSUFFIX='"_per_thread"' -c -o $@ $<

$(BUILD)/%.o: %.cu harness.cuh | $(BUILD)
	$(NVCC) $(FLAGS) -c -o $@ $<

$(BUILD):
	mkdir -p $@
