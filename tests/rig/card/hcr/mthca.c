// SPDX-License-Identifier: GPL-2.0
/*
 * The front end for ib_mthca: an InfiniHost III Lx (MT25204), which has no
 * memory of its own. Each ring is a memory region, and each doorbell record a
 * slot in a table of its owner's.
 */
#include "hcr.h"

#define FIRST_VECTOR 128

static u64 record_tables, record_table_size;

static __be32 *record(u32 owner, u32 slot)
{
	return borrowed(record_tables + (owner & INDEX_MASK) * record_table_size + slot * 8);
}

static void map_ring(struct ring *ring, u32 key, size_t bytes)
{
	const struct mr *mr = find_mr(the_hca, key);

	ring_init(the_hca, ring, mr->pages, mr->page_shift, 0, bytes);
}

static void map_mr(struct mr *mr, const u8 *context)
{
	u64 page_size;

	mr->page_shift = PAGE_SHIFT + BE32(context, 4);
	page_size = BIT_ULL(mr->page_shift);
	mr->page_count = DIV_ROUND_UP(mr->start % page_size + BE64(context, 24), page_size);
	mr->pages = copy_page_list(BE64(context, 44), mr->page_count);
}

static void map_eq(struct eq *eq, const u8 *context)
{
	eq->vector = context[23] - FIRST_VECTOR;
	map_ring(&eq->ring, BE32(context, 28), HCR_ENTRY_SIZE << eq->log_size);
}

static void map_cq(struct cq *cq, const u8 *context)
{
	u32 owner = BE32(context, 12);

	cq->polled_record = record(owner, BE32(context, 52));
	cq->arm_record = record(owner, BE32(context, 56));
	map_ring(&cq->ring, BE32(context, 28), HCR_ENTRY_SIZE << cq->log_size);
}

static void map_srq(struct srq *srq, const u8 *context)
{
	srq->stride = SEGMENT_SIZE << (context[12] >> 5);
	srq->doorbell = record(BE32(context, 12), BE32(context, 8));
	map_ring(&srq->ring, BE32(context, 4), srq->stride << (context[0] & 15));
}

/* The receives come first in the buffer. */
static void map_qp(struct qp *qp, const u8 *context)
{
	u32 owner = BE32(context, 12);

	qp->signals_all = BE32(context, 112) & BIT(3);
	qp->sq_offset = BE32(context, 128);
	qp->has_rq = qp->sq_offset && !qp->has_srq;
	qp->send_record = record(owner, BE32(context, 132));
	qp->receive_record = record(owner, BE32(context, 164));
	map_ring(&qp->ring, BE32(context, 108), qp->sq_offset + (qp->sq_stride << qp->log_sq));
}

static void finish(struct command *command)
{
	const u8 has_no_memory = 0x22, general_services = 1;

	switch (command->opcode) {
	case QUERY_FIRMWARE:
		describe_firmware(command->out, 1, 2, 0);
		/* The card never reads the registers that arm and advance an EQ. */
		PUT64(command->out, 0x40, 0xf1000);
		PUT64(command->out, 0x48, 0xf2000);
		break;
	case ENABLE_OWN_MEMORY:
		command->status = has_no_memory;
		break;
	case QUERY_LIMITS:
		command->out[0x12] = 10; /* log of the reserved QPs */
		break;
	case START_ADAPTER:
		record_table_size = PAGE_SIZE << command->in[0x129];
		record_tables = BE64(command->in, 0x138);
		break;
	case PLACE_SPECIAL_QPS:
		if (command->variant == general_services)
			the_port->gsi_qpn = command->number;
	}
}

static bool run_firmware(struct hca *hca)
{
	static const struct dialect dialect = {
		.finish = finish,
		.map_mr = map_mr,
		.map_eq = map_eq,
		.map_cq = map_cq,
		.map_srq = map_srq,
		.map_qp = map_qp,
		.peer_lid_offset = 38,
	};

	return run_hcr(&dialect);
}

/*
 * A request's opcode and size are in the one before it. After a request that
 * it refused, the driver links the next one to itself. A real card still has
 * them from the doorbell, which this one cannot watch.
 */
static void fetch_send(const struct qp *qp, u16 index, struct work_request *request)
{
	const u8 *link = send_wqe_at(qp, index - 1);

	if (!(BE32(link, 4) & 0x3f))
		link = send_wqe_at(qp, index);
	request->opcode = BE32(link, 0) & 0x1f;
	request->size = (BE32(link, 4) & 0x3f) * SEGMENT_SIZE;
	request->slots = 1;
	memcpy(request->wqe, send_wqe_at(qp, index), min(request->size, qp->sq_stride));
	request->is_signaled = qp->signals_all || BE32(request->wqe, 8) & BIT(3);
	request->to_qpn = BE32(request->wqe, SEGMENT_SIZE + 32) & INDEX_MASK;
}

static u16 next_in_srq(const struct srq *srq, const void *wqe)
{
	return BE32(wqe, 0) / srq->stride;
}

/* An entry names its request by where that lies in the QP's buffer, or in the SRQ's. */
static u32 place_of(const struct outcome *done)
{
	const struct qp *qp = done->qp;

	if (done->is_send)
		return qp->sq_offset + done->index % BIT(qp->log_sq) * qp->sq_stride;
	if (qp->has_srq)
		return done->index * ((struct srq *)xa_load(&the_hca->srqs, qp->srqn))->stride;
	return done->index % BIT(qp->log_rq) * qp->rq_stride;
}

/* The host hands each entry back by its last byte, so the rings have no laps. */
static void write_cqe(const struct cq *cq, const struct outcome *done)
{
	u8 *cqe = ring_at(&cq->ring, cq->produced % BIT(cq->log_size) * HCR_ENTRY_SIZE);

	memset(cqe, 0, HCR_ENTRY_SIZE - 1);
	PUT32(cqe, 0, done->qp->qpn);
	PUT32(cqe, 24, place_of(done));
	if (done->syndrome) {
		cqe[16] = done->syndrome;
		cqe[28] = 0xfe | done->is_send;
	} else if (done->is_send) {
		cqe[28] = done->opcode;
		cqe[29] = 0x80;
	} else {
		bool has_immediate = done->opcode == OP_SEND_IMMEDIATE;

		PUT32(cqe, 8, done->from_qpn);
		PUT16(cqe, 14, 1); /* the sender's LID */
		*(__be32 *)(cqe + 16) = has_immediate ? done->immediate : 0;
		PUT32(cqe, 20, done->length);
		cqe[28] = 4 + has_immediate; /* the wire's opcode for a send of one packet */
	}
	smp_wmb();
	cqe[HCR_ENTRY_SIZE - 1] = 0;
}

static void read_arm(const struct cq *cq, u32 *event, u32 *reached)
{
	u64 arm = be64_to_cpu(READ_ONCE(*(__be64 *)cq->arm_record));

	*reached = arm >> 32;
	*event = arm >> 3;
}

static void write_eqe(const struct eq *eq, const struct event *event)
{
	write_hcr_eqe(ring_at(&eq->ring, eq->produced % BIT(eq->log_size) * HCR_ENTRY_SIZE), event, 0);
}

const struct family mthca_family = {
	.name = "mthca",
	.device = 0x6274,
	.class = 0x0c06,
	.bar_size = SZ_1M,
	.receive_header = SEGMENT_SIZE,
	.run_firmware = run_firmware,
	.leave_bus = leave_hcr_bus,
	.power_off = return_all_memory,
	.has_send = send_record_is_ahead,
	.fetch_send = fetch_send,
	.next_in_srq = next_in_srq,
	.write_cqe = write_cqe,
	.read_arm = read_arm,
	.write_eqe = write_eqe,
};
