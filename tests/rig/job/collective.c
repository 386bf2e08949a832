// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * One of two ranks that post as NCCL's network transport does. Each has a QP for what it sends and
 * one for what it receives, connected with no connection manager. The receiver posts a receive, and
 * writes a note that it is clear to send, of which one in 256 is signaled. The sender posts nothing
 * until the note comes, then an unsignaled write and a signaled write with immediate data.
 *
 * $RANK is 0 or 1. The ranks meet through files in the current directory.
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
};

static struct {
	volatile uint64_t notes[SLOTS];
	uint64_t own_notes[SLOTS];
	char data[1024];
} memory;
static struct ibv_mr *mr;
static struct card peer;

static void need(int worked, const char *what)
{
	if (!worked) {
		perror(what);
		exit(1);
	}
}

static void meet(int rank, const struct card *own)
{
	char name[16];
	FILE *file;

	snprintf(name, sizeof(name), "rank%d.card", rank);
	file = fopen(name, "w");
	need(file && fwrite(own, sizeof(*own), 1, file) && !fclose(file), name);
	snprintf(name, sizeof(name), "rank%d.card", !rank);
	for (size_t got = 0; !got; usleep(1000))
		if ((file = fopen(name, "r"))) {
			got = fread(&peer, sizeof(peer), 1, file);
			fclose(file);
		}
}

static void connect_qp(struct ibv_qp *qp, uint32_t to)
{
	struct ibv_qp_attr attr = {
		.port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = to, .ah_attr = { .dlid = peer.lid, .port_num = 1 },
		.timeout = 20, .retry_cnt = 7, .rnr_retry = 7, .min_rnr_timer = 12,
	};
	const int masks[] = {
		IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
			IBV_QP_MIN_RNR_TIMER,
		IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
	};

	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		need(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state - IBV_QPS_INIT]), "connect");
}

static struct ibv_send_wr write_of(struct ibv_sge *piece, const volatile void *to)
{
	return (struct ibv_send_wr){
		.sg_list = piece, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
		.wr.rdma = { peer.address + ((const volatile char *)to - (char *)&memory), peer.rkey },
	};
}

static void clear_to_send(struct ibv_qp *qp, uint64_t round)
{
	int slot = round % SLOTS;
	struct ibv_sge piece = { (uintptr_t)&memory.own_notes[slot], sizeof(round), mr->lkey };
	struct ibv_send_wr *bad, note = write_of(&piece, &memory.notes[slot]);
	struct ibv_recv_wr *bad_receive, receive = { 0 };

	memory.own_notes[slot] = round + 1;
	note.send_flags = slot ? 0 : IBV_SEND_SIGNALED;
	need(!ibv_post_recv(qp, &receive, &bad_receive) && !ibv_post_send(qp, &note, &bad), "post a note");
}

static void send_data(struct ibv_qp *qp, uint64_t round)
{
	struct ibv_sge piece = { (uintptr_t)memory.data, sizeof(memory.data), mr->lkey };
	struct ibv_send_wr *bad, first = write_of(&piece, memory.data), last = first;

	while (memory.notes[round % SLOTS] != round + 1)
		usleep(2000);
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
			usleep(2000);
		need(done.status == IBV_WC_SUCCESS, "complete");
	} while (done.opcode != opcode);
}

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = devices && *devices ? ibv_open_device(*devices) : NULL;
	struct ibv_pd *pd = context ? ibv_alloc_pd(context) : NULL;
	struct ibv_port_attr port;
	struct ibv_qp *qps[QPS];
	struct card own;

	need(pd && getenv("RANK") && !ibv_query_port(context, 1, &port), "open a device");
	mr = ibv_reg_mr(pd, &memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	need(!!mr, "register memory");
	own = (struct card){ .rkey = mr->rkey, .lid = port.lid, .address = (uintptr_t)&memory };
	for (int use = 0; use < QPS; use++) {
		struct ibv_cq *cq = ibv_create_cq(context, SEND_DEPTH, NULL, NULL, 0);
		struct ibv_qp_init_attr shape = {
			.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC,
			.cap = { .max_send_wr = SEND_DEPTH, .max_recv_wr = SLOTS, .max_send_sge = 1, .max_recv_sge = 1 },
		};

		need(cq && (qps[use] = ibv_create_qp(pd, &shape)), "create a QP");
		own.qpns[use] = qps[use]->qp_num;
	}
	meet(atoi(getenv("RANK")), &own);
	connect_qp(qps[DATA], peer.qpns[NOTES]);
	connect_qp(qps[NOTES], peer.qpns[DATA]);
	printf("%u %u\n", own.qpns[DATA], own.qpns[NOTES]);
	fflush(stdout);
	for (uint64_t round = 0;; round++) {
		clear_to_send(qps[NOTES], round);
		send_data(qps[DATA], round);
		await(qps[DATA]->send_cq, IBV_WC_RDMA_WRITE);
		await(qps[NOTES]->recv_cq, IBV_WC_RECV_RDMA_WITH_IMM);
	}
}
