// SPDX-License-Identifier: GPL-2.0
/*
 * The objects that the driver creates. The card gives each the lowest free
 * number of its kind, so numbers are reused at once. The kinds start far apart,
 * so that a reader who takes a CQ's number for a QP's is caught.
 */
#include "mlx5.h"

/* Where processes name their umems. The kernel passes these on unread, so its header lacks them. */
#define CQC_RECORD_UMEM 4
#define CREATE_CQ_UMEM_OFFSET 80
#define CREATE_CQ_UMEM 88
#define QPC_RECORD_UMEM 228
#define CREATE_QP_UMEM_OFFSET 256
#define CREATE_QP_UMEM 264
#define WQ_RECORD_UMEM 40
#define WQ_UMEM 44
#define WQ_UMEM_OFFSET 48

#define FIRST_QPN 0x40
#define FIRST_PLAIN_OBJECT 0x1000

HCA_SETTING(first_qpn, uint, faults.first_qpn, "the lowest number for new QPs; 0: the usual one");

static int add(struct xarray *table, void *object, u32 first)
{
	u32 number;
	int err = xa_alloc(table, &number, object, XA_LIMIT(first, 0xffffff), GFP_CARD);

	return err ?: number;
}

/* The offset counts in 64ths of a page. */
static void map_ring(struct hca *hca, struct ring *ring, void *pages, size_t bytes, int log_page, int offset)
{
	int page_shift = MLX5_ADAPTER_PAGE_SHIFT + log_page;

	ring_init(hca, ring, pages, page_shift, (size_t)offset << (page_shift - 6), bytes);
}

/* Returns whether the command names a umem. Those are numbered from above zero. */
static bool map_umem(struct hca *hca, struct ring *ring, u32 number, u64 offset, size_t bytes)
{
	const struct umem *umem = find_umem(hca, number);

	if (umem)
		ring_init(hca, ring, umem->pages, umem->page_shift, umem->start + offset, bytes);
	return umem;
}

int create_eq(struct hca *hca, void *in)
{
	void *context = MLX5_ADDR_OF(create_eq_in, in, eq_context_entry);
	struct eq *eq = NEW(struct eq);

	eq->log_size = MLX5_GET(eqc, context, log_eq_size);
	eq->vector = MLX5_GET(eqc, context, intr);
	eq->event_types = be64_to_cpup((void *)MLX5_ADDR_OF(create_eq_in, in, event_bitmask));
	map_ring(hca, &eq->ring, MLX5_ADDR_OF(create_eq_in, in, pas), ENTRY_SIZE << eq->log_size,
		 MLX5_GET(eqc, context, log_page_size), 0);
	return add(&hca->eqs, eq, 1);
}

int create_cq(struct hca *hca, void *in)
{
	void *context = MLX5_ADDR_OF(create_cq_in, in, cq_context);
	struct cq *cq = new_cq();
	size_t bytes;

	cq->log_size = MLX5_GET(cqc, context, log_cq_size);
	cq->detects_overrun = !MLX5_GET(cqc, context, oi);
	cq->entry_size = ENTRY_SIZE << !!MLX5_GET(cqc, context, cqe_sz);
	bytes = cq->entry_size << cq->log_size;
	cq->eqn = ((u8 *)context)[23]; /* c_eqn, whose name differs between kernels */
	cq->polled_record = find_record(hca, BE32(context, CQC_RECORD_UMEM), MLX5_GET64(cqc, context, dbr_addr));
	cq->arm_record = cq->polled_record + 1;
	/* A first arm writes zero, which polling could not tell from no arm at all. */
	*cq->arm_record = cpu_to_be32(2 << 28);
	if (!map_umem(hca, &cq->ring, BE32(in, CREATE_CQ_UMEM), BE64(in, CREATE_CQ_UMEM_OFFSET), bytes))
		map_ring(hca, &cq->ring, MLX5_ADDR_OF(create_cq_in, in, pas), bytes,
			 MLX5_GET(cqc, context, log_page_size), MLX5_GET(cqc, context, page_offset));
	cq->cqn = add(&hca->cqs, cq, 0x400);
	return cq->cqn;
}

static struct qp *numbered_qp(struct hca *hca, bool is_gsi)
{
	struct qp *qp = new_qp(hca);

	qp->is_gsi = is_gsi;
	qp->sq_stride = ENTRY_SIZE;
	qp->mtu = mtu_in_bytes(0);
	qp->qpn = add(&hca->qps, qp, is_gsi ? 1 : max_t(u32, hca->faults.first_qpn, FIRST_QPN));
	return qp;
}

static void set_records(struct qp *qp, __be32 *records)
{
	qp->receive_record = &records[MLX5_RCV_DBR];
	qp->send_record = &records[MLX5_SND_DBR];
}

int create_qp(struct hca *hca, void *in)
{
	void *context = MLX5_ADDR_OF(create_qp_in, in, qpc);
	int type = MLX5_GET(qpc, context, st), rq_type = MLX5_GET(qpc, context, rq_type);
	u64 doorbell = MLX5_GET64(qpc, context, dbr_addr);
	u32 record_umem = BE32(context, QPC_RECORD_UMEM);
	struct qp *qp = numbered_qp(hca, type == MLX5_QP_ST_QP1);
	size_t bytes;

	qp->is_dc = type == MLX5_QP_ST_DCI;
	qp->transport = type == MLX5_QP_ST_RC || qp->is_dc ? CONNECTED : DATAGRAM;
	/* Enhanced IPoIB's underlay QP only lends its number: it has no rings. */
	if (!doorbell && !record_umem)
		return qp->qpn;
	set_records(qp, find_record(hca, record_umem, doorbell));
	qp->send_cqn = MLX5_GET(qpc, context, cqn_snd);
	qp->recv_cqn = MLX5_GET(qpc, context, cqn_rcv);
	qp->has_sq = !MLX5_GET(qpc, context, no_sq);
	qp->has_rq = rq_type == MLX5_NON_ZERO_RQ;
	qp->has_srq = rq_type == MLX5_SRQ_RQ;
	qp->srqn = MLX5_GET(qpc, context, srqn_rmpn_xrqn);
	qp->log_sq = MLX5_GET(qpc, context, log_sq_size);
	qp->log_rq = MLX5_GET(qpc, context, log_rq_size);
	qp->rq_stride = 16 << MLX5_GET(qpc, context, log_rq_stride);
	qp->sq_offset = qp->has_rq ? qp->rq_stride << qp->log_rq : 0;
	bytes = qp->sq_offset + (qp->has_sq ? ENTRY_SIZE << qp->log_sq : 0);
	if (!map_umem(hca, &qp->ring, BE32(in, CREATE_QP_UMEM), BE64(in, CREATE_QP_UMEM_OFFSET), bytes))
		map_ring(hca, &qp->ring, MLX5_ADDR_OF(create_qp_in, in, pas), bytes,
			 MLX5_GET(qpc, context, log_page_size), MLX5_GET(qpc, context, page_offset));
	return qp->qpn;
}

/* A DC target takes any initiator's messages into an SRQ, and has no ring of its own. */
int create_dct(struct hca *hca, void *in)
{
	void *context = MLX5_ADDR_OF(create_dct_in, in, dct_context_entry);
	struct qp *qp = numbered_qp(hca, false);

	qp->transport = CONNECTED;
	qp->is_dc = qp->has_srq = true;
	qp->srqn = MLX5_GET(dctc, context, srqn_xrqn);
	qp->recv_cqn = MLX5_GET(dctc, context, cqn);
	qp->port = port_of(hca, MLX5_GET(dctc, context, port));
	qp->pkey_index = MLX5_GET(dctc, context, pkey_index);
	qp->mtu = mtu_in_bytes(MLX5_GET(dctc, context, mtu));
	qp->rnr_timer = MLX5_GET(dctc, context, min_rnr_nak);
	qp->state = QP_RTR;
	return qp->qpn;
}

static struct qp *netdev_queue(struct hca *hca, void *wq, int stride)
{
	struct qp *qp = numbered_qp(hca, false);

	qp->transport = NETDEV;
	set_records(qp, host_memory(hca, MLX5_GET64(wq, wq, dbr_addr)));
	map_ring(hca, &qp->ring, MLX5_ADDR_OF(wq, wq, pas), stride << MLX5_GET(wq, wq, log_wq_sz),
		 MLX5_GET(wq, wq, log_wq_pg_sz), 0);
	return qp;
}

/* A queue of enhanced IPoIB names its QP through a TIS. */
int create_netdev_sq(struct hca *hca, void *in)
{
	void *context = MLX5_ADDR_OF(create_sq_in, in, ctx), *wq = MLX5_ADDR_OF(sqc, context, wq);
	void *tis = xa_load(&firmware_of(hca)->plain_objects, MLX5_GET(sqc, context, tis_num_0));
	struct qp *qp = netdev_queue(hca, wq, ENTRY_SIZE);

	qp->has_sq = true;
	qp->send_cqn = MLX5_GET(sqc, context, cqn);
	qp->log_sq = MLX5_GET(wq, wq, log_wq_sz);
	qp->underlay_qpn = xa_to_value(tis);
	return qp->qpn;
}

/* Without a fabric no packet ever comes. */
int create_netdev_rq(struct hca *hca, void *in)
{
	void *context = MLX5_ADDR_OF(create_rq_in, in, ctx), *wq = MLX5_ADDR_OF(rqc, context, wq);
	int stride = 1 << MLX5_GET(wq, wq, log_wq_stride);
	struct qp *qp;

	if (!shape.has_fabric)
		return create_plain_object(hca, 0);
	qp = netdev_queue(hca, wq, stride);
	qp->has_rq = true;
	qp->recv_cqn = MLX5_GET(rqc, context, cqn);
	qp->log_rq = MLX5_GET(wq, wq, log_wq_sz);
	qp->rq_stride = stride;
	xa_set_mark(&hca->qps, qp->qpn, NETDEV_RQ);
	return qp->qpn;
}

int create_srq(struct hca *hca, void *in)
{
	void *wq = MLX5_ADDR_OF(create_rmp_in, in, ctx.wq);
	struct srq *srq = NEW(struct srq);
	size_t bytes;

	srq->stride = 1 << MLX5_GET(wq, wq, log_wq_stride);
	srq->doorbell = find_record(hca, BE32(wq, WQ_RECORD_UMEM), MLX5_GET64(wq, wq, dbr_addr));
	bytes = srq->stride << MLX5_GET(wq, wq, log_wq_sz);
	if (!map_umem(hca, &srq->ring, BE32(wq, WQ_UMEM), BE64(wq, WQ_UMEM_OFFSET), bytes))
		map_ring(hca, &srq->ring, MLX5_ADDR_OF(wq, wq, pas), bytes,
			 MLX5_GET(wq, wq, log_wq_pg_sz), MLX5_GET(wq, wq, page_offset));
	return add(&hca->srqs, srq, 0x800);
}

int create_mr(struct hca *hca, void *in)
{
	void *context = MLX5_ADDR_OF(create_mkey_in, in, memory_key_mkey_entry);
	size_t bytes = 16 * MLX5_GET(create_mkey_in, in, translations_octword_actual_size);
	struct mr *mr = NEW(struct mr);

	if (bytes)
		mr->pages = kmemdup(MLX5_ADDR_OF(create_mkey_in, in, klm_pas_mtt), bytes, GFP_KERNEL);
	mr->page_count = bytes / sizeof(*mr->pages);
	mr->is_virtual = MLX5_GET(mkc, context, access_mode_1_0) != MLX5_MKC_ACCESS_MODE_PA;
	mr->start = MLX5_GET64(mkc, context, start_addr);
	mr->page_shift = MLX5_GET(mkc, context, log_page_size);
	return add(&hca->mrs, mr, (LOCAL_LKEY >> 8) + 1);
}

/* For the kinds of which the card keeps nothing but the number, and at most one value. */
int create_plain_object(struct hca *hca, u32 value)
{
	return add(&firmware_of(hca)->plain_objects, xa_mk_value(value), FIRST_PLAIN_OBJECT);
}

void destroy_plain_object(struct hca *hca, u32 number)
{
	xa_erase(&firmware_of(hca)->plain_objects, number);
}
