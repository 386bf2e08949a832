// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * One of a ring of ranks that post as NCCL's network transport does. Each has a QP for what it sends
 * to the next rank and one for what it receives from the previous one, connected with no connection
 * manager. The receiver posts a receive, and writes a note that it is clear to send, of which one in
 * 256 is signaled. The sender posts nothing until the note comes, then an unsignaled write and a
 * signaled write with immediate data.
 *
 * torchrun's or Slurm's variables give the rank. The ranks meet through files in the current
 * directory, and each leaves rankN.runs there once data has gone round the ring. More variables:
 *
 *   NAP_US          how long a rank sleeps while it waits
 *   HANG_ON_ERROR   1 keeps the process and its QPs after a failed request, as a framework does
 *   QP_MTU, QP_GID_INDEX, QP_PKEY_INDEX, QP_TIMEOUT
 *                   the QPs' attributes; the MTU is in bytes
 */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define SLOTS 256
#define SEND_DEPTH 512

enum { DATA, NOTES, QPS };

struct card {
	uint32_t qpns[QPS], rkey, lid;
	uint64_t address;
	union ibv_gid gid;
};

static struct {
	volatile uint64_t notes[SLOTS];
	uint64_t own_notes[SLOTS];
	char data[1024];
} memory;
static struct ibv_mr *mr;
static struct ibv_port_attr port;
/* The rank at the far end of each QP. */
static struct card peers[QPS];
static int nap_us, gid_index;

static void need(int worked, const char *what)
{
	if (!worked) {
		perror(what);
		exit(1);
	}
}

static int setting(const char *name, int otherwise)
{
	const char *value = getenv(name);

	return value ? atoi(value) : otherwise;
}

static FILE *open_notice(int rank, const char *kind, const char *mode)
{
	char name[32];

	snprintf(name, sizeof(name), "rank%d.%s", rank, kind);
	return fopen(name, mode);
}

static void post_notice(int rank, const char *kind, const struct card *card)
{
	FILE *file = open_notice(rank, kind, "w");

	need(file && fwrite(card, sizeof(*card), 1, file) && !fclose(file), kind);
}

static void await_notice(int rank, const char *kind, struct card *card)
{
	for (size_t got = 0; !got; usleep(nap_us)) {
		FILE *file = open_notice(rank, kind, "r");

		if (file) {
			got = fread(card, sizeof(*card), 1, file);
			fclose(file);
		}
	}
}

/* On Ethernet it takes the GID of RoCE v2 that has an IPv4 address, as NCCL does. */
static int usual_gid_index(struct ibv_context *context)
{
	struct ibv_gid_entry entry;

	if (port.link_layer != IBV_LINK_LAYER_ETHERNET)
		return 0;
	for (int index = 0; index < port.gid_tbl_len; index++)
		if (!ibv_query_gid_ex(context, 1, index, &entry, 0) &&
		    entry.gid_type == IBV_GID_TYPE_ROCE_V2 && !entry.gid.global.subnet_prefix)
			return index;
	return 0;
}

static enum ibv_mtu path_mtu(void)
{
	enum ibv_mtu mtu = IBV_MTU_256;

	for (int bytes = 256; bytes < setting("QP_MTU", 1024); bytes *= 2)
		mtu++;
	return mtu;
}

static void connect_qp(struct ibv_qp *qp, const struct card *peer, uint32_t to)
{
	struct ibv_qp_attr attr = {
		.port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .path_mtu = path_mtu(),
		.pkey_index = setting("QP_PKEY_INDEX", 0),
		.dest_qp_num = to, .ah_attr = { .dlid = peer->lid, .port_num = 1 },
		.timeout = setting("QP_TIMEOUT", 20), .retry_cnt = 7, .rnr_retry = 7, .min_rnr_timer = 12,
	};
	const int masks[] = {
		IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
			IBV_QP_MIN_RNR_TIMER,
		IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
	};

	if (port.link_layer == IBV_LINK_LAYER_ETHERNET) {
		attr.ah_attr.is_global = 1;
		attr.ah_attr.grh = (struct ibv_global_route){
			.dgid = peer->gid, .sgid_index = gid_index, .hop_limit = 64,
		};
	}
	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		need(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state - IBV_QPS_INIT]), "connect");
}

static struct ibv_send_wr write_of(struct ibv_sge *piece, const struct card *peer, const volatile void *to)
{
	return (struct ibv_send_wr){
		.sg_list = piece, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
		.wr.rdma = { peer->address + ((const volatile char *)to - (char *)&memory), peer->rkey },
	};
}

static void clear_to_send(struct ibv_qp *qp, uint64_t round)
{
	int slot = round % SLOTS;
	struct ibv_sge piece = { (uintptr_t)&memory.own_notes[slot], sizeof(round), mr->lkey };
	struct ibv_send_wr *bad, note = write_of(&piece, &peers[NOTES], &memory.notes[slot]);
	struct ibv_recv_wr *bad_receive, receive = { 0 };

	memory.own_notes[slot] = round + 1;
	note.send_flags = slot ? 0 : IBV_SEND_SIGNALED;
	need(!ibv_post_recv(qp, &receive, &bad_receive) && !ibv_post_send(qp, &note, &bad), "post a note");
}

static void send_data(struct ibv_qp *qp, uint64_t round)
{
	struct ibv_sge piece = { (uintptr_t)memory.data, sizeof(memory.data), mr->lkey };
	struct ibv_send_wr *bad, first = write_of(&piece, &peers[DATA], memory.data), last = first;

	while (memory.notes[round % SLOTS] != round + 1)
		usleep(nap_us);
	first.next = &last;
	last.num_sge = 0;
	last.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
	last.send_flags = IBV_SEND_SIGNALED;
	need(!ibv_post_send(qp, &first, &bad), "post data");
}

static void await(struct ibv_cq *cq, enum ibv_wc_opcode opcode)
{
	struct ibv_wc done;

	do {
		while (ibv_poll_cq(cq, 1, &done) != 1)
			usleep(nap_us);
		if (done.status != IBV_WC_SUCCESS && setting("HANG_ON_ERROR", 0)) {
			fprintf(stderr, "a request failed: %s\n", ibv_wc_status_str(done.status));
			pause();
		}
		need(done.status == IBV_WC_SUCCESS, "complete");
	} while (done.opcode != opcode);
}

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = devices && *devices ? ibv_open_device(*devices) : NULL;
	struct ibv_pd *pd = context ? ibv_alloc_pd(context) : NULL;
	int rank = setting("RANK", setting("SLURM_PROCID", -1));
	int ranks = setting("WORLD_SIZE", setting("SLURM_NTASKS", 2));
	int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
	struct ibv_qp *qps[QPS];
	struct card own;

	nap_us = setting("NAP_US", 2000);
	need(pd && rank >= 0 && !ibv_query_port(context, 1, &port), "open a device");
	mr = ibv_reg_mr(pd, &memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	need(!!mr, "register memory");
	own = (struct card){ .rkey = mr->rkey, .lid = port.lid, .address = (uintptr_t)&memory };
	gid_index = setting("QP_GID_INDEX", usual_gid_index(context));
	need(!ibv_query_gid(context, 1, gid_index, &own.gid), "query the GID");
	for (int use = 0; use < QPS; use++) {
		struct ibv_cq *cq = ibv_create_cq(context, SEND_DEPTH, NULL, NULL, 0);
		struct ibv_qp_init_attr shape = {
			.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC,
			.cap = { .max_send_wr = SEND_DEPTH, .max_recv_wr = SLOTS, .max_send_sge = 1, .max_recv_sge = 1 },
		};

		need(cq && (qps[use] = ibv_create_qp(pd, &shape)), "create a QP");
		own.qpns[use] = qps[use]->qp_num;
	}
	post_notice(rank, "card", &own);
	await_notice(next, "card", &peers[DATA]);
	await_notice(previous, "card", &peers[NOTES]);
	connect_qp(qps[DATA], &peers[DATA], peers[DATA].qpns[NOTES]);
	connect_qp(qps[NOTES], &peers[NOTES], peers[NOTES].qpns[DATA]);
	/* The first note would be lost if its QP's far end were not yet connected. */
	post_notice(rank, "connected", &own);
	await_notice(previous, "connected", &peers[NOTES]);
	printf("%u %u\n", own.qpns[DATA], own.qpns[NOTES]);
	fflush(stdout);
	for (uint64_t round = 0;; round++) {
		clear_to_send(qps[NOTES], round);
		send_data(qps[DATA], round);
		await(qps[DATA]->send_cq, IBV_WC_RDMA_WRITE);
		await(qps[NOTES]->recv_cq, IBV_WC_RECV_RDMA_WITH_IMM);
		if (round == (uint64_t)ranks)
			post_notice(rank, "runs", &own);
	}
}
