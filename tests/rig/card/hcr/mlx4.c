// SPDX-License-Identifier: GPL-2.0
/*
 * The front end for mlx4_core and mlx4_ib: a ConnectX-3 with an InfiniBand
 * port. Its CQEs and EQEs take 64 bytes each, of which the second half is used.
 */
#include "hcr.h"

#define RESET_SEMAPHORE 0xf03fc /* in BAR 0 */
#define SLOT_SIZE (2 * HCR_ENTRY_SIZE)
#define ODD_LAP 0x80
#define LOCAL_LKEY 0x200 /* among the reserved regions */

enum { OP_REGISTER = 0x19, OP_INVALIDATE = 0x1b };

static bool hold_semaphore;
module_param(hold_semaphore, bool, 0644);
MODULE_PARM_DESC(hold_semaphore, "mlx4: keep the semaphore that the driver needs for a reset");

static u64 page_lists;

/* Every context gives its ring in eight bytes: the size of a page, and where the list of them is. */
static void map_ring(struct ring *ring, const u8 *place, size_t bytes)
{
	int page_shift = PAGE_SHIFT + (place[0] & 0x3f);
	__be64 *pages = copy_page_list(page_lists + (BE64(place, 0) & GENMASK_ULL(39, 3)),
				       DIV_ROUND_UP(bytes, BIT(page_shift)));

	ring_init(the_hca, ring, pages, page_shift, 0, bytes);
	kfree(pages);
}

static u8 *entry_at(const struct ring *ring, int log_size, u32 index)
{
	return ring_at(ring, index % BIT(log_size) * SLOT_SIZE + HCR_ENTRY_SIZE);
}

/* It is for the card to mark a new ring's entries as not yet written. */
static void map_entries(struct ring *ring, const u8 *context, int log_size)
{
	u32 i;

	map_ring(ring, context + 24, SLOT_SIZE << log_size);
	for (i = 0; i < BIT(log_size); i++)
		entry_at(ring, log_size, i)[HCR_ENTRY_SIZE - 1] = ODD_LAP;
}

static void set_pages(struct mr *mr, u64 length, int page_shift, u64 list, bool is_lent)
{
	size_t count = DIV_ROUND_UP(mr->start % BIT_ULL(page_shift) + length, BIT_ULL(page_shift));

	kfree(mr->pages);
	mr->page_shift = page_shift;
	mr->page_count = count;
	if (is_lent) {
		mr->pages = copy_page_list(page_lists + list, count);
	} else {
		mr->pages = kcalloc(count, sizeof(u64), GFP_CARD);
		read_host_memory(the_hca, list, mr->pages, count * sizeof(u64));
	}
}

/* A region with no page size yet gets its pages from a request. */
static void map_mr(struct mr *mr, const u8 *context)
{
	if (BE32(context, 56))
		set_pages(mr, BE64(context, 24), BE32(context, 56), BE64(context, 44), true);
}

static void map_eq(struct eq *eq, const u8 *context)
{
	eq->vector = context[23];
	map_entries(&eq->ring, context, eq->log_size);
}

static void map_cq(struct cq *cq, const u8 *context)
{
	cq->polled_record = host_memory(the_hca, BE64(context, 56));
	cq->arm_record = cq->polled_record + 1;
	map_entries(&cq->ring, context, cq->log_size);
}

static void map_srq(struct srq *srq, const u8 *context)
{
	srq->stride = SEGMENT_SIZE << (context[4] & 7);
	srq->doorbell = host_memory(the_hca, BE64(context, 40));
	map_ring(&srq->ring, context + 16, srq->stride << (context[0] & 15));
}

/* The queue with the larger entries comes first in the buffer. */
static void map_qp(struct qp *qp, const u8 *context)
{
	u64 record = BE64(context, 160);
	size_t sq_bytes = qp->sq_stride << qp->log_sq, rq_bytes = 0;

	qp->has_rq = record && !qp->has_srq;
	if (qp->has_rq) {
		qp->receive_record = host_memory(the_hca, record);
		rq_bytes = qp->rq_stride << qp->log_rq;
	}
	if (qp->rq_stride > qp->sq_stride)
		qp->sq_offset = rq_bytes;
	else
		qp->rq_offset = sq_bytes;
	map_ring(&qp->ring, context + 200, sq_bytes + rq_bytes);
}

static void finish(struct command *command)
{
	u8 *out = command->out;

	switch (command->opcode) {
	case QUERY_FIRMWARE:
		describe_firmware(out, 2, 42, 5000);
		PUT16(out, 0x0a, 3); /* the revision of the commands */
		break;
	case QUERY_LIMITS:
		out[0x12] = 6; /* log of the reserved QPs */
		out[0x40] = BIT(5) | BIT(6); /* EQEs and CQEs of 64 bytes */
		/* Registration by request, a key for physical addresses, and both invalidations. */
		PUT32(out, 0x94, BIT(11) | BIT(10) | BIT(7) | BIT(6));
		PUT32(out, 0x98, LOCAL_LKEY);
		break;
	case QUERY_PORT:
		out[0x00] = the_port->is_up << 7 | 1; /* InfiniBand only */
		out[0x01] = 4; /* MTU 2048 */
		out[0x06] = 3; /* widths 1x and 4x */
		out[0x07] = 3 << 4 | 1; /* logs of the GIDs and the P_Keys */
		out[0x0a] = 7 << 4 | 7; /* and of the VLANs and the MACs */
		out[0x0b] = 8; /* lanes */
		break;
	case START_ADAPTER:
		page_lists = BE64(command->in, 0x100);
		break;
	case PLACE_SPECIAL_QPS:
		the_port->gsi_qpn = command->number + 2; /* after each port's QP0 */
	}
}

static void show_semaphore(struct hca *hca)
{
	PUT32(hca->registers, RESET_SEMAPHORE, hold_semaphore);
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
		.peer_lid_offset = 30,
	};

	show_semaphore(hca);
	return run_hcr(&dialect);
}

static u8 lap_of(u32 index, int log_size)
{
	return index >> log_size & 1 ? ODD_LAP : 0;
}

/* Sends have no doorbell record: a WQE is the card's once it bears the mark of this lap. */
static bool has_send(const struct qp *qp, u16 index)
{
	const u8 *wqe = send_wqe_at(qp, index);

	return (READ_ONCE(wqe[0]) & ODD_LAP) == lap_of(index, qp->log_sq);
}

static void fetch_send(const struct qp *qp, u16 index, struct work_request *request)
{
	const u8 *wqe = send_wqe_at(qp, index);

	smp_rmb();
	request->opcode = wqe[3] & 0x1f;
	request->size = (wqe[7] & 0x3f) * SEGMENT_SIZE;
	request->slots = 1;
	memcpy(request->wqe, wqe, min(request->size, qp->sq_stride));
	request->is_signaled = wqe[11] & 0xc;
	request->to_qpn = BE32(request->wqe, SEGMENT_SIZE + 32) & INDEX_MASK;
}

static bool register_mr(struct hca *hca, const struct work_request *request)
{
	const u8 *body = request->wqe + SEGMENT_SIZE;
	struct mr *mr = request->opcode == OP_REGISTER ? find_mr(hca, BE32(body, 4)) : NULL;

	if (mr) {
		mr->start = BE64(body, 16);
		set_pages(mr, BE64(body, 24), BE32(body, 36), BE64(body, 8), false);
	}
	return request->opcode == OP_REGISTER || request->opcode == OP_INVALIDATE;
}

static void write_cqe(const struct cq *cq, const struct outcome *done)
{
	const u8 is_send = 0x40, failed = 0x1e;
	u8 *cqe = entry_at(&cq->ring, cq->log_size, cq->produced), kind = done->opcode;

	memset(cqe, 0, HCR_ENTRY_SIZE - 1);
	PUT32(cqe, 0, done->qp->qpn);
	PUT16(cqe, 24, done->index);
	if (done->syndrome) {
		cqe[27] = done->syndrome;
		kind = failed;
	} else if (!done->is_send) {
		kind = done->opcode == OP_SEND_INVALIDATE ? 3 : done->opcode == OP_SEND_IMMEDIATE ? 2 : 1;
		*(__be32 *)(cqe + 4) = done->opcode == OP_SEND ? 0 : done->immediate;
		PUT32(cqe, 8, done->from_qpn);
		PUT16(cqe, 14, 1); /* the sender's LID */
		PUT32(cqe, 20, done->length);
	}
	smp_wmb();
	cqe[HCR_ENTRY_SIZE - 1] = lap_of(cq->produced, cq->log_size) | (done->is_send ? is_send : 0) | kind;
}

static void write_eqe(const struct eq *eq, const struct event *event)
{
	write_hcr_eqe(entry_at(&eq->ring, eq->log_size, eq->produced), event,
		      lap_of(eq->produced, eq->log_size));
}

const struct family mlx4_family = {
	.name = "mlx4",
	.device = 0x1003,
	.class = PCI_CLASS_NETWORK_OTHER,
	.bar_size = SZ_1M,
	.power_on = show_semaphore,
	.run_firmware = run_firmware,
	.leave_bus = leave_hcr_bus,
	.power_off = return_all_memory,
	.has_send = has_send,
	.fetch_send = fetch_send,
	.execute_locally = register_mr,
	.next_in_srq = next_in_connectx_srq,
	.write_cqe = write_cqe,
	.read_arm = read_connectx_arm,
	.write_eqe = write_eqe,
};
