// Preloaded into the program, it logs its calls to rdma-core as "spy: CALL THREAD VALUE".
// The program finds those functions with dlsym, so that is where they are replaced.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

typedef long (*function)(long, long, long, long, long);

static void note(const char *call, long value)
{
	char thread[16] = "";

	prctl(PR_GET_NAME, thread);
	dprintf(2, "spy: %s %s %ld\n", call, thread, value);
}

static int (*query_qp)(long qp, void *attributes, int mask, void *initial);

static long ack_timeout(long qp)
{
	enum { IBV_QP_TIMEOUT = 1 << 9, OFFSET_OF_TIMEOUT = 130 };
	long attributes[64] = { 0 }, initial[64] = { 0 };

	if (query_qp(qp, attributes, IBV_QP_TIMEOUT, initial))
		return -1;
	return ((unsigned char *)attributes)[OFFSET_OF_TIMEOUT];
}

static int (*query_device)(long context, unsigned *attributes);

// Passes Soft-RoCE off as another vendor's NIC.
static int query_disguised_device(long context, unsigned *attributes)
{
	enum { OFFSET_OF_VENDOR_ID = 96 };
	int result = query_device(context, attributes);

	attributes[OFFSET_OF_VENDOR_ID / sizeof(unsigned)] = 1;
	return result;
}

#define CALLS(EACH)                          \
	EACH(ibv_reg_mr_iova2, (unsigned)e)  \
	EACH(ibv_dereg_mr, 0)                \
	EACH(ibv_create_cq, (int)b)          \
	EACH(ibv_resize_cq, (abort(), 0))    \
	EACH(ibv_modify_qp, 0)               \
	EACH(ibv_destroy_qp, ack_timeout(a)) \
	EACH(rdma_migrate_id, 0)             \
	EACH(rdma_create_qp, 0)              \
	EACH(rdma_accept, 0)                 \
	EACH(rdma_disconnect, 0)             \
	EACH(rdma_destroy_id, 0)

#define DEFINE(name, value)                                            \
	static function real_##name;                                   \
	static long spy_##name(long a, long b, long c, long d, long e) \
	{                                                              \
		note(#name, value);                                    \
		return real_##name(a, b, c, d, e);                     \
	}
CALLS(DEFINE)

#define REPLACE(name, value)                   \
	if (found && !strcmp(symbol, #name)) { \
		real_##name = found;           \
		return spy_##name;             \
	}

void *dlsym(void *library, const char *symbol)
{
	void *(*real)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
	void *found = real(library, symbol);

	if (!strcmp(symbol, "ibv_query_qp"))
		query_qp = found;
	if (!strcmp(symbol, "ibv_query_device")) {
		query_device = found;
		return query_disguised_device;
	}
	CALLS(REPLACE)
	return found;
}
