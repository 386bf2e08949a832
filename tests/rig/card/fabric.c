// SPDX-License-Identifier: GPL-2.0
/* Moves data. Every packet comes back to this card, which is its own subnet manager too. */
#include <rdma/ib_mad.h>
#include <rdma/ib_sa.h>
#include "vhca.h"

#define SEGMENT_SIZE 16
#define SA_RECORD_OFFSET 56

unsigned long sent_bytes;
static u8 message[MAX_MESSAGE];

static void dma_copy(u32 key, u64 address, u8 *buffer, u32 length, bool to_host)
{
	const struct mr *mr = xa_load(&mrs, key >> 8);

	while (length) {
		u64 physical = address;
		u32 piece = length;

		if (mr && mr->pages) {
			u64 page_size = BIT_ULL(mr->page_shift);
			u64 offset = address - round_down(mr->start, page_size);

			physical = be64_to_cpu(mr->pages[offset >> mr->page_shift]) & ~7ULL;
			physical += offset & (page_size - 1);
			piece = min_t(u64, length, page_size - (offset & (page_size - 1)));
		}
		if (to_host)
			memcpy(phys_to_virt(physical), buffer, piece);
		else
			memcpy(buffer, phys_to_virt(physical), piece);
		address += piece;
		buffer += piece;
		length -= piece;
	}
}

/* Gathers into the message, or scatters from it, along the segments up to end. */
static u32 walk_segments(u8 *segment, u8 *end, u32 limit, bool to_host)
{
	u32 done = 0;

	while (segment < end && done < limit) {
		const struct mlx5_wqe_data_seg *data = (void *)segment;
		u32 length = be32_to_cpu(data->byte_count);

		if (length & MLX5_INLINE_SEG) {
			length &= 0x3ff;
			memcpy(message + done, segment + 4, length);
			segment += ALIGN(length + 4, SEGMENT_SIZE);
		} else {
			length = min(length, limit - done);
			dma_copy(be32_to_cpu(data->lkey), be64_to_cpu(data->addr), message + done,
				 length, to_host);
			segment += SEGMENT_SIZE;
		}
		done += length;
	}
	if (!to_host)
		sent_bytes += done;
	return done;
}

bool has_receive(const struct qp *qp)
{
	const struct srq *srq = qp->has_srq ? xa_load(&srqs, qp->srqn) : NULL;

	if (srq)
		return srq->consumed != (u16)be32_to_cpu(READ_ONCE(*srq->doorbell));
	return qp->has_rq &&
	       qp->rq_consumed != (u16)be32_to_cpu(READ_ONCE(qp->doorbell[MLX5_RCV_DBR]));
}

/* Scatters the message into the QP's next receive, and returns that receive's index. */
static u16 consume_receive(struct qp *qp, u32 length)
{
	struct mlx5_wqe_srq_next_seg *link;
	struct srq *srq;
	u16 index;
	u8 *wqe;

	if (qp->has_rq) {
		wqe = ring_at(&qp->ring, (qp->rq_consumed & (BIT(qp->log_rq) - 1)) * qp->rq_stride);
		walk_segments(wqe, wqe + qp->rq_stride, length, true);
		return qp->rq_consumed++;
	}
	/* An SRQ is a linked list. */
	srq = xa_load(&srqs, qp->srqn);
	index = srq->next;
	link = ring_at(&srq->ring, index * srq->stride);
	walk_segments((u8 *)(link + 1), (u8 *)link + srq->stride, length, true);
	srq->next = be16_to_cpu(link->next_wqe_index);
	srq->consumed++;
	return index;
}

static bool deliver(struct qp *to, int from_qpn, u32 length, u8 opcode, __be32 immediate)
{
	struct mlx5_cqe64 cqe = {};

	if (!to || to->state < MLX5_QP_STATE_RTR || to->state == MLX5_QP_STATE_ERR || !has_receive(to))
		return false;
	cqe.wqe_counter = cpu_to_be16(consume_receive(to, length));
	cqe.byte_cnt = cpu_to_be32(length);
	cqe.slid = cpu_to_be16(1);
	cqe.flags_rqpn = cpu_to_be32(from_qpn);
	cqe.immediate = to->type == MLX5_QP_ST_QP1 ? cpu_to_be32(IB_DEFAULT_PKEY_FULL) : immediate;
	cqe.sop_drop_qpn = cpu_to_be32(to->qpn);
	cqe.srqn = cpu_to_be32(to->has_srq ? to->srqn : 0);
	write_cqe(to->recv_cqn, &cqe, opcode);
	return true;
}

/* Turns a subnet administration request into its reply. Offsets are those of the wire format. */
static void answer_subnet_query(struct ib_mad_hdr *mad)
{
	const u8 mtu_2048 = 0x84, rate_10_gbps = 0x83;
	u8 *record = (u8 *)mad + SA_RECORD_OFFSET;

	mad->method = mad->method == IB_SA_METHOD_DELETE ? IB_SA_METHOD_DELETE_RESP :
							   IB_MGMT_METHOD_GET_RESP;
	if (be16_to_cpu(mad->attr_id) == IB_SA_ATTR_MC_MEMBER_REC) {
		*(__be32 *)(record + 32) = cpu_to_be32(0xb1b); /* Q_Key */
		*(__be16 *)(record + 36) = cpu_to_be16(0xc000 | record[15]); /* MLID */
		record[38] = mtu_2048;
		*(__be16 *)(record + 40) = cpu_to_be16(IB_DEFAULT_PKEY_FULL);
		record[42] = rate_10_gbps;
	} else if (be16_to_cpu(mad->attr_id) == IB_SA_ATTR_PATH_REC) {
		*(__be16 *)(record + 40) = cpu_to_be16(record[23]); /* DLID: the DGID's last byte */
		*(__be16 *)(record + 42) = cpu_to_be16(1); /* SLID */
		record[49] = 0x80; /* reversible */
		*(__be16 *)(record + 50) = cpu_to_be16(IB_DEFAULT_PKEY_FULL);
		record[54] = mtu_2048;
		record[55] = rate_10_gbps;
		record[56] = 0x8e; /* packet lifetime */
	}
}

/* A datagram that nobody can receive is dropped, and so is every multicast. */
static void send_datagram(struct qp *qp, u8 *wqe, u8 *end)
{
	const struct mlx5_av *av = (void *)(wqe + SEGMENT_SIZE);
	struct ib_mad_hdr *mad = (void *)(message + GRH_SIZE);
	u32 length = walk_segments((u8 *)(av + 1), end, MAX_MESSAGE - GRH_SIZE, false);
	struct qp *to = xa_load(&qps, be32_to_cpu(av->dqp_dct) & 0xffffff);

	if (!to || to->type == MLX5_QP_ST_RC)
		return;
	memmove(message + GRH_SIZE, message, length);
	memset(message, 0, GRH_SIZE);
	if (to->type == MLX5_QP_ST_QP1 && mad->mgmt_class == IB_MGMT_CLASS_SUBN_ADM)
		answer_subnet_query(mad);
	deliver(to, qp->qpn, length + GRH_SIZE, MLX5_CQE_RESP_SEND, 0);
}

static bool send_connected(struct qp *qp, u8 opcode, u8 *wqe, u8 *end)
{
	const struct mlx5_wqe_ctrl_seg *control = (void *)wqe;
	struct qp *to = xa_load(&qps, qp->peer_qpn);

	/* The peer's number may have gone to a stranger. */
	if (!to || to->peer_qpn != qp->qpn)
		return false;
	return deliver(to, qp->qpn, walk_segments(wqe + SEGMENT_SIZE, end, MAX_MESSAGE, false),
		       opcode == MLX5_OPCODE_SEND_INVAL ? MLX5_CQE_RESP_SEND_INV :
		       opcode == MLX5_OPCODE_SEND_IMM	? MLX5_CQE_RESP_SEND_IMM :
							  MLX5_CQE_RESP_SEND,
		       control->imm);
}

static void read_or_write(u8 opcode, u8 *wqe, u8 *end)
{
	const struct mlx5_wqe_raddr_seg *remote = (void *)(wqe + SEGMENT_SIZE);
	u8 *segments = (u8 *)(remote + 1);
	u32 length = walk_segments(segments, end, MAX_MESSAGE, false);

	dma_copy(be32_to_cpu(remote->rkey), be64_to_cpu(remote->raddr), message, length,
		 opcode == MLX5_OPCODE_RDMA_WRITE);
	if (opcode == MLX5_OPCODE_RDMA_READ)
		walk_segments(segments, end, length, true);
}

static void register_mr(u8 *wqe)
{
	const struct mlx5_wqe_ctrl_seg *control = (void *)wqe;
	const struct mlx5_wqe_umr_ctrl_seg *umr = (void *)(control + 1);
	const struct mlx5_mkey_seg *mkey = (void *)(umr + 1);
	const struct mlx5_wqe_data_seg *list = (void *)(mkey + 1);
	struct mr *mr = xa_load(&mrs, be32_to_cpu(control->imm) >> 8);
	size_t bytes = be16_to_cpu(umr->xlt_octowords) * 16;

	if (!mr || !bytes || mkey->status & MLX5_MKEY_STATUS_FREE)
		return;
	kfree(mr->pages);
	mr->pages = kmemdup(umr->flags & MLX5_UMR_INLINE ? (const void *)list :
							   phys_to_virt(be64_to_cpu(list->addr)),
			    bytes, GFP_KERNEL);
	mr->start = be64_to_cpu(mkey->start_addr);
	mr->page_shift = mkey->log2_page_size;
}

/* Returns false if the wire or the receiver is not ready. A netdev's packets go nowhere. */
bool execute(struct qp *qp, u8 opcode, u8 *wqe, u8 *end)
{
	if (opcode == MLX5_OPCODE_UMR)
		register_mr(wqe);
	if (opcode == MLX5_OPCODE_UMR || opcode == MLX5_OPCODE_NOP)
		return true;
	if (no_credits)
		return false;
	if (qp->is_netdev)
		return true;
	/* A port that is down drops datagrams, but nobody acknowledges a connected send. */
	if (!port_up && qp->type == MLX5_QP_ST_RC)
		return false;
	if (qp->type != MLX5_QP_ST_RC)
		send_datagram(qp, wqe, end);
	else if (opcode == MLX5_OPCODE_RDMA_WRITE || opcode == MLX5_OPCODE_RDMA_READ)
		read_or_write(opcode, wqe, end);
	else
		return send_connected(qp, opcode, wqe, end);
	return true;
}
