# Builds the fuzzers under AddressSanitizer and UBSan, and runs them. `make fuzz` calls it from the root.
CLANG ?= clang++
FUZZ_SECONDS ?= 1200
OUT := build/fuzz
FLAGS := -std=c++20 -O1 -g -Icsrc $(addprefix -I,$(wildcard build/temp.*)) -ffp-contract=off -fno-math-errno \
	-fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS \
	-DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
SOURCES := $(wildcard csrc/core/*.cpp csrc/core/stride/*.cpp csrc/cpu/*.cpp csrc/cpu/stride/*.cpp \
	csrc/cuda/stride/*.cpp csrc/cuda/*_source.cpp csrc/cuda/crew_*.cpp) tests/fuzz/harness.cpp
SETS := baseline $(if $(filter x86_64,$(shell uname -m)),avx2 avx512)
OBJECTS := $(SOURCES:%.cpp=$(OUT)/%.o) $(SETS:%=$(OUT)/simd-%.o)
avx2 := -mavx2 -mfma
avx512 := -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma

.SECONDARY:
all: run-layouts run-programs

run-%: $(OUT)/%
	$< -max_total_time=$(FUZZ_SECONDS) -max_len=8192 -timeout=20 -artifact_prefix=$(OUT)/$*- $(OUT)/corpus/$*

$(OUT)/layouts $(OUT)/programs: $(OUT)/%: $(OUT)/tests/fuzz/%.o $(OBJECTS)
	$(CLANG) $(FLAGS) -fsanitize=fuzzer $^ -o $@

$(OUT)/%.o: %.cpp
	@mkdir -p $(@D)
	$(CLANG) $(FLAGS) -fsanitize=fuzzer-no-link -MMD -c $< -o $@

# The vector kernels are sanitised too, but counting their branches would only slow the search.
$(OUT)/simd-%.o: $(wildcard csrc/cpu/simd/* csrc/core/*.h)
	@mkdir -p $(@D)
	for source in $(filter %.cpp,$^); do \
		$(CLANG) $(FLAGS) -DTENSOR0_ISA=$* $($*) -c $$source -o $@-$$(basename $$source).o || exit; done
	$(LD) -r $@-*.o -o $@

-include $(SOURCES:%.cpp=$(OUT)/%.d)
