// Stands between the program and the shim that SHIM names. It logs the calls that may wait for a
// controller as "spy: THREAD". While the file TOGETHER exists, no detach ends until two have begun.
#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "../../spdk/shim.h"

static struct shim_api real, spy;
static atomic_int detaches;

static void note(void)
{
	char thread[16] = "";

	prctl(PR_GET_NAME, thread);
	dprintf(2, "spy: %s\n", thread);
}

static struct shim_queue *open_queue(struct spdk_nvme_ctrlr *controller, uint32_t id, uint32_t depth)
{
	note();
	return real.open_queue(controller, id, depth);
}

static void close_queue(struct shim_queue *queue)
{
	note();
	real.close_queue(queue);
}

static struct spdk_nvme_detach_ctx *begin_detach(struct spdk_nvme_ctrlr *controller)
{
	note();
	detaches += !access(TOGETHER, F_OK);
	return real.begin_detach(controller);
}

static int end_detach(struct spdk_nvme_detach_ctx *detaching)
{
	if (detaches == 1)
		return -EAGAIN;
	if (detaches == 2)
		unlink(TOGETHER);
	return real.end_detach(detaching);
}

const struct shim_api *nvmerail_spdk_api(uint32_t abi_version)
{
	const struct shim_api *(*entry)(uint32_t) = dlsym(dlopen(SHIM, RTLD_NOW), "nvmerail_spdk_api");

	spy = real = *entry(abi_version);
	spy.open_queue = open_queue;
	spy.close_queue = close_queue;
	spy.begin_detach = begin_detach;
	spy.end_detach = end_detach;
	return &spy;
}
