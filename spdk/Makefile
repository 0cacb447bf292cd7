# Builds the shim against the SPDK that pkg-config finds. See docs/spdk.md.

PKG_CONFIG ?= pkg-config
CFLAGS ?= -O2 -g
PACKAGES := spdk_nvme spdk_env_dpdk
SHIM := libnvmerail_spdk.so

ifneq ($(MAKECMDGOALS),clean)
ifneq ($(shell $(PKG_CONFIG) --exists $(PACKAGES) && echo found),found)
$(error pkg-config finds no SPDK; install it, or add its lib/pkgconfig to PKG_CONFIG_PATH)
endif
endif

# SPDK's headers count as system headers, so that only our own code must be free of warnings.
INCLUDES = $(patsubst -I%,-isystem %,$(shell $(PKG_CONFIG) --cflags $(PACKAGES)))
SEARCH = $(shell $(PKG_CONFIG) --libs-only-L $(PACKAGES))
LIBRARIES = $(shell $(PKG_CONFIG) --libs-only-l $(PACKAGES))
SYSTEM = $(shell $(PKG_CONFIG) --libs --static spdk_syslibs)

# Archives are preferred, so that the shim needs no SPDK or DPDK at run time.
archive = $(firstword $(wildcard $(patsubst -L%,%/lib$(1:-l%=%).a,$(SEARCH))) $(1))

# Drivers register themselves from constructors, which only --whole-archive keeps.
$(SHIM): shim.c shim.h Makefile
	@echo "CC $@"
	@$(CC) -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Wconversion -Wshadow -Werror $(CFLAGS) $(INCLUDES) \
		-fPIC -shared -o $@ shim.c $(LDFLAGS) $(SEARCH) -Wl,-z,defs -Wl,--exclude-libs,ALL \
		-Wl,--whole-archive,--no-as-needed $(foreach name,$(LIBRARIES),$(call archive,$(name))) \
		-Wl,--no-whole-archive,--as-needed $(SYSTEM)

.PHONY: clean
clean:
	rm -f $(SHIM)
