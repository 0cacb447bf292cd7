/*
 * The whole interface between nvmerail and SPDK. crates/device/src/spdk/shim.rs mirrors it.
 *
 * It keeps SPDK's structs, which change between releases, on the C side. It holds no policy:
 * retries, timeouts and queueing are the caller's. Errors are negative errno values.
 */
#ifndef NVMERAIL_SPDK_SHIM_H
#define NVMERAIL_SPDK_SHIM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Raise it with any change to this file's types. */
#define NVMERAIL_SPDK_ABI 6

struct spdk_nvme_ctrlr;
struct spdk_nvme_detach_ctx;
struct shim_queue;
struct shim_admin;

enum shim_command { SHIM_READ = 0, SHIM_WRITE = 1, SHIM_FLUSH = 2, SHIM_DEALLOCATE = 3 };

struct shim_namespace {
	uint64_t sectors;
	uint32_t sector_bytes;
	uint32_t metadata_bytes;
	/* Neither zoned nor key-value. */
	bool is_conventional;
	bool can_deallocate;
	bool has_volatile_cache;
};

struct shim_completion {
	uint32_t command_id;
	/* 0, or the NVMe status code, its type in bits 8 to 10, and "do not retry" in bit 14. */
	uint32_t status;
};

/* Takes lines that SPDK or DPDK has logged, on any thread. The text has no terminator. */
typedef void shim_log(bool is_error, const char *text, size_t len);

struct shim_api {
	const char *spdk_version;

	/* Once per process. It pins the calling thread to `cpu`. Without `pci` it needs no hugepages. */
	int (*start)(uint32_t cpu, bool pci, shim_log *log);
	/*
	 * With `for_pci` it also checks that every page has a DMA address. If the IOMMU refuses the
	 * mapping, as over the memlock limit, SPDK only logs that.
	 */
	int (*map)(void *start, size_t len, bool for_pci);
	void (*unmap)(void *start, size_t len);

	/*
	 * Takes SPDK's text form of a transport id. The timeout is that of the driver's own admin
	 * commands, and of a fabric's connections and keep-alive. On a fabric, each call connects as a
	 * new host. NULL on failure. On PCIe, no two calls of these three may overlap.
	 */
	struct spdk_nvme_ctrlr *(*attach)(const char *transport_id, uint32_t timeout_ms);
	/* Tells the controller to shut down. NULL if there is nothing to wait for. */
	struct spdk_nvme_detach_ctx *(*begin_detach)(struct spdk_nvme_ctrlr *controller);
	/* -EAGAIN until it is over, which may be never unless the controller is fenced. */
	int (*end_detach)(struct spdk_nvme_detach_ctx *detaching);
	void (*serial)(struct spdk_nvme_ctrlr *controller, uint8_t out[20]);
	/* Starts from 0, and returns 0 after the last. It must not overlap with poll_admin. */
	uint32_t (*next_namespace)(struct spdk_nvme_ctrlr *controller, uint32_t previous);
	void (*namespace_info)(struct spdk_nvme_ctrlr *controller, uint32_t id,
			       struct shim_namespace *out);
	/* Negative once the controller has failed or has been pulled. */
	int (*poll_admin)(struct spdk_nvme_ctrlr *controller);
	/* Fails the controller for good. After 0, closing a queue makes its buffers safe to reuse. */
	int (*fence)(struct spdk_nvme_ctrlr *controller);
	/* Sends an admin command that returns `len` bytes, at most 4,096. NULL on failure. */
	struct shim_admin *(*begin_admin)(struct spdk_nvme_ctrlr *controller, uint8_t opcode,
					  uint32_t namespace_id, uint32_t word_10, uint32_t len);
	/*
	 * -EAGAIN until poll_admin, on any thread, has seen it end. Then it fills `out`, frees the
	 * command, and returns a status as in shim_completion.
	 */
	int (*end_admin)(struct shim_admin *command, void *out);

	/* One thread at a time may use a queue. NULL on failure. */
	struct shim_queue *(*open_queue)(struct spdk_nvme_ctrlr *controller, uint32_t namespace_id,
					 uint32_t depth);
	/* -EAGAIN until a new queue takes commands. One that never does can be closed after a fence. */
	int (*connect_queue)(struct shim_queue *queue);
	/* It waits for an unfenced controller, and holds up every other call on it meanwhile. */
	void (*close_queue)(struct shim_queue *queue);
	/* `command_id` is below the depth and not in flight. -ENOMEM means poll and try again.
	 * On a fabric, `buffer` need not be mapped. */
	int (*submit)(struct shim_queue *queue, uint32_t command_id, uint32_t command, void *buffer,
		      uint64_t sector, uint32_t sectors);
	/* As submit, for any I/O command on a fabric. `data` need not be mapped. */
	int (*submit_raw)(struct shim_queue *queue, uint32_t command_id, uint8_t opcode,
			  uint32_t word_10, uint32_t word_11, void *data, uint32_t len);
	/* Rings the doorbell, and returns how many of `out`, which is as long as the depth, it filled. */
	int (*poll)(struct shim_queue *queue, struct shim_completion *out);
};

/* NULL unless `abi_version` is this file's. This signature never changes. */
const struct shim_api *nvmerail_spdk_api(uint32_t abi_version);

#endif
